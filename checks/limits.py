"""Compares a kernel's limits with the plan. Shared by the attention and quantization checks."""

from doctor.facts import Facts, Finding, Fix, Limits, dotted, failed, warned

DEVICE_NAMES = {"cuda": "NVIDIA GPUs", "rocm": "AMD GPUs", "mps": "Apple GPUs", "cpu": "the CPU"}


def _breaches(limits: Limits, facts: Facts) -> list[str]:
    """Each completes a sentence that opens with the kernel's name."""
    plan, found = facts.plan, []
    if limits.devices and plan.device not in limits.devices:
        found.append(f"does not run on {DEVICE_NAMES[plan.device]}")
    elif limits.devices and "cpu" not in limits.devices and not plan.gpus:
        found.append("needs a GPU, and the process sees none")
    if floor := limits.min_capability:
        too_old = {gpu.name: gpu.capability for gpu in plan.gpus if gpu.capability and gpu.capability < floor}
        found += [
            f"needs compute capability {dotted(floor)}; {name} has {dotted(has)}" for name, has in too_old.items()
        ]
    if limits.dtypes and plan.dtype not in limits.dtypes and (facts.shape or facts.request.dtype != "auto"):
        found.append(f"runs in {' or '.join(limits.dtypes)}, not {plan.dtype}")
    if limits.max_head_dim and facts.shape and facts.shape.head_dim > limits.max_head_dim:
        found.append(f"takes heads of up to {limits.max_head_dim} values; this model's have {facts.shape.head_dim}")
    if (
        limits.head_dims
        and facts.shape
        and not facts.shape.latent_dim
        and facts.shape.head_dim not in (0, *limits.head_dims)
    ):
        found.append(f"has no kernel for this model's heads of {facts.shape.head_dim} values")
    return found


def limit_findings(name: str, limits: Limits, facts: Facts, fix: Fix) -> list[Finding]:
    say = failed if facts.plan.rules_are_current else warned
    return [say(f"{name} {breach}", fix=fix, subject=name) for breach in _breaches(limits, facts)]
