"""Runs SGLang's launcher until it waits for its schedulers, with one scheduler for each pipeline stage."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from kernels_probe.simulation import journal, processes
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell, Started
from kernels_probe.simulation.patching import returning
from kernels_probe.simulation.processes import Remote

from . import names, scheduler

FORMATS_FED_FROM_HEADERS = ("auto", "safetensors", "pt", "mistral", "dummy")
WHERE_IT_STOPS = (
    "SGLang was taken as far as its attention back ends. CUDA graphs, the prefix cache, the first forward pass and "
    "the HTTP server were not tried."
)


def patch() -> None:
    names.RUN_RECIPE.replace(_stop("With no flags, SGLang starts a command from its cookbook in place of this one."))
    names.RUN_DIFFUSION.replace(_stop("The dry run does not cover SGLang's diffusion server."))
    names.RESOLVE_ARGUMENTS.wrap(_resolve)
    names.LAUNCH_SCHEDULERS.replace(staticmethod(_launch_schedulers))
    names.LAUNCH_DETOKENIZERS.replace(staticmethod(returning(([], []))))


def _stop(reason: str) -> Callable[..., NoReturn]:
    def stop(*_: Any, **__: Any) -> NoReturn:
        raise CannotTell(reason)

    return stop


def _resolve(real: Callable[..., Any], arguments: Any) -> Any:
    if journal.progress.stage != "arguments":
        return real(arguments)
    journal.enter("configuration")
    result = real(arguments)
    _require_what_can_be_simulated(names.RESOLVED.get()(arguments))
    return result


def _require_what_can_be_simulated(settings: Any) -> None:
    if settings.device != "cuda":
        raise CannotTell(f"The dry run of SGLang simulates NVIDIA GPUs, and the device is {settings.device}.")
    if settings.use_ray or settings.encoder_only or settings.weight_cache_mode != "off":
        raise CannotTell("The dry run does not cover SGLang with Ray, as an encoder alone or with a weight cache.")
    for chosen in (settings.load_format, settings.speculative_draft_load_format or "auto"):
        if chosen not in FORMATS_FED_FROM_HEADERS:
            raise CannotTell(f"The load format {chosen} needs the weights themselves.")


def _launch_schedulers(arguments: Any, ports: Any, run_scheduler: Callable[..., None], **_: Any) -> tuple[Any, Any]:
    """Forks the schedulers now, as SGLang does. They work once the launcher has its tokenizer and waits."""
    parallel = names.PARALLEL.get()()
    _require_enough_gpus(parallel)
    replica = 0 if parallel.num_dp_ranks > 1 else None
    build = functools.partial(scheduler.build, run_scheduler, arguments, ports, replica)
    processes_of_stages = [Remote(returning(build), names.PACKAGE) for _ in range(parallel.pp_size)]

    def wait_for_ready() -> NoReturn:
        for stage, build_in_process in enumerate(processes_of_stages):
            build_in_process(stage)
        journal.gap(WHERE_IT_STOPS)
        processes.finish(Started(), names.PACKAGE)

    journal.enter("tokenizer")
    return names.LAUNCH_RESULT.get()(scheduler_infos=[], wait_for_ready=wait_for_ready), []


def _require_enough_gpus(parallel: Any) -> None:
    stages, ranks, *_ = names.RANKS_OF_NODE.get()(parallel.node_rank)
    replicas = 1 if parallel.attn_dp_enabled else parallel.num_dp_ranks
    needed = len(stages) * len(ranks) * replicas
    if needed > gpus.count:
        raise CannotTell(f"The command places {needed} ranks on {gpus.count} GPUs, and the dry run has no other nodes.")
    if parallel.nnodes > 1:
        journal.gap("The meeting with the other nodes was not tried.")
