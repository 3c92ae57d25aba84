"""Makes this process one rank of a world of any size, in which every other rank says what this one says."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from kernels_probe.simulation.patching import Name, nothing, returning, wrap

# Importing its module also registers the "fake" back end.
FAKE_STORE = Name("torch.testing._internal.distributed.fake_pg:FakeStore")
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"
WITHOUT_EFFECT = (
    "reduce", "broadcast", "broadcast_object_list", "barrier", "monitored_barrier", "send", "recv",
    "gather", "scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single",
)  # fmt: skip


class SimulatedWork:
    wait = is_completed = returning(True)


class SimulatedPeers:
    """Stands in for a handle on symmetric memory, in which each peer's buffer is this rank's own."""

    multicast_ptr = 0
    barrier = nothing

    def __init__(self, tensor: Any, group: Any) -> None:
        self._tensor = tensor

    def get_buffer(self, rank: int, sizes: Any, dtype: Any, storage_offset: int = 0) -> Any:
        return self._tensor.view(-1).view(dtype)[storage_offset : storage_offset + math.prod(sizes)].view(sizes)


def install() -> None:
    if not dist.is_available():
        return
    wrap(dist, "init_process_group", _join_world)
    wrap(dist, "new_group", lambda real, ranks=None, *_, **__: real(ranks, backend="fake"))
    collectives: dict[str, Callable[..., None]] = {
        **dict.fromkeys(WITHOUT_EFFECT, nothing),
        "all_reduce": _reduce,
        "all_gather": _gather,
        "all_gather_object": _gather_objects,
        "all_gather_into_tensor": _gather_into,
    }
    for name, effect in collectives.items():
        setattr(dist, name, _collective(effect))
    Name(f"{SYMMETRIC_MEMORY}:empty", optional=True).replace(torch.empty)
    Name(f"{SYMMETRIC_MEMORY}:rendezvous", optional=True).replace(SimulatedPeers)


def _join_world(real: Callable[..., None], *_: Any, world_size: int = 1, rank: int = 0, **__: Any) -> None:
    real("fake", store=FAKE_STORE.get()(), world_size=max(world_size, 1), rank=max(rank, 0))


def _collective(effect: Callable[..., None]) -> Callable[..., SimulatedWork | None]:
    def run(*args: Any, async_op: bool = False, **kwargs: Any) -> SimulatedWork | None:
        effect(*args, **kwargs)
        return SimulatedWork() if async_op else None

    return run


def _reduce(tensor: Any, op: Any = None, group: Any = None) -> None:
    """Simulates an all-reduce, by which ranks also gather: each fills its own column of a table of integers."""
    is_table = not tensor.is_floating_point() and tensor.shape[-1:] == (dist.get_world_size(group),)
    if is_table and op in (None, dist.ReduceOp.SUM):
        tensor.copy_(tensor[..., dist.get_rank(group), None].clone())


def _gather(tensor_list: list[Any], tensor: Any, group: Any = None) -> None:
    for gathered in tensor_list:
        if gathered.shape == tensor.shape:
            gathered.copy_(tensor)


def _gather_objects(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = [obj] * len(object_list)


def _gather_into(output_tensor: Any, input_tensor: Any, group: Any = None) -> None:
    if input_tensor.numel():
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.reshape(1, -1))
