"""Makes the user's calls, as the warm-up does, with meta weights, which have no values, and notes what came of them."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any

from kernels_probe import loading
from kernels_probe.channel import Job
from kernels_probe.simulation import journal
from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import CannotTell, progress
from kernels_probe.simulation.patching import returning, wrap

from . import failures, first_request, names

# For these, and for a model that is not quantized, the size was compared with real loads.
METHODS_OF_KNOWN_SIZE = (None, "nf4", "fp4", "int8")


def patch() -> None:
    names.TOKENIZER.get()
    _announce_weights(names.MODEL.get())
    # The load would fail at its end anyway, with an error that no longer says whose fault it is.
    names.POSTPONE_CONVERSION_ERRORS.replace(returning(contextlib.nullcontext()))


def _announce_weights(model_class: Any) -> None:
    method = inspect.getattr_static(model_class, names.LOAD_WEIGHTS, None)
    if not isinstance(method, (classmethod, staticmethod)):
        raise CannotTell(f"The dry run does not know this release, which has no {names.LOAD_WEIGHTS}.")

    def announced(*args: Any, **kwargs: Any) -> Any:
        journal.enter("weights")
        return method.__func__(*args, **kwargs)

    setattr(model_class, names.LOAD_WEIGHTS, type(method)(announced))


def run(job: Job) -> None:
    _require_what_can_be_simulated(job)
    _read_from(job["model"], "configuration")
    config = loading.read_config(job)
    _read_from(job["tokenizer"], "tokenizer")
    revision = job.get("revision") if job["tokenizer"] == job["model"] else None
    pinned = {"revision": revision} if revision else {}
    tokenizer = names.TOKENIZER.get().from_pretrained(
        job["tokenizer"], trust_remote_code=job["trust_remote_code"], **pinned
    )

    _read_from(job["model"], "model")
    if len(job["devices"]) > 1:
        wrap(loading, "options", _pool_memory_after)
    with failures.explained(job, config):
        model, missing, _ = loading.load_base(job, config)
    journal.note(unloaded_weights=missing)
    if job["adapter"]:
        _read_from(job["adapter"], "weights")
        model, _ = loading.add_adapter(job, model)
    _note_result(model, job)
    journal.enter("request")
    first_request.send(model, tokenizer, job)


def _require_what_can_be_simulated(job: Job) -> None:
    if job["task"] not in loading.AUTO_CLASSES:
        raise CannotTell("The dry run loads only models that take text.")
    on_gpus = all(device.startswith("cuda") for device in job["devices"])
    if job["devices"] != ["cpu"] and not (on_gpus and len(job["devices"]) <= gpus.count):
        raise CannotTell(f"The dry run cannot stand in for {', '.join(job['devices'])}.")


def _read_from(source: str, stage: str) -> None:
    """Enters a stage. A missing file is blamed on the deploy only if the command line names a local folder."""
    sys.argv = [names.PACKAGE, source]
    journal.enter(stage)


def _pool_memory_after(plan_options: Any, job: Job) -> Any:
    """Gives the one counted GPU the memory of all, once each has been asked for its own."""
    options = plan_options(job)
    gpus.usable_bytes *= len(job["devices"])
    return options


def _note_result(model: Any, job: Job) -> None:
    used = loading.really_used(model)
    journal.note(
        dtype=used["dtype"],
        attention=[used["attention"]] if used["attention"] else [],
        quantization=[used["quantization"]] if used["quantization"] else [],
    )
    if len(job["devices"]) > 1:
        journal.gap("The memory of the GPUs was counted as one, so a single GPU may still run out.")
    elif _size_is_known(model, used["quantization"]):
        journal.note_rank(0, weights_bytes=used["weights_bytes"])


def _size_is_known(model: Any, method: str | None) -> bool:
    # A checkpoint may hold both of two tied matrices. Their values then decide whether both are kept.
    if any(code.co_name == names.TIE_WEIGHTS for code in progress.readers_of_invented_values):
        return False
    has_quantizer = getattr(model, "hf_quantizer", None) is not None
    return method in METHODS_OF_KNOWN_SIZE and has_quantizer == bool(method)
