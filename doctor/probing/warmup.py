"""The warm-up through transformers."""

from typing import Any

import msgspec

from doctor.facts import MIB, Checkpoint, Facts, Failure, Fix, Model, Warmup, size
from doctor.probing.download import fetch
from doctor.probing.worker import Worker, torch_devices
from doctor.progress import Progress

BASE_SECONDS = 600.0
SLOW_DISK_BYTES_PER_SECOND = 50 * MIB


def warm_up(facts: Facts, model: Model, worker: Worker, progress: Progress) -> Warmup:
    if model.shape is None or model.shape.task == "other":
        return _not_run("Only text models can be warmed up", "Pass --depth probe to check the rest.")
    if not progress.allows_download(model.download_bytes):
        return _not_run(f"The download of {size(model.download_bytes)} was declined", "Pass --yes, or --depth probe.")
    parts: list[Checkpoint] = []
    for part in model.parts:
        fetched = fetch(part, facts.request.timeout, progress)
        if isinstance(fetched, Failure):
            return Warmup(failure=fetched)
        parts.append(fetched)
    stored = sum(length for part in parts for length in part.weight_files.values())
    timeout = facts.request.timeout or BASE_SECONDS + stored // SLOW_DISK_BYTES_PER_SECOND
    outcome = worker.run(_job(facts, model.shape.task, parts), "starting the warm-up", timeout)
    return msgspec.structs.replace(msgspec.convert(outcome.values, Warmup), failure=outcome.failure)


def _not_run(summary: str, fix: str) -> Warmup:
    return Warmup(failure=Failure(cause="warmup.run", summary=summary, fix=Fix(fix), inconclusive=True))


def _job(facts: Facts, task: str, parts: list[Checkpoint]) -> dict[str, Any]:
    plan, request, quantization = facts.plan, facts.request, facts.plan.quantization
    return {
        "job": "warmup",
        "task": task,
        "folder": parts[0].folder,
        "adapter": parts[1].folder if len(parts) > 1 else None,
        "tokenizer": next((part for part in reversed(parts) if part.has_tokenizer), parts[0]).folder,
        "trust_remote_code": request.trust_remote_code,
        "devices": torch_devices(plan),
        "dtype": plan.dtype,
        "attention": None if request.attention == "auto" else request.attention,
        "quantize": quantization.method if quantization and quantization.at_load else None,
        "double_quant": bool(quantization and quantization.double_quant),
    }
