"""Reads what SGLang does not log: the kernels that it chose, the weights that stayed empty and the cache's needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kernels_probe.simulation import journal, storage
from kernels_probe.simulation.patching import Name

from .public import pipeline_stage

_SRT = "sglang.srt"
_RUNNER = f"{_SRT}.model_executor.model_runner:ModelRunner"
_LOADER = f"{_SRT}.model_loader.loader:DefaultModelLoader"
LOAD_MODEL = Name(f"{_RUNNER}.load_model", optional=True)
LOAD_WEIGHTS = Name(f"{_LOADER}.load_weights_only", f"{_LOADER}.load_weights_and_postprocess", optional=True)
MEASURE_CACHE = Name(
    f"{_SRT}.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes", optional=True
)
PLAN_CACHE = Name(
    f"{_SRT}.model_executor.pool_configurator:DefaultPoolConfigurator.calculate_pool_sizes", optional=True
)
BUILD_ATTENTION = Name(f"{_SRT}.managers.scheduler:Scheduler.init_all_attention_backends", optional=True)
ATTENTION_CHOICES = ("prefill_attention_backend_str", "decode_attention_backend_str")

_loaded: list[Any] = []


def watch() -> None:
    LOAD_MODEL.observe(_note_model)
    LOAD_WEIGHTS.observe(_note_empty_weights)
    MEASURE_CACHE.observe(lambda available, *_: journal.note_rank(pipeline_stage(), kv_capacity_bytes=int(available)))
    PLAN_CACHE.observe(lambda _, plan, *__: journal.note_rank(pipeline_stage(), kv_bytes_per_token=plan._cell_size))
    BUILD_ATTENTION.observe(_note_attention)


def _note_model(_: None, runner: Any) -> None:
    journal.note(quantization=sorted({name for layer in runner.model.modules() for name in _quantization_names(layer)}))
    if not runner.is_draft_worker:
        config = runner.model_config
        journal.note(dtype=str(config.dtype).removeprefix("torch."), max_model_len=config.context_len)


def _quantization_names(layer: Any) -> Iterator[str]:
    for part in (getattr(layer, "quant_method", None), getattr(layer, "scheme", None)):
        if part is not None and not type(part).__name__.startswith("Unquantized"):
            yield type(part).__name__


def _note_empty_weights(_: None, model: Any, *__: Any) -> None:
    if not _loaded:  # a later one is a draft, which borrows matrices from its target
        journal.note(unloaded_weights=storage.never_filled(model))
    _loaded.append(model)
    journal.enter("model")


def _note_attention(_: None, scheduler: Any) -> None:
    chosen = (getattr(scheduler.tp_worker.model_runner, choice, None) for choice in ATTENTION_CHOICES)
    journal.note(attention=sorted(set(filter(None, chosen))))
