"""Drives vLLM in a dry run. It is loaded by path in the target interpreter, without the doctor.

`public.py` is all that a run needs. The other modules use private names, and a release that lacks one loses only the
time or the figure that it gives.
"""

from __future__ import annotations

import os

from kernels_probe.simulation.driver import Launch

from . import figures, first_ranks, public, stand_ins

PACKAGE = public.SERVER.package


def variables(scratch: str) -> dict[str, str]:
    folders = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "VLLM_ASSETS_CACHE", "VLLM_RPC_BASE_PATH")
    return {**dict.fromkeys(folders, os.path.join(scratch, PACKAGE)), **public.VARIABLES}


def load() -> None:
    os.makedirs(os.environ["VLLM_CACHE_ROOT"], exist_ok=True)
    public.SERVER.load()
    stand_ins.load()
    figures.watch()


def start(launch: Launch) -> None:
    first_ranks.offer()
    public.SERVER.start(launch)
