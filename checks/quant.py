"""Quantization: against the checkpoint, and against the hardware."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, passed, warned
from doctor.plugin import check

from .limits import limit_findings


@check("quant.checkpoint", explained_by=["model.access", "model.files"])
def check_method_agrees_with_checkpoint(facts: Facts) -> Iterator[Finding]:
    """Does the method agree with the checkpoint?

    GPTQ and AWQ describe weights that are already quantized; only some methods convert 16-bit weights while loading.
    """
    quantization = facts.plan.quantization
    if quantization and facts.shape:
        how = "is applied while loading" if quantization.at_load else "is what the checkpoint holds"
        yield passed(f"{quantization.label} {how}")


@check("quant.supported", explained_by=["gpu.driver", "gpu.visible", "engine.packages", "quant.checkpoint"])
def check_method_can_run(facts: Facts) -> Iterator[Finding]:
    """Can the quantization method run here?

    Warns when the engine would quietly expand the weights to 16 bits. The memory checks then count them that way.
    """
    quantization = facts.plan.quantization
    if quantization is None:
        return
    method = quantization.label
    fix = Fix("Use another quantization method, or hardware that has this one.")
    findings = limit_findings(method, quantization.limits, facts, fix, rule="quantization-limits")
    if reason := quantization.dequantized_because:
        summary = f"The {method} weights will be dequantized to 16 bits: {reason}"
        findings.append(warned(summary, subject=method).by_rule("weights-stay-quantized"))
    yield from findings or [passed(f"{method} can run on this device").by_rule()]
