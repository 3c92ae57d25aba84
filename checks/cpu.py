"""The CPU's instruction sets against what the software needs."""

from collections.abc import Iterator

from doctor.facts import Cpu, Facts, Finding, Fix, failed, passed, skipped
from doctor.plugin import check

NOTABLE = ("avx", "avx2", "fma", "avx512f", "atomics", "sve")


def spelled(flag: str) -> str:
    return {"atomics": "LSE", "abm": "LZCNT", "pni": "SSE3"}.get(
        flag, flag.upper().replace("_", ".").replace("X512", "X-512")
    )


def hypervisor_hint(cpu: Cpu) -> list[str]:
    hint = "This is a virtual machine, whose hypervisor may be hiding features: try the CPU type `host`."
    return [hint] if cpu.virtual else []


@check("cpu.instructions")
def check_cpu_has_required_instructions(facts: Facts) -> Iterator[Finding]:
    """Does this CPU have what the binaries to be loaded require?

    A missing instruction kills the server with SIGILL at the first call that uses it, which is often long after a
    clean import.
    """
    cpu = facts.machine.cpu
    if cpu.flags is None:
        yield skipped(f"The features of this CPU ({cpu.name}) cannot be read")
        return
    findings = [
        failed(
            f"{baseline.subject} needs {', '.join(map(spelled, lacking))}, which this CPU lacks",
            f"{baseline.source}.",
            f"The CPU is {cpu.name}.",
            *hypervisor_hint(cpu),
            fix=Fix(baseline.fix),
            subject=baseline.subject,
        )
        for baseline in facts.plan.cpu_baselines
        if (lacking := [flag for flag in baseline.flags if flag not in cpu.flags])
    ]
    features = ", ".join(spelled(flag) for flag in NOTABLE if flag in cpu.flags)
    yield from findings or [passed(f"{cpu.name} ({features})" if features else cpu.name)]
