"""Reads what vLLM does not log: the kernels that it chose, the weights that stayed empty and the cache's needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kernels_probe.simulation import journal, storage
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.patching import Name

from .public import pipeline_stage

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
LOAD_MODEL = Name(f"{_WORKER}.load_model", optional=True)
MEASURE_MEMORY = Name(f"{_WORKER}.determine_available_memory", optional=True)
WARM_UP = Name(f"{_WORKER}.compile_or_warm_up_model", optional=True)
LOAD_WEIGHTS = Name("vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights", optional=True)
PLAN_CACHE = Name("vllm.v1.engine.core:plan_kv_cache", "vllm.v1.engine.core:get_kv_cache_configs", optional=True)
DRAFT_HOLDERS = ("drafter", "speculator")
# Attributes that lead from a layer's quantization method to the kernel that it chose.
KERNEL_HOLDERS = ("scheme", "kernel", "fp8_linear", "w8a8_block_fp8_linear", "experts_cls")
DOUBTFUL_SHARE_OF_PEAK = 0.5


def watch() -> None:
    LOAD_MODEL.observe(_note_kernels)
    LOAD_WEIGHTS.observe(_note_empty_weights)
    MEASURE_MEMORY.observe(_note_activations)
    WARM_UP.wrap(_warm_up)
    PLAN_CACHE.wrap(_plan_cache)


def _note_kernels(_: Any, worker: Any) -> None:
    drafters = [getattr(worker.model_runner, holder, None) for holder in DRAFT_HOLDERS]
    models = [worker.get_model(), *(getattr(drafter, "model", None) for drafter in drafters)]
    layers = [module for model in models for module in getattr(model, "modules", list)()]
    journal.note(quantization=sorted({name for layer in layers for name in _quantization_names(layer)}))
    journal.note(attention=sorted(set(filter(None, map(_attention_backend, layers)))))
    journal.note_rank(pipeline_stage(), weights_bytes=int(worker.model_runner.model_memory_usage))


def _attention_backend(layer: Any) -> str | None:
    if not (hasattr(layer, "impl") and hasattr(layer, "get_attn_backend")):
        return None
    return str(layer.get_attn_backend().get_name())


def _quantization_names(layer: Any) -> Iterator[str]:
    method = getattr(layer, "quant_method", None)
    if method is None or type(method).__name__.startswith("Unquantized"):
        return
    parts = [method, getattr(layer, "scheme", None)]
    parts += [getattr(part, holder, None) for part in parts for holder in KERNEL_HOLDERS]
    for part in parts:
        if part is not None:
            yield part.__name__ if isinstance(part, type) else type(part).__name__


def _note_empty_weights(_: Any, loader: Any, model: Any, model_config: Any) -> None:
    if model_config.runner_type != "draft":  # a draft borrows matrices from its target later
        journal.note(unloaded_weights=storage.never_filled(model))


def _note_activations(_: Any, worker: Any) -> None:
    journal.note_rank(pipeline_stage(), activation_bytes=int(worker.peak_activation_memory))


def _warm_up(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    journal.enter("graphs")
    return real(*args, **kwargs)


def _plan_cache(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    journal.enter("cache")
    shortfall = _note_cache_needs(*args)
    try:
        plan = real(*args, **kwargs)
    except ValueError as error:
        # The pass ran eagerly, and a compiled one may need less.
        if 0 < shortfall < (gpus.peak_bytes - gpus.allocated_bytes) * DOUBTFUL_SHARE_OF_PEAK:
            raise CannotTell("The cache is too small by less than the profile pass may be wrong.") from error
        raise
    _note_cache_needs(*args)  # planning may have shortened the context
    return plan


def _note_cache_needs(*args: Any) -> int:
    """Returns by how much the tightest stage is short of one sequence, or 0 if that cannot be read."""
    with contextlib.suppress(Exception):
        config, layers_by_rank, available = args[:3]
        journal.note(max_model_len=config.model_config.max_model_len)
        ranks_per_stage = len(layers_by_rank) // config.parallel_config.pipeline_parallel_size
        needs = [_cache_needs(config, list(layers.values())) for layers in layers_by_rank[::ranks_per_stage]]
        for stage, figures in enumerate(needs):
            # For a model with no cache, vLLM measures nothing and says 0.
            capacity = int(available[stage * ranks_per_stage]) if any(layers_by_rank) else None
            journal.note_rank(stage, **figures, kv_capacity_bytes=capacity)
        return int(max(figures["kv_bytes"] for figures in needs) - min(available))
    return 0


def _cache_needs(config: Any, layers: list[Any]) -> dict[str, int]:
    specs = [getattr(layer, "spec", layer) for layer in layers]
    growing = [spec for spec in specs if hasattr(spec, "head_size")]  # a recurrent state does not grow with tokens
    return {
        "kv_bytes_per_token": round(sum(spec.page_size_bytes / spec.block_size for spec in growing)),
        "kv_bytes": sum(layer.max_memory_usage_bytes(config) for layer in layers),
    }
