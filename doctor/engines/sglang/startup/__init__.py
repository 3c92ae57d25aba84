"""Drives SGLang in a dry run. It is loaded by path in the target interpreter, without the doctor.

`public.py` is all that a run needs. The other modules use private names, and a release that lacks one loses only the
time, the figure or the stage that it gives.
"""

from __future__ import annotations

import os

from kernels_probe.simulation.driver import Launch

from . import figures, public, stand_ins

PACKAGE = public.SERVER.package


def variables(scratch: str) -> dict[str, str]:
    folders = ("SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "SGLANG_CUTE_AOT_CACHE_DIR")
    return {**dict.fromkeys(folders, os.path.join(scratch, PACKAGE)), **public.VARIABLES}


def load() -> None:
    stand_ins.load()
    figures.watch()


def start(launch: Launch) -> None:
    stand_ins.offer_first_ranks()
    public.SERVER.start(launch)
