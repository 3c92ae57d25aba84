"""Compares a kernel's limits with the plan. Shared by the attention and quantization checks."""

from doctor.facts import Facts, Limits, dotted

DEVICE_NAMES = {"cuda": "NVIDIA GPUs", "rocm": "AMD GPUs", "mps": "Apple GPUs", "cpu": "the CPU"}


def breaches(limits: Limits, facts: Facts) -> list[str]:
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
    return found
