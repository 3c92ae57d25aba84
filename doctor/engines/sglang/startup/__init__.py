"""Drives SGLang's own start-up in a dry run. It is loaded by path in the target interpreter, without the doctor."""

from __future__ import annotations

import os
import runpy
import sys

from kernels_probe.simulation.driver import Launch
from kernels_probe.simulation.journal import CannotTell

from . import front_end, names, scheduler, stand_ins

PACKAGE = names.PACKAGE


def variables(scratch: str) -> dict[str, str]:
    folders = ("SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "SGLANG_CUTE_AOT_CACHE_DIR")
    return {
        **dict.fromkeys(folders, os.path.join(scratch, PACKAGE)),
        "SGLANG_ENABLE_WEIGHT_PAGE_CACHE_PREFETCH": "0",
        "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
        "SGLANG_HOST_IP": "127.0.0.1",
    }


def load() -> None:
    stand_ins.patch()
    front_end.patch()
    scheduler.patch()
    names.preload()


def start(launch: Launch) -> None:
    if "-m" in launch.program:
        module = launch.program[-1]
        sys.argv = [module, *launch.arguments]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(module, run_name="__main__")
    else:
        names.MAIN.get()()
    raise CannotTell("The command ended without starting a scheduler.")
