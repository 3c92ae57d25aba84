"""Objections to the doctor's own settings, whichever engine they are for."""

from collections.abc import Iterator

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import caution, refusal
from doctor.facts import Finding

# Only the engine can act on these. The others describe the model, the traffic or the check.
ENGINE_SETTINGS = (
    "quantize",
    "dtype",
    "attention",
    "kv_cache_dtype",
    "gpu_memory_utilization",
    "batch_size",
    "num_shard",
)


def length_objections(deploy: AnyDeploy) -> Iterator[Finding]:
    prompt, total = deploy.request.max_input_tokens, deploy.request.max_total_tokens
    if prompt and total and prompt > total:
        yield refusal(
            "engine.flags",
            "input-within-total",
            f"The input limit ({prompt:,} tokens) must be within the total ({total:,})",
            "The total counts the prompt and the answer.",
            fix="Lower --max-input-tokens, or raise --max-total-tokens.",
            basis="observed",
        )


def unsupported_settings(deploy: AnyDeploy) -> Iterator[Finding]:
    """Warns of each setting that is set, and that the engine has no way to be told."""
    line = deploy.command_line
    for name in ENGINE_SETTINGS:
        is_honoured = name in line.settings or name in line.without_flags
        if not is_honoured and getattr(deploy.request, name) not in (None, "auto"):
            summary = f"{deploy.request.engine} has no setting like {deploy.flag(name)}, so it was left out"
            yield caution("engine.flags", "setting-exists", summary)
