"""Builds vLLM's real engine core on one worker for each pipeline stage, and reads its plan for the cache."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation import journal
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.patching import returning
from kernels_probe.simulation.processes import Remote

from . import names, stand_ins

FORMATS_FED_FROM_HEADERS = ("auto", "hf", "safetensors", "pt", "mistral", "dummy", "bitsandbytes", "sharded_state")
DOUBTFUL_SHARE_OF_PEAK = 0.5
# Faster readers of the same files, with the package that each needs.
OTHER_SAFETENSORS_READERS = {
    "fastsafetensors": "fastsafetensors",
    "instanttensor": "instanttensor",
    "runai_streamer": "runai_model_streamer",
}


def build(config: Any) -> Any:
    journal.enter("devices")
    _leave_out_ray(config.parallel_config)
    _require_enough_gpus(config.parallel_config)
    _read_headers_only(config.load_config)
    _be_first_replica(config)
    _leave_out_connectors(config)
    if config.parallel_config.world_size_across_dp > 1:
        stand_ins.patch_communicators()
    names.PLAN_CACHE.wrap(_plan_cache)
    return names.ENGINE_CORE.get()(config, _executor_of_all_stages, False)


def _leave_out_ray(parallel: Any) -> None:
    if "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        importlib.import_module("ray")
        journal.gap("Ray was neither started nor asked to place the ranks.")


def _require_enough_gpus(parallel: Any) -> None:
    on_this_node = getattr(parallel, "local_world_size", parallel.world_size)
    needed = on_this_node * max(parallel.data_parallel_size_local, 1)
    if needed > gpus.count:
        raise CannotTell(f"The command places {needed} ranks on {gpus.count} GPUs, and the dry run has no other nodes.")


def _read_headers_only(loading: Any) -> None:
    chosen = loading.load_format
    if chosen in OTHER_SAFETENSORS_READERS:
        importlib.import_module(OTHER_SAFETENSORS_READERS[chosen])
        journal.gap(f"The weights' headers were read by vLLM's default loader, not by {chosen}.")
        loading.load_format, loading.model_loader_extra_config = "safetensors", {}
    elif chosen not in FORMATS_FED_FROM_HEADERS:
        raise CannotTell(f"The load format {chosen} needs the weights themselves.")
    if loading.safetensors_load_strategy != "torchao":
        loading.safetensors_load_strategy = "lazy"  # the others read whole files


def _be_first_replica(config: Any) -> None:
    """Does what the engine's own process would for data parallelism. Only experts are shared between replicas."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return
    parallel.data_parallel_rank = parallel.data_parallel_rank_local = parallel.data_parallel_index = 0
    if getattr(config.model_config, "is_moe", True):
        return
    if hasattr(parallel, "reconfigure_for_independent_dp_rank"):
        parallel.reconfigure_for_independent_dp_rank()
    else:
        parallel.data_parallel_size = parallel.data_parallel_size_local = 1


def _leave_out_connectors(config: Any) -> None:
    if config.kv_transfer_config is not None:
        journal.gap("The KV connector was not started: it needs the network or real memory.")
    config.kv_transfer_config = config.kv_events_config = None


def _executor_of_all_stages(config: Any) -> Any:
    """Returns the first stage's executor, whose calls also reach the later stages in their own processes."""
    parallel = config.parallel_config
    stages = parallel.pipeline_parallel_size
    ranks_per_stage = parallel.world_size // stages
    later = [
        Remote(functools.partial(_calls_of_rank, config, stage * ranks_per_stage), names.PACKAGE)
        for stage in range(1, stages)
    ]
    executor = _executor_of_rank(config, 0)
    callers = [executor.collective_rpc, *later]

    def call_every_rank(method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **_: Any) -> list[Any]:
        if method in names.SKIPPED_CALLS:
            return [] if method == names.CALL_WITHOUT_RESULTS else [None] * parallel.world_size
        results = []
        for stage, call in enumerate(callers):
            # Each worker takes itself for the first in a list that has one entry for each rank.
            own_args = (args[0][stage * ranks_per_stage :],) if method == names.INITIALIZE_CACHE else args
            results += call(method, args=own_args, kwargs=kwargs) * ranks_per_stage
        return results

    executor.collective_rpc = call_every_rank
    return executor


def _calls_of_rank(config: Any, rank: int) -> Any:
    return _executor_of_rank(config, rank).collective_rpc


def _executor_of_rank(config: Any, rank: int) -> Any:
    journal.enter("devices")
    single = names.EXECUTOR.get()
    if not hasattr(single, names.EXECUTOR_RANKS):
        raise CannotTell("The dry run does not know how this release gives a worker its rank.")
    address_rank_and_device = returning(("tcp://127.0.0.1:1", rank, 0))
    return type("SimulatedExecutor", (single,), {names.EXECUTOR_RANKS: address_rank_and_device})(config)


def _plan_cache(real: Callable[..., Any], config: Any, layers_by_rank: list[Any], available: Any, *args: Any) -> Any:
    journal.enter("cache")
    shortfall = _note_cache_needs(config, layers_by_rank) - min(available)
    try:
        plan = real(config, layers_by_rank, available, *args)
    except ValueError as error:
        # The pass ran eagerly, and a compiled one may need less.
        if 0 < shortfall < (gpus.peak_bytes - gpus.allocated_bytes) * DOUBTFUL_SHARE_OF_PEAK:
            raise CannotTell("The cache is too small by less than the profile pass may be wrong.") from error
        raise
    _note_cache_needs(config, layers_by_rank)  # planning may have shortened the context
    return plan


def _note_cache_needs(config: Any, layers_by_rank: list[Any]) -> int:
    """Returns the most that any stage needs for one sequence."""
    journal.note(max_model_len=config.model_config.max_model_len)
    ranks_per_stage = len(layers_by_rank) // config.parallel_config.pipeline_parallel_size
    needs = [_cache_needs(config, list(layers.values())) for layers in layers_by_rank[::ranks_per_stage]]
    for stage, figures in enumerate(needs):
        journal.note_rank(stage, **figures)
    return max(figures["kv_bytes"] for figures in needs)


def _cache_needs(config: Any, layers: list[Any]) -> dict[str, int]:
    specs = [getattr(layer, "spec", layer) for layer in layers]
    growing = [spec for spec in specs if hasattr(spec, "head_size")]  # a recurrent state does not grow with tokens
    return {
        "kv_bytes_per_token": round(sum(spec.page_size_bytes / spec.block_size for spec in growing)),
        "kv_bytes": sum(layer.max_memory_usage_bytes(config) for layer in layers),
    }
