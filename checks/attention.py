"""The attention kernel."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.facts import Facts, Finding, Fix, passed
from doctor.plugin import check

from .limits import limit_findings


@check("attention.supported", explained_by=["gpu.driver", "gpu.visible", "model.architecture", "dtype.supported"])
def check_attention_kernel_can_run(facts: Facts) -> Iterator[Finding]:
    """Can the attention kernel run here, for this model?

    Compares the kernel that the engine will choose with the device, its compute capability, the dtype and the
    model's head size. Only a kernel that was asked for, or that the engine named in a dry run, can fail.
    """
    attention = facts.plan.attention
    sees_no_gpu = facts.plan.gpus_needed and not facts.plan.gpus
    if attention is None or (attention.is_guess and sees_no_gpu):
        return
    fix = Fix("Choose another attention kernel.")
    findings = limit_findings(attention.name, attention.limits, facts, fix, rule="attention-limits")
    if attention.is_guess:
        findings = [_as_guess(finding, facts.plan.engine) if finding.blocks else finding for finding in findings]
    probably = (
        f"{facts.plan.engine} will probably take {attention.name}, which" if attention.is_guess else attention.name
    )
    yield from findings or [passed(f"{probably} can run here").by_rule()]


def _as_guess(finding: Finding, engine: str) -> Finding:
    guess = f"That kernel was not asked for, and {engine} may choose another."
    return replace(finding, status="warn", evidence=(guess,))
