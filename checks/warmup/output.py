"""Is what the model said finite and sane?"""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, warned
from doctor.facts.plan import Plan
from doctor.facts.runs import Likelihood, NonFinite, Peak, Served, Warmup
from doctor.plugin import check

from . import answers
from .answers import TRY_OTHERS, quoted
from .trials import with_trials

# As a share of the loss of a uniform guess. It counts only against a model that was not seen to copy, since some
# sound chat models score plain text no better than this.
SUSPICIOUS = 0.65
SAME_DIRECTION = 0.9999  # a cosine. Sound embedders give unrelated texts up to 0.9, and unloaded ones 0.999999.
MOSTLY_ORDERED = 0.75
FLOAT16_MAX = 65504
TIGHT_HEADROOM = 1.1


@check("warmup.output", depth="warmup", explained_by=["warmup.run", "model.files", "dtype.overflow"])
def check_output_is_sane(facts: Facts) -> Iterator[Finding]:
    """Is the output finite and sane?

    Judges a model against itself: it must go on with a list of words that it has just read, also at the deploy's
    length. Its answers must depend on the question and hold what --expect says, and an embedder must tell texts apart.
    Names the first module whose values are not finite, and the headroom in float16. After a failure, the warm-up is
    run again with the dtype, the attention kernel or the quantization changed.
    """
    warmup = facts.warmup
    if warmup is None or (warmup.failure and not (warmup.non_finite or warmup.served)):
        return
    if warmup.non_finite:
        yield with_trials(_non_finite(warmup.non_finite, warmup, facts.plan), warmup)
        return
    findings = list(_noise(warmup))
    if not any(finding.status == "fail" for finding in findings):
        findings += _of_meaning(warmup, facts)
    findings += answers.of_questions(warmup, facts.request.prompt)
    if warmup.samples or not warmup.served:
        has_fault = any(finding.status in ("fail", "warn") for finding in findings)
        findings = findings if has_fault else [passed(_what_was_shown(warmup)), *findings]
    yield from (with_trials(finding, warmup) for finding in findings)
    if warmup.float16_peak:
        yield _headroom(warmup.float16_peak)


def _noise(warmup: Warmup) -> Iterator[Finding]:
    if warmup.served and warmup.served.garbled:
        yield _garbled(warmup, warmup.served)
    elif warmup.samples and _writes_text(warmup) and not any(sample.text for sample in warmup.samples):
        yield failed("Every answer is empty", fix=TRY_OTHERS)
    else:
        yield from _repetition(warmup)


def _writes_text(warmup: Warmup) -> bool:
    return warmup.served.generates if warmup.served else warmup.through_chat


def _of_meaning(warmup: Warmup, facts: Facts) -> Iterator[Finding]:
    if not answers.copies(warmup):
        yield from _near_chance(warmup.likelihood)
    yield from answers.of_copying(warmup, facts.shape)
    yield from answers.of_knowledge(warmup, facts.shape)
    yield from answers.of_chat(warmup)
    yield from _of_separation(warmup)


def _of_separation(warmup: Warmup) -> Iterator[Finding]:
    separation = warmup.separation
    if warmup.constant_output:
        yield failed("Different texts give the very same output", fix=TRY_OTHERS)
    elif separation and (separation.unrelated_cosine or 0) >= SAME_DIRECTION:
        evidence = f"Their cosine is {separation.unrelated_cosine}, as with weights that were never loaded."
        yield failed("Unrelated texts get the same embedding", evidence, fix=TRY_OTHERS)
    elif separation and separation.ordered < MOSTLY_ORDERED:
        evidence = f"They did in {separation.ordered:.0%} of the comparisons. A model for another language may do that."
        yield warned("English texts that belong together do not come out closest", evidence, fix=TRY_OTHERS)


