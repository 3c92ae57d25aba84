"""The attention kernel."""

from collections.abc import Iterator

from checks.limits import limit_findings
from doctor.facts import Facts, Finding, Fix, passed
from doctor.plugin import check


@check("attention.supported", explained_by=["gpu.driver", "gpu.visible", "model.architecture", "dtype.supported"])
def check_attention_kernel_can_run(facts: Facts) -> Iterator[Finding]:
    """Can the attention kernel run here, for this model?

    Compares the kernel that the engine will choose with the device, its compute capability, the dtype and the
    model's head size.
    """
    attention = facts.plan.attention
    if attention is None:
        return
    fix = Fix("Choose another attention kernel.")
    findings = limit_findings(attention.name, attention.limits, facts, fix, rule="attention-limits")
    yield from findings or [passed(f"{attention.name} can run here").by_rule()]
