"""Compiles each Triton kernel that is launched for the simulated card, and holds its shared memory against the limit.

Compiling needs no GPU, and stops once the shared memory is known. The launch itself does nothing.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from kernels_probe.simulation import errors, journal
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import progress
from kernels_probe.simulation.kernels import note_launch
from kernels_probe.simulation.meta_weights import tensors_in
from kernels_probe.simulation.patching import import_if_present, nothing, returning, wrap

# Cards differ in their 8-bit floats, and in the shared memory that products of matrices stage their tiles in.
MULTIPLIES = re.compile(r"\bdot(_scaled)?\(")


@dataclass
class Compiling:
    """What a run is told of compiling."""

    is_every_kernel: bool = False  # or else only those that differ between cards
    shared_bytes: dict[str, int] = field(default_factory=dict)  # of the kernels that have compiled before, by key


compiling = Compiling()


class SimulatedTritonDriver:
    get_current_stream = returning(0)
    get_benchmarker = returning(nothing)

    def __init__(self) -> None:
        self.utils = self

    def get_current_device(self) -> int:
        return gpus.current

    def get_current_target(self) -> Any:
        major, minor = gpus.capability
        return import_if_present("triton.backends.compiler").GPUTarget("cuda", major * 10 + minor, 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", gpus.current)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": gpus.shared_memory_bytes, "multiprocessor_count": gpus.multiprocessors}


class SimulatedKernel:
    n_regs = n_spills = 0
    _init_handles = __call__ = nothing

    def __init__(self, shared_bytes: int = 0) -> None:
        self.metadata = SimpleNamespace(shared=shared_bytes)

    def __getitem__(self, grid: Any) -> SimulatedKernel:
        return self


class _Lowered(BaseException):
    """Ends the compiler's stages, with the kernel's shared memory."""


def install() -> None:
    backends = import_if_present("triton.backends")
    if backends is None or "nvidia" not in backends.backends:
        return
    import triton

    nvidia = backends.backends["nvidia"]
    nvidia.driver.is_active = staticmethod(returning(True))
    triton.runtime.driver.set_active(SimulatedTritonDriver())
    wrap(triton.JITFunction, "run", _launch)
    wrap(triton.runtime.Autotuner, "run", _launch_first_that_fits)
    wrap(triton.compiler, "compile", _compile)
    wrap(nvidia.compiler, "add_stages", _stop_before_ptx)


def _launch(real: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    note_launch(tensors)
    if warmup or not (compiling.is_every_kernel or _differs_between_cards(kernel, tensors)):
        return SimulatedKernel()
    compiled = _compiled(real, kernel, args, {**kwargs, "grid": grid, "warmup": True})
    if compiled.metadata.shared > gpus.shared_memory_bytes:
        too_large = import_if_present("triton.runtime.errors").OutOfResources
        progress.certain_errors.append(too_large(compiled.metadata.shared, gpus.shared_memory_bytes, "shared memory"))
        raise progress.certain_errors[-1]
    return compiled


def _compiled(run: Callable[..., Any], kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            return run(kernel, *args, **kwargs) or SimulatedKernel()
    except Exception as error:
        is_of_source = type(error).__module__ == "triton.compiler.errors"
        if is_of_source and not errors.callers_read_invented_values():
            progress.certain_errors.append(error)
            raise
        errors.log(error)
        journal.gap(f"The Triton kernel {kernel.__name__} could not be compiled without a GPU.")
        return SimulatedKernel()


def _differs_between_cards(kernel: Any, tensors: list[Any]) -> bool:
    return any(tensor.dtype.is_floating_point and tensor.element_size() == 1 for tensor in tensors) or _multiplies(
        kernel
    )


_multiplying: dict[int, bool] = {}


def _multiplies(kernel: Any) -> bool:
    """Says whether the kernel, or one that it calls, multiplies matrices."""
    if id(kernel) not in _multiplying:
        _multiplying[id(kernel)] = False  # for one that calls itself
        named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
        callees = [each for each in named if isinstance(each, type(kernel))]
        _multiplying[id(kernel)] = bool(MULTIPLIES.search(kernel.src)) or any(map(_multiplies, callees))
    return _multiplying[id(kernel)]


def _launch_first_that_fits(real: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for tuning, which passes over the configurations that do not compile or fit."""
    tuner.nargs = dict(zip(tuner.arg_names, args))
    *others, last = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    for config in others:
        try:
            return _launch_with(config, tuner, args, kwargs)
        except Exception as error:
            if error not in progress.certain_errors:
                raise
    return _launch_with(last, tuner, args, kwargs)


def _launch_with(config: Any, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    if config.pre_hook:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _compile(real: Callable[..., Any], source: Any, target: Any = None, options: Any = None, **kwargs: Any) -> Any:
    settings = sorted((name, str(value)) for name, value in (options or {}).items() if name != "extern_libs")
    version = import_if_present("triton").__version__
    key = hashlib.sha256(repr((version, source.hash(), target, settings)).encode()).hexdigest()[:32]
    if key not in compiling.shared_bytes:
        try:
            real(source, target=target, options=options, **kwargs)
        except _Lowered as lowered:
            compiling.shared_bytes[key] = lowered.args[0]
            journal.send("compiled", key=key, shared_bytes=lowered.args[0])
    return SimulatedKernel(compiling.shared_bytes.get(key, 0))


def _stop_before_ptx(real: Callable[..., None], backend: Any, stages: dict[str, Any], *args: Any) -> None:
    def stop(module: Any, metadata: dict[str, Any]) -> None:
        raise _Lowered(metadata["shared"])

    real(backend, stages, *args)
    stages["ptx"] = stop
