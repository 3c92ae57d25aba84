"""The ways in which only an AMD GPU goes missing."""

import re
from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, warned
from doctor.facts.architecture import AmdArchitecture
from doctor.facts.base import counted
from doctor.facts.machine import Gpu, Machine

from .driver import start_fault
from .variables import Override, override_for

PASS_DEVICES = "Start the container with `--device /dev/kfd --device /dev/dri`."
REQUEST_GPUS = "Request `amd.com/gpu` in the pod's resource limits."
ALLOW_DEVICES = "Ask the scheduler for the GPUs, or allow the devices in the service's unit."
USER = re.compile(r"(?:^| )(?:--user[ =]|-u[ =]?)(?P<user>[^\s:]+)(?::(?P<group>\S+))?")
ADDED_GROUP = re.compile(r"--group-add[ =](\S+)")


def none_present(machine: Machine) -> Finding:
    if machine.wsl:
        return warned("WSL shows AMD's GPUs only to ROCm itself, so they were not judged", fix=Fix("Run `rocminfo`."))
    if start_fault(machine):
        return failed("No GPU can be used while the driver does not start", fix=Fix("Repair the driver."))
    if withheld := machine.amd.kfd_gpus:
        summary = f"The machine has {counted(withheld, 'AMD GPU')}, and this process was given none"
        return failed(summary, fix=_give_devices(machine))
    fix = Fix(f"Attach an AMD GPU and load the amdgpu driver, or judge for one with --gpu MI300X. {PASS_DEVICES}")
    return failed("There is no AMD GPU or driver on this machine", fix=fix)


def why_closed(machine: Machine) -> tuple[str, Fix]:
    """Gives the end of a sentence about the GPUs that cannot be opened, and the fix."""
    if not machine.amd.closed:
        return "a device cannot be opened", Fix(f"{PASS_DEVICES} On a host, join the groups render and video.")
    device = machine.amd.closed[0]
    if device.reason_closed == "permissions":
        groups = sorted({str(each.group) for each in machine.amd.closed if each.group is not None})
        return f"its user is not in group {device.group}, which owns {device.path}", _join(groups, machine)
    if device.reason_closed == "policy":
        return f"a device cgroup or a security module forbids {device.path}", _give_devices(machine)
    on_host = Fix("Reload amdgpu, and look for its errors in `dmesg`.")
    return f"{device.path} is not there", _give_devices(machine) if machine.container else on_host


def _give_devices(machine: Machine) -> Fix:
    if machine.container is None:
        return Fix(ALLOW_DEVICES)
    return Fix(REQUEST_GPUS if machine.container == "kubernetes" else PASS_DEVICES)


def _join(groups: list[str], machine: Machine) -> Fix:
    """Gives the fix that joins the groups, by number, since an image's `render` is seldom the host's."""
    if machine.container == "kubernetes":
        return Fix(f"Add {', '.join(groups)} to the pod's securityContext.supplementalGroups.")
    if machine.container == "podman":
        return Fix("Start the container with `--group-add keep-groups`, as a user in the groups render and video.")
    if machine.container and machine.container != "apptainer":
        return Fix(f"Start the container with `{' '.join(f'--group-add {group}' for group in groups)}`.")
    return Fix("Join the group, and log in again.", f'sudo usermod -aG {",".join(groups)} "$USER"')


def how_masks_combine(facts: Facts) -> Iterator[str]:
    masks = facts.machine.masks
    second = next((name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if name in masks), None)
    if facts.plan.device == "rocm" and second and "ROCR_VISIBLE_DEVICES" in masks:
        yield f"{second} counts from 0 among the GPUs that ROCR_VISIBLE_DEVICES leaves, so set only one of them."


def doubts_of_visible_gpus(facts: Facts) -> Iterator[Finding]:
    overrides = {(gpu.gfx_target, found): gpu for gpu in facts.plan.gpus if (found := override_for(gpu, facts))}
    for (_, override), gpu in overrides.items():
        yield from _override(override, gpu, facts)
    yield from _container_groups(facts)
    yield from _longer_inner_mask(facts)


def _longer_inner_mask(facts: Facts) -> Iterator[Finding]:
    """Warns of a HIP mask that is longer than ROCR's, which torch refuses where it counts through amdsmi."""
    hip, rocr = (facts.machine.masks.get(f"{layer}_VISIBLE_DEVICES") for layer in ("HIP", "ROCR"))
    if facts.plan.uses_torch and hip and rocr and hip.count(",") > rocr.count(","):
        summary = "HIP_VISIBLE_DEVICES lists more GPUs than ROCR_VISIBLE_DEVICES leaves, which torch may refuse"
        yield warned(summary, fix=Fix("Set only one of them."), subject="HIP_VISIBLE_DEVICES").by_rule()


def _override(override: Override, gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    simulated, real, launch = override.architecture, gpu.architecture, facts.request.launch
    is_inherited = not (launch and override.name in launch.env) and not facts.stack.image
    unset = f"unset {override.name}" if is_inherited else None
    if simulated is None:
        fix = Fix("Leave it out altogether, or give three numbers, such as 11.0.0 for gfx1100.", unset)
        yield failed(f"{override} is not valid, so ROCm will not start", fix=fix, subject=override.name).by_rule()
    elif isinstance(real, AmdArchitecture) and simulated.family != real.family:
        say = warned if simulated.generation == real.generation else failed
        yield say(
            f"{override} runs code for {simulated.target} on {gpu.name}, which is {real.target}",
            "Their instructions differ, so kernels fault, hang or compute nonsense.",
            fix=Fix(f"Leave it out, and use builds for {real.target}.", unset),
            subject=override.name,
        ).by_rule()


def _container_groups(facts: Facts) -> Iterator[Finding]:
    """Warns of a container's user outside /dev/kfd's group. It cannot fail, as the image may add the group."""
    container, group = facts.request.container, facts.machine.amd.kfd_group
    options = " ".join(container.options) if container else ""
    user = USER.search(options)
    if group is None or user is None or user["user"] in ("0", "root"):
        return
    if not {str(group), "keep-groups"} & {user["group"], *ADDED_GROUP.findall(options)}:
        yield warned(
            f"The container's user may not be in group {group}, which owns /dev/kfd",
            "A group's name is looked up in the image, where it may have another number.",
            fix=_join([str(group)], facts.machine),
            subject="groups",
        )
