"""Watches a worker load and profile its model, and notes what it chose and what that takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from kernels_probe.simulation import blame, journal, storage
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.patching import nothing, returning, wrap

from . import names


def patch() -> None:
    names.LOAD_MODEL.wrap(_load_model)
    names.LOAD_WEIGHTS.wrap(_load_weights)
    names.MEASURE_MEMORY.wrap(_measure_memory)
    names.ALLOCATE_CACHE.wrap(_allocate_cache)


def skip_profile_pass() -> None:
    def without_pass(real: Callable[..., Any], worker: Any) -> Any:
        journal.gap("The profile pass was left out, because it crashed or hung without a GPU.")
        setattr(worker.model_runner, names.PROFILE_PASS, nothing)
        return real(worker)

    names.MEASURE_MEMORY.wrap(without_pass)


def _stage_of(worker: Any) -> int:
    parallel = worker.parallel_config
    return int(worker.rank * parallel.pipeline_parallel_size // parallel.world_size)


def _modules_of(worker: Any) -> list[Any]:
    """Returns the layers of the model and of its draft."""
    drafters = [getattr(worker.model_runner, holder, None) for holder in names.DRAFT_HOLDERS]
    models = [worker.get_model(), *(getattr(drafter, "model", None) for drafter in drafters)]
    return [module for model in models for module in getattr(model, "modules", list)()]


def _load_model(real: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    journal.enter("model")
    real(worker, *args, **kwargs)
    journal.note_rank(_stage_of(worker), weights_bytes=int(worker.model_runner.model_memory_usage))
    layers = _modules_of(worker)
    journal.note(
        attention=sorted(set(filter(None, map(_attention_backend, layers)))),
        quantization=sorted({name for layer in layers for name in _quantization_names(layer)}),
    )


def _attention_backend(layer: Any) -> str | None:
    if not (hasattr(layer, "impl") and hasattr(layer, "get_attn_backend")):
        return None
    return str(layer.get_attn_backend().get_name())


def _quantization_names(layer: Any) -> Iterator[str]:
    method = getattr(layer, "quant_method", None)
    if method is None or type(method).__name__.startswith("Unquantized"):
        return
    parts = [method, getattr(layer, "scheme", None)]
    parts += [getattr(part, holder, None) for part in parts for holder in names.KERNEL_HOLDERS]
    for part in parts:
        if part is not None:
            yield part.__name__ if isinstance(part, type) else type(part).__name__


def _load_weights(real: Callable[..., None], loader: Any, model: Any, model_config: Any) -> None:
    journal.enter("weights")
    real(loader, model, model_config)
    is_draft = model_config.runner_type == "draft"  # a draft borrows matrices from its target later
    if not is_draft:
        journal.note(unloaded_weights=storage.never_filled(model))
    journal.enter("model")


def _measure_memory(real: Callable[..., int], worker: Any) -> int:
    journal.enter("profile")
    runner = worker.model_runner
    if getattr(runner, names.PROFILE_PASS) is not nothing:
        wrap(runner, names.PROFILE_PASS, functools.partial(_profile, worker))
    setattr(runner, names.PROFILE_GRAPHS, returning(0))
    available = real(worker)
    journal.note_rank(_stage_of(worker), kv_capacity_bytes=int(available))
    return available


def _profile(worker: Any, real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Runs the pass without compiling. A pass without values proves nothing by failing."""
    for module in _modules_of(worker):
        if hasattr(module, names.SKIP_COMPILING):
            setattr(module, names.SKIP_COMPILING, True)
    before = gpus.allocated_bytes
    gpus.reset_peak()
    with blame.skippable("The profile pass"):
        real(*args, **kwargs)
        journal.note_rank(_stage_of(worker), activation_bytes=gpus.peak_bytes - before)


def _allocate_cache(real: Callable[..., None], worker: Any, plan: Any) -> None:
    journal.enter("cache")
    extensible = getattr(worker.cache_config, names.EXTENSIBLE_CACHE, False)
    if extensible:
        # An extensible cache only reserves addresses at first, so an ordinary one stands in, with no limit.
        setattr(worker.cache_config, names.EXTENSIBLE_CACHE, False)
        gpus.usable_bytes += gpus.total_bytes
    with blame.skippable("Setting up the cache and its attention kernels", names.PACKAGE):
        real(worker, plan)
    if extensible:
        setattr(worker.cache_config, names.EXTENSIBLE_CACHE, True)
