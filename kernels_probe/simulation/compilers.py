"""Keeps torch.compile, kernel libraries and programs such as nvcc from compiling. Their kernels do nothing."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.simulation.journal import CannotTell, progress
from kernels_probe.simulation.kernels import note_launch
from kernels_probe.simulation.meta_weights import tensors_in
from kernels_probe.simulation.patching import Name, nothing, when_imported

COMPILERS = {"ninja", "nvcc", "ptxas", "cmake", "make"}
# The functions with which libraries build a kernel while the engine runs.
BUILDERS = {
    "flashinfer.jit.core": ("JitSpec.build_and_load",),
    "cutlass.cute": ("compile",),
    "cutlass.cute.runtime": ("from_dlpack",),  # it only describes a tensor to the compiler
    "tvm_ffi.cpp": ("load", "load_inline"),
    "tilelang.jit": ("compile",),
}


class SimulatedKernels:
    """Stands in for a module of compiled functions that write into their arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> SimulatedResult:
        note_launch(tensors_in((*args, *kwargs.values())))
        return SimulatedResult()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class SimulatedResult(int):
    """What a compiled function returns: zero as a size, or an object with more such functions."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        progress.has_guessed = True
        return SimulatedKernels()


class SimulatedBuilder:
    """Stands in for a compiler's entry point, which may take options in brackets."""

    def __call__(self, *_: Any, **__: Any) -> SimulatedKernels:
        return SimulatedKernels()

    def __getitem__(self, options: Any) -> SimulatedBuilder:
        return self


class SimulatedCompiled:
    """What torch.compile returns, compiling ahead of time included. It calls the function as it is."""

    save_compiled_function = disable_guard_check = nothing

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def aot_compile(self, example: Any) -> SimulatedCompiled:
        return SimulatedCompiled(getattr(self._function, "__func__", self._function))


def install() -> None:
    torch.compile = _uncompiled
    for module, builders in BUILDERS.items():
        when_imported(module, functools.partial(_patch_builders, builders))
    sys.addaudithook(_stop_compiler)


def _uncompiled(model: Any = None, **_: Any) -> Any:
    if model is None:
        return _uncompiled
    return model if isinstance(model, torch.nn.Module) else SimulatedCompiled(model)


def _patch_builders(builders: tuple[str, ...], module: Any) -> None:
    for builder in builders:
        Name(f"{module.__name__}:{builder}", optional=True).replace(SimulatedBuilder())


def _stop_compiler(event: str, details: tuple[Any, ...]) -> None:
    if event != "subprocess.Popen":
        return
    program, arguments = os.path.basename(os.fsdecode(details[0])), details[1]
    if program in COMPILERS and not {"--version", "-V"} & set(map(str, arguments)):
        raise CannotTell(f"The engine would compile a kernel with {program}, which a dry run does not do.")
