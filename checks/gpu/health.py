"""The GPUs' own account of their health."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import counted
from doctor.facts.machine import Gpu, Health
from doctor.plugin import check

RESET = Fix("Drain the GPU and reset it. If it comes back, have it replaced.")


@check("gpu.health", explained_by=["gpu.driver", "gpu.visible"])
def check_gpus_are_healthy(facts: Facts) -> Iterator[Finding]:
    """Are the GPUs free of ECC errors and throttling, and open to this process?

    Reads NVML's uncorrected ECC errors since the driver was loaded, row remapping, hardware slowdowns and the
    compute mode. A power cap is normal, and is left out.
    """
    gpus = [gpu for gpu in facts.plan.gpus if gpu.vendor == "nvidia"]
    problems = [finding for gpu in gpus for finding in _problems(gpu, facts)]
    if problems or not gpus:
        yield from problems
    elif all(gpu.health == Health() for gpu in gpus):
        yield skipped("The driver says nothing about the GPUs' health")
    else:
        yield passed("The driver reports no fault")


def _problems(gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    health, name = gpu.health, gpu.label
    allow = Fix("Set the default compute mode.", f"sudo nvidia-smi -i {gpu.index} -c DEFAULT")
    if health.compute_mode == "prohibited":
        yield failed(f"{name} is in the compute mode that admits no process", fix=allow, subject=name)
    elif health.compute_mode == "exclusive" and not facts.request.assume_idle:
        yield from _taken(gpu, allow)
    if health.remap_failed:
        yield failed(f"{name} has bad memory that it could not remap", fix=Fix("Have it replaced."), subject=name)
    elif health.uncorrected_ecc_errors:
        # Recent GPUs contain an error to the process that met it, so this does not prove that the next will fail.
        errors = counted(health.uncorrected_ecc_errors, "uncorrected ECC error")
        yield warned(f"{name} has had {errors}", fix=RESET, subject=name)
    elif health.remap_pending:
        yield warned(f"{name} has bad memory rows that wait for a reset", fix=RESET, subject=name)
    if health.slowdowns:
        fix = Fix("Check its cooling and its power supply.")
        yield warned(f"{name} is being slowed down: {', '.join(health.slowdowns)}", fix=fix, subject=name)


def _taken(gpu: Gpu, allow: Fix) -> Iterator[Finding]:
    """Finds a process that computes on an exclusive GPU. MPS's server is no obstacle, since it admits others."""
    holders = [holder for holder in gpu.holders if not holder.only_draws]
    if not holders or any((holder.name or "").startswith("nvidia-cuda-mps") for holder in holders):
        return
    summary = f"{gpu.label} admits one process, and pid {holders[0].pid} has it"
    if all(holder.name or holder.is_planned for holder in holders):
        yield failed(summary, fix=allow, subject=gpu.label)
    else:
        yield warned(
            summary,
            "That process cannot be seen from here. If it is MPS's server, the GPU is shared and all is well.",
            fix=Fix("Look it up with nvidia-smi on the host. Unless it is nvidia-cuda-mps-server, stop it."),
            subject=gpu.label,
        )
