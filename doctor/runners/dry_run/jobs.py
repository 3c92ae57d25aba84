"""The job that a dry run's child is sent."""

import os
from pathlib import Path
from typing import Any

import msgspec

from doctor.engines.common.offline import offline_kernel_cache
from doctor.engines.engine import Startup
from doctor.engines.registry import command_builder_for
from doctor.facts import Facts, Request
from doctor.facts.dry_run import DryRunKey
from doctor.facts.model import Checkpoint, Model
from doctor.runners.loading import loading_job
from doctor.runners.server.command import program_of
from doctor.runners.server.forms import first_requests

Job = dict[str, Any]
PLAIN = {"attention": None, "quantize": None, "double_quant": False}


def job_for(facts: Facts, key: DryRunKey, startup: Startup, scratch: Path) -> Job:
    request, gpus = facts.request, key.gpus
    job = {
        "job": "dry_run",
        "driver": str(startup.driver),
        "gpus": [msgspec.to_builtins(gpus)] * gpus.count if gpus else [],
        "folder": os.path.abspath((request.launch and request.launch.folder) or "."),
        "scratch": str(scratch),
        "trust_remote_code": request.trust_remote_code,
    }
    assert facts.model is not None
    return job | (_load(facts, facts.model) if startup.is_library else _command(facts, key))


def _command(facts: Facts, key: DryRunKey) -> Job:
    request = facts.request
    plain = Request(
        engine=request.engine,
        revision=request.revision,
        trust_remote_code=request.trust_remote_code,
        num_shard=request.num_shard,
    )
    builder, program = command_builder_for(plain), program_of(request)
    return {
        "program": program,
        "requests": first_requests(),
        "compiles_every_kernel": request.depth != "dry-run",
        "executable": facts.stack.engines[request.engine].program,
        # The child has another home folder.
        "arguments": [os.path.expanduser(word) if word == request.model_id else word for word in key.arguments],
        "control_arguments": [
            *builder.line.naming(os.path.expanduser(request.model_id or ""), program),
            *builder.server_arguments(),
        ],
    }


def _load(facts: Facts, model: Model) -> Job:
    def named(part: Checkpoint) -> str | None:
        return part.id if part.source == "hub" else part.folder

    parts, cache = model.parts, offline_kernel_cache(facts.request, facts.machine, facts.stack)
    load = loading_job(facts, model.shape.task if model.shape else "other") | {
        "model": named(parts[0]),
        "adapter": named(parts[1]) if len(parts) > 1 else None,
        "tokenizer": named(next((part for part in reversed(parts) if part.has_tokenizer), parts[0])),
        "offline_kernel_cache": cache and cache.folder,
    }
    return {"program": [], "load": load, "control_load": load | PLAIN, "avoids": ["experts"]}
