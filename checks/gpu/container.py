"""What a container's options ask of NVIDIA's runtime, where that is not what their author meant."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, warned
from doctor.facts.gpu_request import GpuRequest, gpu_request, last_value
from doctor.facts.request import Container

CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
DRIVER_CAPABILITIES = {"compute", "compat32", "graphics", "utility", "video", "display"}  # those that moby passes on
QUOTE = Fix("""Put a list in two pairs of quotes, of which the shell takes one: --gpus '"device=0,1"'.""")


def request_faults(facts: Facts) -> Iterator[Finding]:
    container = facts.request.container
    if container is None:
        return
    typed = last_value("--gpus", container.options) if container.runtime == "docker" else None
    request = GpuRequest() if typed is None else gpu_request(typed)
    if request.refusal:
        yield failed(f"Docker refuses --gpus {typed}: {request.refusal}", fix=QUOTE, subject="--gpus").by_rule()
    elif request.devices and request.how_many:
        finding = failed if len(facts.plan.gpus) < facts.plan.gpus_needed else warned
        yield finding(
            f"Docker reads --gpus {typed} as the device {','.join(request.devices)} and a count",
            "Through NVIDIA's hook it refuses the two together. Through CDI it ignores the count.",
            fix=QUOTE,
            subject="--gpus",
        ).by_rule()
    elif facts.plan.device == "cuda" and container.gpus:
        yield from _without_compute(facts, container, request, has_flag=typed is not None)


def _without_compute(facts: Facts, container: Container, request: GpuRequest, has_flag: bool) -> Iterator[Finding]:
    """Finds capabilities that leave out CUDA. --gpus obeys them, but not CDI, which the runtime uses from 1.18."""
    by_flag = [name for name in request.capabilities if name in DRIVER_CAPABILITIES]
    stated = facts.request.launch.env.get(CAPABILITIES) if facts.request.launch else None
    given = by_flag or [name.strip() for name in (stated or "all").split(",")]
    is_cdi = not has_flag and any("nvidia.com/gpu=" in word for word in container.options)
    if is_cdi or {"compute", "all"} & set(given):
        return
    may_use_vulkan = "graphics" in given and not facts.plan.uses_torch
    finding = failed if has_flag and not may_use_vulkan else warned
    yield finding(
        f"The container asks for the driver's {' and '.join(given)}, and not for CUDA",
        "NVIDIA's hook then leaves libcuda out. Only a runtime that uses CDI gives every library regardless.",
        fix=Fix(f"Add `compute` to {'the capabilities that it asks for' if by_flag else CAPABILITIES}."),
        subject="capabilities",
    ).by_rule()
