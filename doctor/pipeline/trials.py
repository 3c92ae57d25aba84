"""Runs a failed warm-up again with one thing changed, to learn which change cures it."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from doctor.facts import Facts, Finding, Trial, Warmup, weakest
from doctor.launch.spelling import can_spell, pasteable, spell
from doctor.pipeline.judging import run_checks, with_plan
from doctor.pipeline.remedies import Changes, changed
from doctor.plugin import Check

# The causes that another kernel or dtype could remove.
CURABLE = re.compile(r"(warmup|dtype|attention|quant|bitsandbytes|triton)\.|gpu.kernels|cpu.instructions")


def run_trials(
    facts: Facts, findings: list[Finding], checks: Sequence[Check], warm_up: Callable[[Facts], Warmup]
) -> Iterator[Trial]:
    """It stops at the first cure, and passes over a change that fails a static check."""
    warmup, failures = facts.warmup, [finding for finding in findings if finding.blocks]
    if warmup is None or not failures or not all(CURABLE.match(finding.id) for finding in failures):
        return
    if warmup.non_finite and warmup.non_finite.weight:
        return
    for changes in _changes(facts, failures[0].id):
        variant = with_plan(changed(facts.request, changes), facts)
        if not all(can_spell(facts.request, name) for name in changes) or any(
            each.blocks for each in run_checks(checks, variant, "static")
        ):
            continue
        results = run_checks(checks, replace(variant, warmup=warm_up(variant)), "warmup")
        cured = not any(finding.blocks or finding.leaves_open for finding in results)
        yield Trial(
            shlex.join(spell(facts.request, changes)) or "no quantization",
            cured,
            pasteable(variant.request) if cured else None,
        )
        if cured:
            return


def _changes(facts: Facts, cause: str) -> list[Changes]:
    plan = facts.plan
    wider = {"float16": ("bfloat16", "float32"), "bfloat16": ("float32",)}.get(plan.dtype, ())
    has_bfloat16 = weakest(plan.gpus).has_bfloat16 is not False
    dtypes: list[Changes] = [{"dtype": dtype} for dtype in wider if has_bfloat16 or dtype != "bfloat16"][:1]
    kernels: list[Changes] = [{"attention": "eager"}] if plan.attention and plan.attention.name != "eager" else []
    plain: list[Changes] = [{"quantize": None}] if plan.quantization and plan.quantization.at_load else []
    if cause.startswith(("quant", "bitsandbytes")):
        return plain + dtypes + kernels
    return kernels + dtypes + plain if cause.startswith("attention") else dtypes + kernels + plain
