"""Stands in for the parts of vLLM that need other ranks, the network or a compiled kernel's result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from kernels_probe.simulation import storage
from kernels_probe.simulation.patching import Name, nothing, operator_stand_ins, returning

from . import names


class SimulatedNccl:
    """A communicator whose collectives leave their output as it is."""

    available, disabled = True, False

    def __init__(self, group: Any, *_: Any, **__: Any) -> None:
        self.rank, self.world_size = group.rank(), group.size()

    def all_reduce(self, in_tensor: Any, out_tensor: Any = None, *_: Any, **__: Any) -> Any:
        return in_tensor.clone() if out_tensor is None else out_tensor

    all_gather = all_gatherv = reduce_scatter = reduce_scatterv = broadcast = send = recv = nothing
    group_start = group_end = destroy = nothing


class SimulatedFastAllReduce:
    """An all-reduce that is turned off, so vLLM falls back to NCCL."""

    disabled = True
    __init__ = custom_all_gather = custom_reduce_scatter = nothing
    should_custom_ar = should_use_symm_mem = returning(False)


def patch() -> None:
    names.SAME_NODE.replace(lambda group, source_rank=0: [True] * group.size())
    names.IS_HUB_BLOB.wrap(_is_hub_blob)
    names.MESSAGE_QUEUE.replace(staticmethod(nothing))
    names.REDUCE_BY_SENDING.replace(_all_reduce)
    names.KERNEL_SERVER_REACHABLE.replace(returning(True))  # so that kernels are chosen as on a machine that is online
    for operator, results in names.LIKE_FIRST_ARGUMENT.items():
        operator_stand_ins[operator] = functools.partial(_like_first_argument, results)
    for arrange in names.ARRANGE_SCALES:
        arrange.replace(functools.partial(_like_first_argument, 1))
    operator_stand_ins[names.VIEW_OF_HOST_MEMORY] = _view_from_gpu


def patch_communicators() -> None:
    """Replaces the communicators. Call it only for several ranks: one never imports them, or meets their faults."""
    names.NCCL.replace(SimulatedNccl)
    for all_reduce in names.FAST_ALL_REDUCES:
        all_reduce.replace(SimulatedFastAllReduce)


def _is_hub_blob(real: Callable[..., bool], snapshot: Path, *files: Path) -> bool:
    """Lets vLLM follow a link out of a model's folder within the Hub's cache, which the dry run has moved."""
    staged, repository = Path(Name(names.HUB_CACHE).get()).resolve(), snapshot.parent.parent
    if repository.parent == staged:
        return True
    if (staged / repository.name).resolve() != repository:
        return real(snapshot, *files)
    with mock.patch(names.HUB_CACHE.replace(":", "."), str(repository.parent)):  # the user's own cache
        return real(snapshot, *files)


def _all_reduce(tensor: Any, group: Any, *_: Any) -> Any:
    Name("torch.distributed:all_reduce").get()(tensor, group=group)
    return tensor


def _like_first_argument(results: int, *args: Any, **kwargs: Any) -> Any:
    first = next(value for value in (*args, *kwargs.values()) if hasattr(value, "shape"))
    result = first.new_empty(first.shape)
    return result if results == 1 else (result,) * results


def _view_from_gpu(on_host: Any) -> Any:
    """Returns a tensor that claims to be on the GPU and takes none of its memory."""
    view = on_host.new_empty(on_host.shape, device="meta")
    return storage.attach(view, storage.Record("cuda"))
