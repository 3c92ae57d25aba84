"""Runs an extension's operators for the shapes of their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.simulation import shapes
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.meta_weights import convert, settle, tensors_in
from kernels_probe.simulation.patching import operator_stand_ins, wrap
from kernels_probe.simulation.storage import record_of

GPU_DISPATCH_KEYS = ("", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
TORCH_NAMESPACES = ("aten", "prims", "profiler")

# Operators that are written in Python, by "namespace::name". They run, because they allocate work space.
written_in_python: dict[str, Callable[..., Any]] = {}


def install() -> None:
    wrap(torch.library.Library, "impl", _remember)


def _remember(
    real: Callable[..., Any], library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> Any:
    key = dispatch_key or library.dispatch_key
    if isinstance(op_name, str) and key in GPU_DISPATCH_KEYS and not options.get("with_keyset"):
        written_in_python[f"{library.ns}::{op_name.rpartition('::')[2]}"] = fn
    return real(library, op_name, fn, dispatch_key, **options)


def extension_name(function: Any) -> str | None:
    """Returns "namespace::name" for an operator that is not torch's own."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    name: str = function._qualified_op_name
    return None if name.partition("::")[0] in TORCH_NAMESPACES else name


def call(operator: Any, name: str, args: Any, kwargs: Any, simulation: Any) -> Any:
    """Runs Python code under the `simulation`, and falls back to the operator's shapes if that fails."""
    function = operator_stand_ins.get(name) or written_in_python.get(name)
    if function is None:
        return _shapes(operator, name, args, kwargs)
    try:
        with simulation:
            return function(*args, **kwargs)
    except torch.cuda.OutOfMemoryError:
        raise
    except (Exception, CannotTell):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
            raise
    return _shapes(operator, name, args, kwargs)


def _shapes(operator: Any, name: str, args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        tensors = tensors_in((*args, *kwargs.values()))
        if not tensors:
            return operator(*args, **kwargs)  # a question, such as whether a kernel was built for this GPU
        for record in filter(None, map(record_of, tensors)):
            record.invented, record.blank = True, False
        overload = getattr(operator, operator.overloads()[0]) if hasattr(operator, "overloads") else operator
        if not overload._schema.returns:
            return None
        try:
            result = shapes.result_of(operator, args, kwargs)
        except Exception as error:
            raise CannotTell(f"The kernel {name} cannot run without a GPU.") from error
        return convert(lambda tensor: settle(tensor, "cuda"), result)
