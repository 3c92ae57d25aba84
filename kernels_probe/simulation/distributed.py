"""Stands in for torch.distributed. Values on the host really pass between ranks, and those on a GPU stay as they are.

With a short cut, most ranks have no process. Each of those is taken to say what this one says.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from kernels_probe.simulation import mail
from kernels_probe.simulation.kernels import note_launch
from kernels_probe.simulation.meta_weights import place_of
from kernels_probe.simulation.patching import Name, nothing, wrap

# Importing its module also registers the "fake" back end.
FAKE_STORE = Name("torch.testing._internal.distributed.fake_pg:FakeStore")
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"
ON_GPUS_ONLY = (
    "reduce",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "all_to_all",
    "all_to_all_single",
)
REDUCTIONS = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


@dataclass
class World:
    address: str = ""  # replicas that share nothing each have a world of their own
    running: Collection[int] | None = None  # the ranks that have a process, unless all do


world = World()


class SimulatedWork:
    """A collective that was begun. What is left to do, such as receiving, is done by the first wait."""

    def __init__(self, rest: Callable[[], Any] = nothing) -> None:
        self._rest = rest

    def wait(self, timeout: Any = None) -> bool:
        rest, self._rest = self._rest, nothing
        rest()
        return True

    is_completed = wait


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
        "barrier": _barrier,
        "monitored_barrier": _barrier,
        "all_reduce": _reduce,
        "all_gather": _gather,
        "all_gather_object": _gather_objects,
        "all_gather_into_tensor": _gather_into,
        "all_gather_single": _gather_into,
        "broadcast": _broadcast,
        "broadcast_object_list": _broadcast_objects,
    }
    collectives.update(dict.fromkeys(ON_GPUS_ONLY, nothing))
    for name, effect in collectives.items():
        setattr(dist, name, _collective(effect))
    dist.send = dist.isend = _send
    dist.irecv = _begin_receiving
    dist.recv = _receive
    Name(f"{SYMMETRIC_MEMORY}:empty", optional=True).replace(torch.empty)
    Name(f"{SYMMETRIC_MEMORY}:rendezvous", optional=True).replace(SimulatedPeers)


def _join_world(
    real: Callable[..., None],
    backend: Any = None,
    init_method: str = "",
    *_: Any,
    world_size: int = 1,
    rank: int = 0,
    **__: Any,
) -> None:
    world.address = init_method
    real("fake", store=FAKE_STORE.get()(), world_size=max(world_size, 1), rank=max(rank, 0))


def _collective(effect: Callable[..., None]) -> Callable[..., SimulatedWork | None]:
    def run(*args: Any, async_op: bool = False, **kwargs: Any) -> SimulatedWork | None:
        effect(*args, **kwargs)
        return SimulatedWork() if async_op else None

    return run


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def _channel(group: Any, sender: int, receiver: int, tag: int | None = None) -> Hashable:
    return world.address, (group or dist.group.WORLD).group_name, sender, receiver, tag


def _peers(value: Any, ranks: tuple[int, ...]) -> set[int]:
    """Returns the other ranks with which this value really passes."""
    if isinstance(value, torch.Tensor) and place_of(value) != "cpu":
        return set()
    return {rank for rank in ranks if rank != dist.get_rank() and (world.running is None or rank in world.running)}


def _from_each(value: Any, group: Any) -> list[Any]:
    """Returns the value of every rank of the group."""
    ranks, own = _ranks_of(group), dist.get_rank()
    peers = _peers(value, ranks)
    for rank in peers:
        mail.send(_channel(group, own, rank), value)
    return [mail.receive(_channel(group, rank, own)) if rank in peers else value for rank in ranks]


def _barrier(group: Any = None, *_: Any, **__: Any) -> None:
    _from_each(None, group)


def _reduce(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None) -> None:
    ranks = _ranks_of(group)
    values = [value for value in _from_each(tensor, group) if value is not tensor]
    combine = next((function for name, function in REDUCTIONS.items() if op == getattr(dist.ReduceOp, name)), torch.add)
    is_table = not tensor.is_floating_point() and tensor.shape[-1:] == (len(ranks),) and combine is torch.add
    if is_table and len(values) < len(ranks) - 1:  # ranks also gather by a sum, in which each fills its own column
        tensor.copy_(tensor[..., dist.get_rank(group), None].clone())
    elif values:
        tensor.copy_(functools.reduce(combine, values, tensor))


def _gather(tensor_list: list[Any], tensor: Any, group: Any = None) -> None:
    for gathered, value in zip(tensor_list, _from_each(tensor, group)):
        if gathered.shape == value.shape:
            gathered.copy_(value)


def _gather_objects(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = _from_each(obj, group)


def _gather_into(output_tensor: Any, input_tensor: Any, group: Any = None) -> None:
    if not input_tensor.numel():
        return
    rows = output_tensor.view(-1, input_tensor.numel())
    if not _peers(input_tensor, _ranks_of(group)):
        rows.copy_(input_tensor.reshape(1, -1))
    else:
        rows.copy_(torch.stack(_from_each(input_tensor, group)).view_as(rows))


def _from_one(value: Any, source: int | None, group: Any, place_in_group: int | None) -> Any:
    place = _ranks_of(group).index(source or 0) if place_in_group is None else place_in_group
    return _from_each(value, group)[place]


def _broadcast(tensor: Any, src: int | None = None, group: Any = None, group_src: int | None = None) -> None:
    if _peers(tensor, _ranks_of(group)):
        tensor.copy_(_from_one(tensor, src, group, group_src))


def _broadcast_objects(
    object_list: list[Any], src: int | None = None, group: Any = None, device: Any = None, group_src: int | None = None
) -> None:
    object_list[:] = _from_one(list(object_list), src, group, group_src)


def _send(tensor: Any, dst: int = 0, group: Any = None, tag: int = 0, group_dst: int | None = None) -> SimulatedWork:
    ranks = _ranks_of(group)
    rank = dst if group_dst is None else ranks[group_dst]
    if _peers(tensor, (rank,)):
        mail.send(_channel(group, dist.get_rank(), rank, tag), tensor.clone())
    return SimulatedWork()


def _begin_receiving(
    tensor: Any, src: int = 0, group: Any = None, tag: int = 0, group_src: int | None = None
) -> SimulatedWork:
    ranks = _ranks_of(group)
    rank = src if group_src is None else ranks[group_src]
    if not _peers(tensor, (rank,)):
        note_launch([tensor])
        return SimulatedWork()
    arrival = mail.expect(_channel(group, rank, dist.get_rank(), tag))
    return SimulatedWork(lambda: tensor.copy_(arrival()))


def _receive(tensor: Any, src: int = 0, *args: Any, **kwargs: Any) -> int:
    _begin_receiving(tensor, src, *args, **kwargs).wait()
    return src
