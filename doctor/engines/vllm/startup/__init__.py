"""Drives vLLM's own start-up in a dry run. It is loaded by path in the target interpreter, without the doctor."""

from __future__ import annotations

import os
import runpy
import sys

from kernels_probe.simulation.driver import Launch
from kernels_probe.simulation.journal import CannotTell

from . import front_end, names, stand_ins, worker

PACKAGE = names.PACKAGE


def variables(scratch: str) -> dict[str, str]:
    folders = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "VLLM_ASSETS_CACHE", "VLLM_RPC_BASE_PATH")
    return {
        **dict.fromkeys(folders, os.path.join(scratch, PACKAGE)),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }


def load() -> None:
    os.makedirs(os.environ["VLLM_CACHE_ROOT"], exist_ok=True)
    front_end.patch()
    stand_ins.patch()
    worker.patch()
    names.preload()


def start(launch: Launch) -> None:
    if launch.skip_profile:
        worker.skip_profile_pass()
    if "-m" in launch.program:
        module = launch.program[-1]
        sys.argv = [module, *launch.arguments]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(module, run_name="__main__")
    else:
        names.MAIN.get()()
    raise CannotTell("The command ended without starting an HTTP server.")
