"""Builds SGLang's real scheduler up to its CUDA graphs, and notes what it chose and what that takes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from kernels_probe.simulation import blame, journal, processes, storage
from kernels_probe.simulation.gpus import gpus

from . import names

EXPERT_MAP_ELEMENTS = 1 << 25

# The model runners of this rank, in the order in which they began to load.
_runners: list[Any] = []


class ReachedGraphs(BaseException):
    """The end of what runs without real kernels. It is no Exception, which SGLang would take for a crash."""


def patch() -> None:
    names.BUILD_SCHEDULER.wrap(_build_scheduler)
    names.LOAD_TOKENIZER.wrap(_load_tokenizer)
    names.PLACE_EXPERTS.wrap(_place_experts)
    names.LOAD_MODEL.wrap(_load_model)
    names.ALLOCATE_CACHE.wrap(_allocate_cache)
    names.MEASURE_CACHE.wrap(_measure_cache)
    names.PLAN_CACHE.wrap(_plan_cache)
    names.BUILD_ATTENTION.wrap(_build_attention)
    names.CAPTURE_GRAPHS.replace(_stop_at_graphs)
    names.LOAD_WEIGHTS.wrap(_load_weights)


def build(run_scheduler: Callable[..., None], arguments: Any, ports: Any, replica: int | None, stage: int) -> None:
    """Builds the first rank of a pipeline stage."""
    journal.enter("devices")
    with contextlib.suppress(ReachedGraphs):
        run_scheduler(arguments, ports, gpu_id=0, tp_rank=0, pp_rank=stage, dp_rank=replica, pipe_writer=None)


def _stage() -> int:
    return int(names.PARALLEL.get()().pp_rank)


def _build_scheduler(real: Callable[..., None], *args: Any, **kwargs: Any) -> NoReturn:
    """Ends the run at an error, for which SGLang would only signal its parent."""
    with processes.ending_on_error(names.PACKAGE), contextlib.suppress(ReachedGraphs):
        real(*args, **kwargs)
    raise ReachedGraphs


def _stop_at_graphs(scheduler: Any) -> NoReturn:
    raise ReachedGraphs


def _load_tokenizer(real: Callable[..., None], scheduler: Any) -> None:
    journal.enter("tokenizer")
    real(scheduler)
    journal.enter("devices")


def _place_experts(real: Callable[..., None], runner: Any) -> None:
    """Keeps the values of the maps of experts, by which the loader places their weights."""
    from kernels_probe.simulation import meta_weights  # it imports torch

    usual, meta_weights.REAL_ELEMENTS = meta_weights.REAL_ELEMENTS, EXPERT_MAP_ELEMENTS
    real(runner)
    meta_weights.REAL_ELEMENTS = usual


def _load_model(real: Callable[..., None], runner: Any) -> None:
    journal.enter("model")
    _runners.append(runner)
    config = runner.model_config
    if not runner.is_draft_worker:
        journal.note(dtype=str(config.dtype).removeprefix("torch."), max_model_len=config.context_len)
    real(runner)
    journal.note(quantization=sorted({name for layer in runner.model.modules() for name in _quantization_names(layer)}))


def _quantization_names(layer: Any) -> Iterator[str]:
    for part in (getattr(layer, "quant_method", None), getattr(layer, "scheme", None)):
        if part is not None and not type(part).__name__.startswith("Unquantized"):
            yield type(part).__name__


def _load_weights(real: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    journal.enter("weights")
    real(model, *args, **kwargs)
    if not _runners[-1].is_draft_worker:  # a draft borrows matrices from its target later
        journal.note(unloaded_weights=storage.never_filled(model))
    journal.enter("model")


def _allocate_cache(real: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    journal.enter("cache")
    if not runner.is_draft_worker:
        gc.collect()
        journal.note_rank(_stage(), weights_bytes=gpus.allocated_bytes)
    real(runner, *args, **kwargs)


def _measure_cache(real: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    available = real(*args, **kwargs)
    journal.note_rank(_stage(), kv_capacity_bytes=available)
    return available


def _plan_cache(real: Callable[..., Any], planner: Any, *args: Any, **kwargs: Any) -> Any:
    journal.note_rank(_stage(), kv_bytes_per_token=getattr(planner, names.BYTES_PER_TOKEN, None))
    return real(planner, *args, **kwargs)


def _build_attention(real: Callable[..., None], scheduler: Any) -> None:
    with blame.skippable("Setting up the attention back ends", names.PACKAGE):
        real(scheduler)
    chosen = (getattr(scheduler.tp_worker.model_runner, choice, None) for choice in names.ATTENTION_CHOICES)
    journal.note(attention=sorted(set(filter(None, chosen))))