def _what_was_shown(warmup: Warmup) -> str:
    if copied := [each.prompt_tokens for each in warmup.copying if each.copies]:
        length = f" in a prompt of {max(copied):,} tokens" if max(copied) else ""
        return f"Finite, and it repeats a list that it has read{length}"
    if warmup.separation:
        return "Finite, and related texts come out closest"
    if likelihood := warmup.likelihood:
        return f"Finite, with a loss of {likelihood.loss:.1f} (chance is {likelihood.chance:.1f})"
    return "No answer is garbled" if warmup.served else "Finite, and it depends on the input"


def _headroom(peak: Peak) -> Finding:
    headroom = FLOAT16_MAX / peak.value
    summary = f"float16 has {headroom:,.1f}x headroom: the largest value was {peak.value:,.0f}, in {peak.module}"
    if headroom < TIGHT_HEADROOM:
        return warned(summary, "Another prompt may overflow.", fix=Fix("Run it in bfloat16."), id="dtype.overflow")
    return passed(summary, id="dtype.overflow")


def _garbled(warmup: Warmup, served: Served) -> Finding:
    bad = [sample for sample in warmup.samples if sample.is_garbled]
    evidence = [
        f"{each.prompt!r} gave {each.text!r}{'' if each.finite else ', with NaN for its scores'}" for each in bad
    ]
    summary = f"{served.garbled} of {served.answers} answers are garbled ({served.garbled / served.answers:.0%})"
    return failed(summary, *evidence[:2], "NaN logits look like that: one token wins every time.", fix=TRY_OTHERS)


def _non_finite(found: NonFinite, warmup: Warmup, plan: Plan) -> Finding:
    where = f", first in {found.module}" if found.module else ""
    if found.weight:
        evidence = f"The weight {found.weight} itself holds NaN or infinity."
        fix = Fix("Download the checkpoint again. If it stays the same, it was saved that way.")
        return failed(
            f"The output is not finite{where}", evidence, *quoted(warmup.samples), fix=fix, subject=found.module
        )
    if plan.dtype == "float16":
        fix = Fix("Run it in bfloat16, or in float32 on a GPU that has no bfloat16.")
        return failed(
            f"Values overflow float16{where}",
            *quoted(warmup.samples),
            fix=fix,
            id="dtype.overflow",
            subject=found.module,
        )
    return failed(f"The output is not finite{where}", *quoted(warmup.samples), fix=TRY_OTHERS, subject=found.module)


def _repetition(warmup: Warmup) -> Iterator[Finding]:
    stuck = [sample for sample in warmup.samples if sample.is_stuck]
    evidence = quoted(stuck)
    summary = f"{len(stuck)} of {len(warmup.samples)} answers are one token over and over"
    if stuck and len(stuck) == len(warmup.samples) and not _is_only_blank(warmup):
        yield failed(summary, *evidence, fix=TRY_OTHERS)
    elif warmup.samples and all(sample.is_garbled for sample in warmup.samples):
        yield failed("Every answer is garbled", *quoted(warmup.samples), fix=TRY_OTHERS)
    elif any(sample.text.strip() for sample in stuck) and (warmup.through_chat or not answers.copies(warmup)):
        yield warned(summary, *evidence, fix=TRY_OTHERS)


def _is_only_blank(warmup: Warmup) -> bool:
    """Tells a base model that got stuck on blank lines, as a sound one can, and that other tests have judged."""
    return all(sample.text.isspace() for sample in warmup.samples) and bool(warmup.likelihood or warmup.copying)


def _near_chance(likelihood: Likelihood | None) -> Iterator[Finding]:
    if likelihood is None or likelihood.loss < SUSPICIOUS * likelihood.chance:
        return
    evidence = f"Its loss is {likelihood.loss:.1f} nats a token, and a uniform guess scores {likelihood.chance:.1f}."
    if answers.is_near_chance(likelihood):
        yield failed("The model predicts plain text no better than chance", evidence, fix=TRY_OTHERS)
    else:
        yield warned("The model predicts plain English poorly", evidence, fix=TRY_OTHERS)
