"""Compares a kernel's limits with the plan. Shared by the attention and quantization checks."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, skipped
from doctor.facts.base import dotted
from doctor.facts.model import Shape
from doctor.facts.plan import Limits, Plan

DEVICE_NAMES = {"cuda": "NVIDIA GPUs", "rocm": "AMD GPUs", "mps": "Apple GPUs", "cpu": "the CPU"}


def limit_findings(name: str, limits: Limits, facts: Facts, fix: Fix, rule: str) -> list[Finding]:
    """Compares a kernel's limits with the plan, and gives nothing when it is known to be within them."""
    plan, shape = facts.plan, facts.shape
    breaches = [*_of_device(limits, plan), *_of_dtype(limits, facts), *(_of_heads(limits, shape) if shape else ())]
    if breaches:
        return [failed(f"{name} {breach}", fix=fix, subject=name).by_rule(rule) for breach in breaches]
    floor = limits.min_capability
    unknown = [gpu.name for gpu in plan.gpus if floor and gpu.architecture.reaches(floor) is None]
    return [skipped(f"Whether {name} runs on {unknown[0]} is not known", subject=name).by_rule()] if unknown else []


# Each of these yields the ends of sentences that open with the kernel's name.


def _of_device(limits: Limits, plan: Plan) -> Iterator[str]:
    if limits.devices and plan.device not in limits.devices:
        yield f"does not run on {DEVICE_NAMES[plan.device]}"
    elif limits.devices and "cpu" not in limits.devices and plan.gpus_needed and not plan.gpus:
        yield "needs a GPU, and the process sees none"
    if floor := limits.min_capability:
        for found in falling_short(plan, floor).values():
            yield f"needs compute capability {dotted(floor)}; {found}"
    others = {
        gpu.name: gpu.capability for gpu in plan.gpus if gpu.capability and gpu.capability[0] not in limits.generations
    }
    for name, capability in others.items() if limits.generations else ():
        wanted = " or ".join(f"{major}.x" for major in limits.generations)
        yield f"needs compute capability {wanted}; {name} has {dotted(capability)}"


def falling_short(plan: Plan, floor: tuple[int, int]) -> dict[str, str]:
    """Says, by the name of each kind of GPU that is below a compute capability, what it has."""
    below = (gpu for gpu in plan.gpus if gpu.architecture.is_below(floor))
    return {gpu.name: f"{gpu.name} has {dotted(gpu.capability or ())}" for gpu in below}


def _of_dtype(limits: Limits, facts: Facts) -> Iterator[str]:
    is_settled = facts.shape or facts.request.dtype != "auto"
    if is_settled and limits.dtypes and facts.plan.dtype not in limits.dtypes:
        yield f"runs in {' or '.join(limits.dtypes)}, not {facts.plan.dtype}"


def _of_heads(limits: Limits, shape: Shape) -> Iterator[str]:
    if limits.needs_latents and not shape.latent_dim and not shape.compression:
        yield "is for latent attention, which this model does not have"
    if limits.max_head_dim and shape.head_dim > limits.max_head_dim:
        yield f"takes heads of up to {limits.max_head_dim} values; this model's have {shape.head_dim}"
    if limits.head_dims and not shape.latent_dim and shape.head_dim not in (0, *limits.head_dims):
        yield f"has no kernel for this model's heads of {shape.head_dim} values"
