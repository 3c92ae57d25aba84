"""Kernels that really ran, each filed under the check that owns it."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, KernelResult, failed, passed, skipped
from doctor.plugin import check


@check("warmup.run", depth="probe")
def check_kernels_compute_correctly(facts: Facts) -> Iterator[Finding]:
    """Do the chosen kernels run, and give the right numbers?

    Each runs in the target interpreter and is compared with a float32 reference.
    """
    if facts.probes is None:
        return
    if facts.probes.failure:
        yield facts.probes.failure.finding()
    by_kernel: dict[str, list[KernelResult]] = {}
    for result in facts.probes.kernels:
        by_kernel.setdefault(result.name, []).append(result)
    for results in by_kernel.values():
        broken = [result for result in results if not result.healthy]
        yield from map(_broken, broken) if broken else [_healthy(results)]


def _healthy(results: list[KernelResult]) -> Finding:
    first, ran = results[0], [result for result in results if result.error is not None]
    if not ran:
        return skipped(f"{first.name} was not run: {first.skipped}", id=first.owner, subject=first.name)
    worst = max(result.error or 0 for result in ran)
    devices = ", ".join(result.device for result in ran)
    return passed(f"{first.name} is right on {devices} (error {worst:.2%})", id=first.owner, subject=first.name)


def _broken(result: KernelResult) -> Finding:
    if result.failure:
        return result.failure.finding()
    measured = "The result holds NaN or infinity."
    if result.error is not None:
        measured = f"It is {result.error:.1%} off the float32 reference; the format explains {result.tolerance:.1%}."
    return failed(
        f"{result.name} gives wrong numbers on {result.device}",
        measured,
        fix=Fix("Reinstall its package for this torch, or choose another kernel. If all are wrong, suspect the GPU."),
        id=result.owner,
        subject=result.name,
    )
