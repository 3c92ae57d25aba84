"""The process that imports the engine once, under the simulation, and forks a copy of itself for each run."""

from __future__ import annotations

import functools
import gc
import importlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernels_probe.channel import Job
from kernels_probe.simulation import blame, isolation, journal, nvml, processes
from kernels_probe.simulation.driver import Driver, Launch, import_driver
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import Started

YOUNG_OBJECTS = 100_000


def serve(job: Job, requests: Iterable[bytes]) -> None:
    """Prepares for the first `job`, then starts one run for each request."""
    journal.enter("imports")
    driver = _isolate(job)
    gc.disable()  # importing makes millions of objects and little garbage
    try:
        _import_engine(driver, job["gpus"])
    except BaseException as error:
        processes.finish(error, driver.PACKAGE)
    gc.freeze()  # engines collect often, which would walk and copy all that was imported
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
    for line in requests:
        run = processes.fork(functools.partial(_run, driver, json.loads(line)), driver.PACKAGE)
        journal.send("exited", status=os.waitpid(run, 0)[1])


def import_plainly(job: Job, module: str) -> None:
    """Imports a module in isolation but with nothing simulated, as the control for an import that failed."""
    _isolate(job)
    importlib.import_module(module)
    raise Started


def _isolate(job: Job) -> Driver:
    scratch = Path(job["scratch"]).resolve()
    isolation.isolate(scratch)
    driver = import_driver(job["driver"])
    os.environ.update(driver.variables(str(scratch)))
    return driver


def _import_engine(driver: Driver, described_gpus: list[dict[str, Any]]) -> None:
    # These import torch, which must wait until the process is isolated.
    from kernels_probe.simulation import checkpoints, compilers, cuda, distributed, kernels

    importlib.import_module("kernels_probe.simulation.tensors")
    gpus.become(described_gpus)
    if gpus.count:
        nvml.install()
        cuda.install()
        kernels.install()
        compilers.simulate_triton()
    compilers.run_eagerly()
    distributed.install()
    checkpoints.install()
    driver.load()
    compilers.forbid_compiling()


def _run(driver: Driver, request: Job) -> None:
    from kernels_probe.simulation import checkpoints, tensors

    journal.send("forked", pid=os.getpid())
    journal.enter("arguments")
    os.chdir(request["folder"])
    gpus.become(request["gpus"])
    blame.keep_usage_errors()
    if not request["trust_remote_code"]:
        checkpoints.forbid_model_code()
    tensors.simulate()
    program, arguments = request["program"], request.get("arguments", [])
    sys.argv = [*program, *arguments]
    driver.start(Launch(program, arguments, request.get("skip_profile", False), request.get("load")))
    raise Started
