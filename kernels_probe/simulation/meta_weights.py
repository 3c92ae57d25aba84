"""Makes, moves and counts meta tensors. All of it runs with torch's function overrides turned off."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernels_probe.simulation.gpus import BLOCK_BYTES, MIB, gpus
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.storage import Record, attach, record_of

# Start-up code branches on the values of scales, maps and indices, so tensors of their size stay real.
REAL_ELEMENTS = 4096
REAL_INDICES = 1 << 16
LARGE_HOST_ELEMENTS = 1 << 22
INVENTED_ELEMENTS = 1 << 27


def place_of(tensor: Any) -> str:
    """Returns "cuda", "cpu" or "meta". Engines use true meta tensors too, so those must stay apart."""
    record = record_of(tensor)
    if record:
        return record.place
    return "meta" if tensor.is_meta else "cpu"


def is_invented(tensor: Any) -> bool:
    record = record_of(tensor)
    return record.invented or tensor.is_meta if record else False


def keeps_values(tensor: Any) -> bool:
    is_index = tensor.dim() == 1 and not tensor.is_floating_point()
    return bool(tensor.numel() <= (REAL_INDICES if is_index else REAL_ELEMENTS))


def settle(tensor: Any, place: str, invented: bool = False) -> Any:
    """Records where a new tensor is. A view of an older one stays where that is."""
    plainly_on_host = place == "cpu" and not invented and not tensor.is_meta
    if place == "meta" or plainly_on_host or tensor.layout != torch.strided or record_of(tensor):
        return tensor
    size = -(-tensor.untyped_storage().nbytes() // BLOCK_BYTES) * BLOCK_BYTES if place == "cuda" else 0
    if size > max(gpus.free_bytes, 0):
        raise torch.cuda.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / MIB:.0f} MiB, with {gpus.allocated_bytes / MIB:.0f} MiB "
            f"allocated and {gpus.free_bytes / MIB:.0f} MiB free."
        )
    return attach(tensor, Record(place, size, invented))


def move(tensor: Any, place: str, dtype: Any = None, copy: bool = False) -> Any:
    source = place_of(tensor)
    if place == source and dtype in (None, tensor.dtype) and not copy:
        return tensor
    if source == "meta" and place != "meta":
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if (source, place) == ("cuda", "cpu") and _is_result_of_kernel(tensor):
        tensor = settle(with_values(without_values(tensor)), "cpu", invented=True)
    too_large = not keeps_values(tensor) if place == "cuda" else _is_large_picture(tensor, dtype)
    if tensor.is_meta or place == "meta" or too_large:
        return settle(torch.empty_like(tensor, dtype=dtype, device="meta"), place)
    return settle(tensor.to(dtype or tensor.dtype, copy=True), place, is_invented(tensor))


def _is_result_of_kernel(tensor: Any) -> bool:
    """Finds a kernel's integers. Zero is a safe index on the GPU, but a count of zero tokens is never a reply."""
    record = record_of(tensor)
    is_small = keeps_values(tensor) and not tensor.is_floating_point()
    return bool(record and is_small and (record.is_result or tensor.is_meta))


def _is_large_picture(tensor: Any, dtype: Any) -> bool:
    """Tells whether it is an engine's largest allowed image or video, which would take gigabytes as floats."""
    return bool(dtype and dtype.is_floating_point and tensor.numel() > LARGE_HOST_ELEMENTS)


def without_values(tensor: Any) -> Any:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def with_values(tensor: Any) -> Any:
    """Returns ones for a meta tensor: they are valid as a scale, a count and an index."""
    if not tensor.is_meta:
        return tensor
    if tensor.numel() > INVENTED_ELEMENTS:
        raise CannotTell("The engine reads the values of a large tensor, and a dry run has none.")
    return torch.ones((), device="cpu").to(tensor.dtype).expand(tensor.shape).contiguous()


def untouched_zeros(like: Any) -> Any:
    """Returns zeros on the host that take no memory until they are written."""
    pages = mmap.mmap(-1, like.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def convert(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each tensor in a call's arguments or result."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(convert(change, each) for each in value)
    if type(value) is dict:
        return {key: convert(change, each) for key, each in value.items()}
    return value
