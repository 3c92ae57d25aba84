"""Works out the shapes of results, and remembers them.

Many of torch's meta kernels are slow Python, and an engine repeats the same calls for each of thousands of experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernels_probe.simulation.meta_weights import convert, tensors_in, without_values

PLAIN_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.memory_format)

_new_results: dict[Any, tuple[Any, Any, Any]] = {}
_valid_writes: set[Any] = set()


def result_of(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Calls the function on meta tensors."""
    key = _key(function, args, options)
    if key in _new_results:
        shape, strides, dtype = _new_results[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    args, options = convert(without_values, args), convert(without_values, options)
    result = function(*args, **options)
    if key and _is_new(result, tensors_in((*args, *options.values()))):
        _new_results[key] = (result.shape, result.stride(), result.dtype)
    return result


def check_write(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> None:
    """Raises if the operands of an in-place function do not fit together."""
    key = _key(function, args, options)
    if key not in _valid_writes:
        before = _signature(args[0])
        function(*convert(without_values, args), **convert(without_values, options))
        if key and _signature(args[0]) == before:
            _valid_writes.add(key)


def _is_new(result: Any, operands: list[Any]) -> bool:
    if type(result) is not torch.Tensor or not result.is_meta or result.requires_grad or result.storage_offset():
        return False
    return not any(result.untyped_storage() is operand.untyped_storage() for operand in operands)


def _key(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Returns all that the result's shape depends on, or None if that is not plain to see."""
    try:
        return function, torch.get_default_dtype(), _signature(args), _signature(list(options.items()))
    except TypeError:
        return None


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if isinstance(value, PLAIN_VALUES):
        return type(value), value
    raise TypeError(type(value))
