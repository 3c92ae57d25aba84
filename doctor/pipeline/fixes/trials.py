"""Runs a failed warm-up again with one thing changed, to learn which change fixes it."""

import shlex
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from doctor.engines.registry import command_builder_for, engine_named
from doctor.facts import Facts
from doctor.facts.finding import CheckId, Finding
from doctor.facts.machine import weakest
from doctor.facts.plan import Plan
from doctor.facts.runs import CHAT_TEMPLATE, Trial, Warmup
from doctor.launch.spelling import Changes
from doctor.pipeline.checking import run_checks, with_plan
from doctor.plugin import Check

OF_QUANTIZATION: tuple[CheckId, ...] = ("quant.checkpoint", "quant.supported", "bitsandbytes.build")
# The causes that another kernel or dtype could remove.
WORTH_A_TRIAL: tuple[CheckId, ...] = (
    *OF_QUANTIZATION,
    "cpu.instructions",
    "dtype.supported",
    "dtype.overflow",
    "attention.supported",
    "gpu.kernels",
    "triton.toolchain",
    "warmup.run",
    "warmup.output",
)


def run_trials(
    facts: Facts, findings: list[Finding], checks: Sequence[Check], warm_up: Callable[[Facts], Warmup]
) -> Iterator[Trial]:
    """Stops at the first change that passes, and passes over one that fails a static check."""
    builder = command_builder_for(facts.request)
    causes = [finding.id for finding in findings if finding.blocks and finding.subject != CHAT_TEMPLATE]
    for changes in _changes(facts, causes):
        if not all(map(builder.can_spell, changes)):
            continue
        variant = with_plan(builder.changed(changes), facts)
        if any(each.blocks for each in run_checks(checks, variant, "static")):
            continue
        results = run_checks(checks, replace(variant, warmup=warm_up(variant)), "warmup")
        change = shlex.join(builder.words(changes)) or "no quantization"
        if not any(finding.blocks or finding.leaves_open for finding in results):
            yield Trial(change, cured=True, command=command_builder_for(variant.request).shell_line())
            return
        yield Trial(change, cured=False)


def _changes(facts: Facts, causes: list[str]) -> list[Changes]:
    has_bad_weight = facts.warmup and facts.warmup.non_finite and facts.warmup.non_finite.weight
    if not causes or has_bad_weight or not set(causes) <= set(WORTH_A_TRIAL):
        return []
    dtypes, kernels, unquantized = _wider_dtype(facts.plan), _plain_attention(facts.plan), _unquantized(facts.plan)
    if causes[0] in OF_QUANTIZATION:
        return unquantized + dtypes + kernels
    if causes[0] == "attention.supported":
        return kernels + dtypes + unquantized
    return dtypes + kernels + unquantized


def _wider_dtype(plan: Plan) -> list[Changes]:
    if plan.dtype == "float16" and weakest(plan.gpus).has_bfloat16 is not False:
        return [{"dtype": "bfloat16"}]
    return [{"dtype": "float32"}] if plan.dtype in ("float16", "bfloat16") else []


def _plain_attention(plan: Plan) -> list[Changes]:
    """Gives the change to the plainest attention kernel. A server's CPU build has only its own kernel."""
    engine = engine_named(plan.engine)
    if plan.attention is None or (plan.device == "cpu" and not engine.command_line.is_optional):
        return []
    other = next((name for name in engine.plain_attention if name != plan.attention.name), None)
    return [{"attention": other}] if other else []


def _unquantized(plan: Plan) -> list[Changes]:
    return [{"quantize": None}] if plan.quantization and plan.quantization.at_load else []
