"""Keeps kernels from being compiled. Triton and FlashInfer believe in a GPU, and their kernels do nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import torch

from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.patching import Name, import_if_present, nothing, returning

COMPILERS = {"ninja", "nvcc", "ptxas", "cmake", "make"}


class SimulatedTritonDriver:
    get_current_device = get_current_stream = returning(0)
    get_benchmarker = returning(nothing)

    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> Any:
        major, minor = gpus.capability
        return Name("triton.backends.compiler:GPUTarget").get()("cuda", major * 10 + minor, 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": gpus.shared_memory_bytes, "multiprocessor_count": gpus.multiprocessors}


class SimulatedKernels:
    """Stands in for a module of compiled functions that write into their arguments."""

    __call__ = nothing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return nothing


def simulate_triton() -> None:
    backends = import_if_present("triton.backends")
    if backends is None or "nvidia" not in backends.backends:
        return
    backends.backends["nvidia"].driver.is_active = staticmethod(returning(True))
    Name("triton.runtime:driver").get().set_active(SimulatedTritonDriver())
    Name("triton.runtime.jit:JITFunction.run").replace(nothing)
    Name("triton.runtime.autotuner:Autotuner.run").replace(nothing)


def run_eagerly() -> None:
    def uncompiled(model: Any = None, **_: Any) -> Any:
        return uncompiled if model is None else model

    torch.compile = uncompiled


def forbid_compiling() -> None:
    """Stops compilers from running. Call it once the engine is imported, so that its order of imports is kept."""
    with contextlib.suppress(Exception):  # a FlashInfer that is broken is for the engine to find
        build = Name("flashinfer.jit.core:JitSpec.build_and_load", optional=True)
        build.replace(returning(SimulatedKernels()))
    sys.addaudithook(_stop_compiler)


def _stop_compiler(event: str, details: tuple[Any, ...]) -> None:
    if event != "subprocess.Popen":
        return
    program, arguments = os.path.basename(os.fsdecode(details[0])), details[1]
    if program in COMPILERS and not {"--version", "-V"} & set(map(str, arguments)):
        raise CannotTell(f"The engine would compile a kernel with {program}, which a dry run does not do.")
