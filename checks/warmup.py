"""The real model: did it run as planned, and is its output sane?"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from doctor.facts import (
    Facts,
    Finding,
    Fix,
    Likelihood,
    NonFinite,
    Peak,
    Plan,
    Served,
    Used,
    Warmup,
    counted,
    failed,
    passed,
    warned,
)
from doctor.plugin import check

# As a share of the loss of a uniform guess. Healthy models score under 0.45, and scrambled ones over 0.9.
NEAR_CHANCE, SUSPICIOUS = 0.8, 0.65
FLOAT16_MAX = 65504
TIGHT_HEADROOM = 1.1
COMMON_WORD = re.compile(r"\b(the|a|an|is|are|of|and|to|in|it|they|you|i|what|paris|sea|dinner|evening)\b", re.I)
TRY_OTHERS = Fix("Verify the weight files, then try another dtype, attention kernel or quantization.")


@check("warmup.run", depth="warmup")
def check_model_loads_and_runs(facts: Facts) -> Iterator[Finding]:
    """Did the model load and run, as planned?

    A signal, a hang or an exception is filed under the check that owns its cause; this id keeps the rest. What was
    really used is read back from the loaded model, so a silent fallback is a finding.
    """
    warmup = facts.warmup
    if warmup is None:
        return
    if warmup.failure:
        yield _with_trials(warmup.failure.finding(), warmup)
    elif warmup.served:
        yield passed(f"{warmup.served.by} answered {counted(warmup.served.answers, 'prompt')}")
    elif warmup.used:
        used = warmup.used
        how = ", ".join(filter(None, (used.quantization, used.dtype, used.attention)))
        yield passed(f"{used.model_class} ran on {', '.join(used.devices)} ({how})")
    if warmup.used:
        yield from _fallbacks(warmup.used, facts.plan)
        yield from _strays(warmup.used)


def _with_trials(finding: Finding, warmup: Warmup) -> Finding:
    if finding.status != "fail" or not warmup.trials:
        return finding
    results = [
        f"Run again with {trial.change}, it {'passes' if trial.cured else 'still fails'}." for trial in warmup.trials
    ]
    cure = next((trial for trial in warmup.trials if trial.cured), None)
    fix = Fix(f"Run it with {cure.change}.", cure.command) if cure else finding.fix
    return replace(finding, evidence=(*finding.evidence, *results), fix=fix)


def _fallbacks(used: Used, plan: Plan) -> Iterator[Finding]:
    if plan.device != "cpu" and (strays := [device for device in used.devices if device in ("cpu", "meta", "disk")]):
        if len(strays) == len(used.devices):
            yield failed("The model fell back to the CPU", fix=Fix("Make the GPU visible to torch."), id="gpu.visible")
        else:
            yield failed(
                "Part of the model did not fit, and was offloaded", fix=Fix("Use more GPU memory."), id="memory.vram"
            )
    if used.dtype != plan.dtype:
        yield warned(f"It ran in {used.dtype}, not {plan.dtype}", id="dtype.supported")
    if plan.attention and used.attention and used.attention != plan.attention.name:
        yield warned(f"Attention fell back to {used.attention} from {plan.attention.name}", id="attention.supported")
    if plan.quantization and not plan.quantization.dequantized_because and not used.quantized_modules:
        yield warned(f"The weights were dequantized: no layer is in {plan.quantization.method}", id="quant.supported")


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def _strays(used: Used) -> Iterator[Finding]:
    fix = Fix("Use the config and the weight files of one and the same checkpoint.")
    if unused := used.unused_weights:
        # Scales and biases that a format or a config leaves out are dropped too, often harmlessly.
        is_grave = any(re.search(r"(proj|mlp\.\w+|lora_[AB](\.default)?)\.weight$", name) for name in unused)
        summary = "The checkpoint holds weights that the model has no place for, and they were dropped"
        yield (failed if is_grave else warned)(summary, _some(unused), fix=fix, id="model.files")
    if zeroed := used.zeroed_weights:
        summary = f"{counted(len(zeroed), 'matrix holds', 'matrices hold')} only zeros, as after an unfinished copy"
        yield warned(
            summary, _some(zeroed), fix=Fix("Compare the files' checksums with the publisher's."), id="model.files"
        )
    if missing := used.missing_weights:
        summary = f"The checkpoint lacks {counted(len(missing), 'weight')}, filled in with random numbers"
        # A missing pooler or task head is common, and often unused.
        in_layers = any(part.isdigit() for name in missing for part in name.split("."))
        yield (failed if in_layers else warned)(summary, _some(missing), fix=fix, id="model.files")


@check("warmup.output", depth="warmup", explained_by=["warmup.run", "model.files", "dtype.overflow"])
def check_output_is_sane(facts: Facts) -> Iterator[Finding]:
    """Is the output finite and sane?

    Judges the logits as well as the text: NaN or infinity, one token over and over, or a likelihood of plain text
    that is close to chance. Names the first module whose values are not finite, and the headroom in float16. After a
    failure, the warm-up is run again with the dtype, the attention kernel or the quantization changed.
    """
    warmup = facts.warmup
    if warmup is None or (warmup.failure and not warmup.non_finite):
        return
    if warmup.non_finite:
        yield _with_trials(_non_finite(warmup.non_finite, warmup, facts.plan), warmup)
        return
    findings = [*(_garbled(warmup, warmup.served) if warmup.served else ()), *_near_chance(warmup.likelihood)]
    findings += [] if warmup.served and warmup.served.garbled else _repetition(warmup)
    if warmup.constant_output:
        findings.append(failed("Different texts give the very same output", fix=TRY_OTHERS))
    if findings:
        yield from (_with_trials(finding, warmup) for finding in findings)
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
        yield failed(
            summary, *evidence[:2], "That is how NaN logits look: the same token wins every time.", fix=TRY_OTHERS
        )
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
    # A healthy base model, decoding greedily, can get stuck on blank lines.
    if stuck and len(stuck) == len(warmup.samples):
        yield failed(summary, *evidence, fix=TRY_OTHERS)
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
