"""Is what the model said finite and sane?"""

import re
from collections.abc import Iterator

from doctor.facts import (
    Facts,
    Finding,
    Fix,
    Likelihood,
    NonFinite,
    Peak,
    Plan,
    Served,
    Warmup,
    failed,
    passed,
    warned,
)
from doctor.plugin import check

from .trials import with_trials

# As a share of the loss of a uniform guess. Healthy models score under 0.45, and scrambled ones over 0.9.
NEAR_CHANCE, SUSPICIOUS = 0.8, 0.65
FLOAT16_MAX = 65504
TIGHT_HEADROOM = 1.1
COMMON_WORD = re.compile(r"\b(the|a|an|is|are|of|and|to|in|it|they|you|i|what|paris|was|dinner|evening)\b", re.I)
TRY_OTHERS = Fix("Verify the weight files, then try another dtype, attention kernel or quantization.")


@check("warmup.output", depth="warmup", explained_by=["warmup.run", "model.files", "dtype.overflow"])
def check_output_is_sane(facts: Facts) -> Iterator[Finding]:
    """Is the output finite and sane?

    Judges the logits as well as the text: NaN or infinity, one token over and over, or a likelihood of plain text
    that is close to chance. Names the first module whose values are not finite, and the headroom in float16. After a
    failure, the warm-up is run again with the dtype, the attention kernel or the quantization changed.
    """
    warmup = facts.warmup
    if warmup is None or (warmup.failure and not (warmup.non_finite or warmup.served)):
        return
    if warmup.non_finite:
        yield with_trials(_non_finite(warmup.non_finite, warmup, facts.plan), warmup)
        return
    findings = [*(_garbled(warmup, warmup.served) if warmup.served else ()), *_near_chance(warmup.likelihood)]
    findings += [] if warmup.served and warmup.served.garbled else _repetition(warmup)
    if warmup.constant_output:
        findings.append(failed("Different texts give the very same output", fix=TRY_OTHERS))
    if findings:
        yield from (with_trials(finding, warmup) for finding in findings)
    elif likelihood := warmup.likelihood:
        text = "its own answers" if likelihood.of_own_answers else "plain text"
        yield passed(f"Finite, with a loss of {likelihood.loss:.1f} on {text} (chance is {likelihood.chance:.1f})")
    else:
        yield passed("No answer is garbled" if warmup.served else "Finite, and it depends on the input")
    if warmup.float16_peak:
        yield _headroom(warmup.float16_peak)


def _headroom(peak: Peak) -> Finding:
    headroom = FLOAT16_MAX / peak.value
    summary = f"float16 has {headroom:,.1f}x headroom: the largest value was {peak.value:,.0f}, in {peak.module}"
    if headroom < TIGHT_HEADROOM:
        return warned(summary, "Another prompt may overflow.", fix=Fix("Run it in bfloat16."), id="dtype.overflow")
    return passed(summary, id="dtype.overflow")


def _garbled(warmup: Warmup, served: Served) -> Iterator[Finding]:
    bad = [sample for sample in warmup.samples if sample.is_garbled]
    texts = [sample.text for sample in warmup.samples if sample.tokens]
    if served.garbled:
        evidence = [
            f"{each.prompt!r} gave {each.text!r}{'' if each.finite else ', with NaN for its scores'}" for each in bad
        ]
        summary = f"{served.garbled} of {served.answers} answers are garbled ({served.garbled / served.answers:.0%})"
        yield failed(summary, *evidence[:2], "NaN logits look like that: one token wins every time.", fix=TRY_OTHERS)
    elif served.generates and not any(sample.text for sample in warmup.samples):
        yield failed("Every answer is empty", fix=TRY_OTHERS)
    elif texts and not any(map(COMMON_WORD.search, texts)):
        yield warned("No answer holds a common English word", *_answers(warmup), fix=TRY_OTHERS)


def _answers(warmup: Warmup) -> list[str]:
    return [f"{sample.prompt!r} gave {sample.text!r}" for sample in warmup.samples[:2]]


def _non_finite(found: NonFinite, warmup: Warmup, plan: Plan) -> Finding:
    where = f", first in {found.module}" if found.module else ""
    if found.weight:
        evidence = f"The weight {found.weight} itself holds NaN or infinity."
        fix = Fix("Download the checkpoint again. If it stays the same, it was saved that way.")
        return failed(f"The output is not finite{where}", evidence, *_answers(warmup), fix=fix, subject=found.module)
    if plan.dtype == "float16":
        fix = Fix("Run it in bfloat16, or in float32 on a GPU that has no bfloat16.")
        return failed(
            f"Values overflow float16{where}", *_answers(warmup), fix=fix, id="dtype.overflow", subject=found.module
        )
    return failed(f"The output is not finite{where}", *_answers(warmup), fix=TRY_OTHERS, subject=found.module)


def _repetition(warmup: Warmup) -> Iterator[Finding]:
    stuck = [sample for sample in warmup.samples if sample.is_stuck]
    evidence = [f"{sample.prompt!r} gave {sample.text!r}" for sample in stuck[:2]]
    summary = f"{len(stuck)} of {len(warmup.samples)} answers are one token over and over"
    # A healthy base model, decoding greedily, can get stuck on blank lines. Its likelihood then decides.
    is_blank = all(sample.text.isspace() for sample in stuck) and warmup.likelihood is not None
    if stuck and len(stuck) == len(warmup.samples) and not is_blank:
        yield failed(summary, *evidence, fix=TRY_OTHERS)
    elif warmup.samples and all(sample.is_garbled for sample in warmup.samples):
        yield failed("Every answer is garbled", *_answers(warmup), fix=TRY_OTHERS)
    elif any(sample.text.strip() for sample in stuck):
        yield warned(summary, *evidence, fix=TRY_OTHERS)


def _near_chance(likelihood: Likelihood | None) -> Iterator[Finding]:
    if likelihood is None or likelihood.loss < SUSPICIOUS * likelihood.chance:
        return
    evidence = f"Its loss is {likelihood.loss:.1f} nats a token, and a uniform guess scores {likelihood.chance:.1f}."
    if likelihood.decisive and likelihood.loss >= NEAR_CHANCE * likelihood.chance:
        yield failed("The model predicts plain text no better than chance", evidence, fix=TRY_OTHERS)
    else:
        yield warned("The model predicts plain English poorly", evidence, fix=TRY_OTHERS)
