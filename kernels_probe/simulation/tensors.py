"""Intercepts torch's functions, so that tensors can claim to be on a GPU and most can do without values.

Plain meta tensors are used, because torch's FakeTensorMode loses the Parameter subclasses that loaders rely on.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from kernels_probe.simulation import kernels, meta_weights, shapes
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.meta_weights import convert, place_of, settle, tensors_in
from kernels_probe.simulation.patching import wrap
from kernels_probe.simulation.storage import note_invented_value_read, record_of

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Options = dict[str, Any]

FACTORIES = _device._device_constructors()
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
AFTER_EXAMPLE = {
    torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like,
    Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full,
}  # fmt: skip
GROWING = {"repeat", "repeat_interleave", "tile", "outer", "einsum", "matmul", "__matmul__"}
NEEDS_VALUES = re.compile(r"meta|data.dependent|data-independent|without output_size", re.IGNORECASE)
IN_PLACE = re.compile(r"[^_].*_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|and|or|xor|[lr]shift)__")

# These neither allocate nor read values. A large checkpoint calls them a million times.
UNAFFECTED = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "data", "requires_grad", "T")),
    Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.element_size, Tensor.is_contiguous, Tensor.__len__,
    Tensor.is_floating_point, Tensor.untyped_storage, Tensor.storage_offset, Tensor.narrow, Tensor.view, Tensor.t,
    Tensor.transpose, Tensor.unsqueeze, Tensor.squeeze, Tensor.detach, Tensor.__hash__,
    Tensor.requires_grad_, Tensor.permute, Tensor.select, Tensor.expand, torch.device,
}  # fmt: skip
READS = {
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__bool__, Tensor.__int__, Tensor.__float__,
    Tensor.__index__, Tensor.__contains__, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose,
}  # fmt: skip

# For a driver to fill: factories whose large results have no values on the host too, because weights are made there.
meta_on_host: set[str] = set()


class SimulatedTensors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Function, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in UNAFFECTED or (func is Tensor.__getitem__ and type(args[1]) in (int, slice)):
            return func(*args, **kwargs)
        if types and not all(issubclass(kind, Tensor) for kind in types):  # such as a tracer's proxy
            return func(*args, **kwargs)
        method = METHODS.get(func)
        if method is None and (name := kernels.extension_name(func)):
            return kernels.call(func, name, args, kwargs, self)
        with torch._C.DisableTorchFunction():
            return method(*args, **kwargs) if method else _call(func, args, dict(kwargs))


def simulate() -> None:
    """Turns the simulation on for good, in this thread and in those that start later."""
    SimulatedTensors().__enter__()
    wrap(threading.Thread, "start", _start_thread)


def _start_thread(real: Function, thread: threading.Thread) -> None:
    def run(work: Function) -> None:
        with SimulatedTensors():
            work()

    wrap(thread, "run", run)
    real(thread)


def _call(function: Function, args: Arguments, options: Options) -> Any:
    options.pop("pin_memory", None)
    tensors = tensors_in((*args, *options.values()))
    if function in READS:
        return _read(function, args, options, tensors)
    if place := _place_to_create_in(function, options.get("device"), tensors):
        return _create(function, args, options, place)
    if args and IN_PLACE.fullmatch(getattr(function, "__name__", "")) and isinstance(args[0], Tensor):
        return _write(function, args, options, tensors)
    return _compute(function, args, options, tensors)


def _place_to_create_in(function: Function, device: Any, tensors: list[Any]) -> str | None:
    """Returns the device for a new tensor, or None for a function that computes its result from other tensors."""
    if device is None and function in FACTORIES and not tensors:
        device = _device.CURRENT_DEVICE or "cpu"
    if device is not None:
        return "cuda" if isinstance(device, int) else str(torch.device(device).type)
    if function in AFTER_EXAMPLE and (place_of(tensors[0]) == "cuda" or not tensors[0].is_meta):
        return place_of(tensors[0])
    return None


def _read(function: Function, args: Arguments, options: Options, tensors: list[Any]) -> Any:
    if any(map(meta_weights.is_invented, tensors)):
        note_invented_value_read()
        if len(tensors) == 2 and all(tensor.is_meta for tensor in tensors):
            return tensors[0].shape == tensors[1].shape  # a comparison, and both would be all ones
        args = convert(meta_weights.with_values, args)
    return function(*args, **options)


def _create(function: Function, args: Arguments, options: Options, place: str) -> Any:
    if function in FROM_DATA:
        return _from_data(function, args, options, place)
    if place == "cuda":
        options.pop("generator", None)
    if place == "meta" or options.get("out") is not None:
        return function(*args, **{**options, "device": place})
    name = getattr(function, "__name__", "")
    tensor = shapes.result_of(function, args, {**options, "device": "meta"})
    if place == "cpu" and name in meta_on_host and not meta_weights.keeps_values(tensor):
        return settle(tensor, place)
    if place == "cpu" and tensor.numel() > meta_weights.LARGE_HOST_ELEMENTS and name in ("zeros", "empty"):
        return meta_weights.untouched_zeros(tensor)
    if place == "cpu" or meta_weights.keeps_values(tensor):
        tensor = _with_real_values(function, args, options, is_empty="empty" in name)
    if record := record_of(settle(tensor, place)):
        record.blank = "empty" in name
    return tensor


def _with_real_values(function: Function, args: Arguments, options: Options, is_empty: bool) -> Any:
    tensor = function(*args, **{**options, "device": "cpu"})
    if is_empty and meta_weights.keeps_values(tensor):
        tensor.untyped_storage().fill_(0)  # so that no run depends on what the memory held before
    return tensor


def _from_data(function: Function, args: Arguments, options: Options, place: str) -> Any:
    data = args[-1] if args else options.get("data")
    if isinstance(data, Tensor):
        return meta_weights.move(data, place, options.get("dtype"), copy=function is not torch.as_tensor)
    if any(map(meta_weights.is_invented, tensors_in(args))):
        note_invented_value_read()
        args = (*args[:-1], convert(meta_weights.with_values, data))
    return meta_weights.move(function(*args, **{**options, "device": "cpu"}), place)


def _compute(function: Function, args: Arguments, options: Options, tensors: list[Any]) -> Any:
    places = set(map(place_of, tensors))
    place = next((each for each in ("meta", "cuda") if each in places), "cpu")
    if any(tensor.is_meta for tensor in tensors) or (place == "cuda" and _grows_large(function, args, options)):
        result = _compute_shapes(function, args, options, place)
    else:
        result = function(*args, **options)
    invented = any(map(meta_weights.is_invented, tensors))
    for tensor in tensors_in((result,)):
        if not any(tensor is given for given in tensors):
            settle(tensor, place, invented)
    return result


def _grows_large(function: Function, args: Arguments, options: Options) -> bool:
    if getattr(function, "__name__", "") not in GROWING:
        return False
    try:
        return not meta_weights.keeps_values(shapes.result_of(function, args, options))
    except RuntimeError:  # the shape depends on the values
        return False


def _compute_shapes(function: Function, args: Arguments, options: Options, place: str) -> Any:
    try:
        if function is Tensor.__getitem__ and args[0].is_meta:
            return function(*args)  # a mask with values decides the shape
        return shapes.result_of(function, args, options)
    except RuntimeError as error:
        if place == "meta" or not NEEDS_VALUES.search(str(error)):
            raise
    note_invented_value_read()
    return function(*convert(meta_weights.with_values, args), **convert(meta_weights.with_values, options))


def _write(function: Function, args: Arguments, options: Options, tensors: list[Any]) -> Any:
    target = args[0]
    if not any(tensor.is_meta for tensor in tensors):
        result = function(*args, **options)
        _note_written(target, invented=any(map(meta_weights.is_invented, tensors)))
        return result
    if function is not Tensor.__setitem__:
        options.pop("generator", None)  # meta kernels refuse one
        shapes.check_write(function, args, options)
    _note_written(target, invented=True)
    return None if function is Tensor.__setitem__ else target


def _note_written(target: Any, invented: bool) -> None:
    if invented and not target.is_meta:
        settle(target, "cpu", invented)
    if record := record_of(target):
        record.blank = False
        record.invented = record.invented or invented


def _copy(target: Any, other: Any, non_blocking: bool = False) -> Any:
    if not isinstance(other, Tensor) or not (target.is_meta or other.is_meta):
        target.copy_(other)
    elif target.shape != other.shape:
        other.expand(other.shape[: max(other.dim() - target.dim(), 0)] + target.shape)  # raises as copy_ would
    if isinstance(other, Tensor) and other.is_meta and not target.is_meta and meta_weights.keeps_values(target):
        target.detach().copy_(meta_weights.with_values(meta_weights.without_values(target)))
    _note_written(target, invented=isinstance(other, Tensor) and meta_weights.is_invented(other))
    return target


def _to(tensor: Any, *args: Any, copy: bool = False, **options: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        return meta_weights.move(tensor, place_of(args[0]), args[0].dtype, copy)
    if args and isinstance(args[0], int):
        args = ("cuda", *args[1:])
    if isinstance(options.get("device"), int):
        options["device"] = "cuda"
    device, dtype, *_ = torch._C._nn._parse_to(*args, **options)
    return meta_weights.move(tensor, device.type if device else place_of(tensor), dtype, copy)


def _set_data(tensor: Any, data: Any) -> None:
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        torch._C._swap_tensor_impl(tensor, data.detach())  # torch will not assign across the two kinds


@functools.cache
def _device_at(place: str, index: int) -> Any:
    return torch.device(place, index if place == "cuda" else None)


def _address(tensor: Any) -> int:
    record = record_of(tensor) if tensor.is_meta else None
    return int(record.address + tensor.storage_offset() * tensor.element_size() if record else tensor.data_ptr())


def _is_nan(tensor: Any) -> Any:
    """Finds no NaN in made-up values, where engines look for what was never loaded. The answer broadcasts."""
    if not meta_weights.is_invented(tensor):
        return settle(tensor.isnan(), place_of(tensor))
    return settle(torch.zeros([1] * tensor.dim(), dtype=torch.bool, device="cpu"), place_of(tensor), invented=True)


METHODS: dict[Function, Function] = {
    Tensor.device.__get__: lambda tensor: _device_at(place_of(tensor), gpus.current),
    Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) == "cuda",
    Tensor.is_cpu.__get__: lambda tensor: place_of(tensor) == "cpu",
    Tensor.is_meta.__get__: lambda tensor: place_of(tensor) == "meta",
    Tensor.get_device: lambda tensor: gpus.current if place_of(tensor) == "cuda" else -1,
    Tensor.data.__set__: _set_data,
    Tensor.data_ptr: _address,
    Tensor.isnan: _is_nan,
    torch.isnan: _is_nan,
    Tensor.copy_: _copy,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.float: lambda tensor, **_: _to(tensor, torch.float32),
    Tensor.cuda: lambda tensor, *_, **__: meta_weights.move(tensor, "cuda"),
    Tensor.cpu: lambda tensor, *_, **__: meta_weights.move(tensor, "cpu"),
    Tensor.pin_memory: lambda tensor, *_, **__: tensor,
    Tensor.is_pinned: lambda tensor, *_, **__: place_of(tensor) == "cpu",
}
