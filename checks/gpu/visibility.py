"""Each way in which a GPU goes missing."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import counted, size
from doctor.facts.machine import Gpu, Machine
from doctor.facts.plan import Device, Plan
from doctor.plugin import check

from .container import request_faults
from .driver import start_fault
from .rocm import devices as amd

CONTAINER_FIXES = {
    "kubernetes": Fix("Request `nvidia.com/gpu` in the pod's resource limits, and use the NVIDIA runtime class."),
    "podman": Fix("Start the container with `--device nvidia.com/gpu=all`."),
    "apptainer": Fix("Start the container with `--nv`."),
}
BUILDS: dict[Device, str] = {"cuda": "CUDA", "rocm": "ROCm", "cpu": "the CPU", "mps": "Apple's GPUs"}
DEVICE_OF_VENDOR: dict[str, Device] = {"nvidia": "cuda", "amd": "rocm", "apple": "mps"}
NVIDIA_CLOSED = (
    "a device cannot be opened",
    Fix("Give the process the GPU's device files. If it has them, look for errors in `dmesg`."),
)


@check("gpu.visible", explained_by=["gpu.driver"])
def check_gpus_are_visible(facts: Facts) -> Iterator[Finding]:
    """Will the process see the GPUs that it needs?

    Tells apart a container with no passthrough, a missing driver, a mask such as CUDA_VISIBLE_DEVICES, a torch built
    without GPU support, an image for another vendor, and too few GPUs. With --device auto and no sign of any GPU, it
    warns and the deploy is judged on the CPU. For AMD it also tells apart /dev/kfd, its groups, ROCm's three masks and
    HSA_OVERRIDE_GFX_VERSION.
    """
    plan = facts.plan
    if mismatch := _wrong_image(facts):
        yield mismatch
        return
    misread = list(request_faults(facts))
    yield from misread
    if any(finding.status == "fail" for finding in misread):
        return
    if plan.device == "cpu":
        yield _on_cpu(facts)
    elif not plan.gpus_needed:
        yield skipped("This machine's part of the deploy uses no GPU")
    elif (faults := _faults(facts)) or misread:
        yield from faults
    else:
        names = sorted({f"{gpu.name} ({size(gpu.total_bytes)})" for gpu in plan.gpus})
        yield passed(f"{len(plan.gpus)} x {names[0]}" if len(names) == 1 else ", ".join(names))


def _on_cpu(facts: Facts) -> Finding:
    if facts.request.device != "auto" or facts.plan.chooses_cpu:
        return skipped("This is a CPU deploy")
    fix = Fix("Pass --device cpu if that is meant, or --device cuda to make a missing GPU a failure.")
    return warned("No GPU was found, so this is judged as a CPU deploy", fix=fix)


def _faults(facts: Facts) -> list[Finding]:
    plan = facts.plan
    faults = [_shortage(facts)] if len(plan.gpus) < plan.gpus_needed else _too_many_asked(facts)
    faults += _wrong_torch(facts)
    if plan.device == "rocm" and plan.gpus:
        faults += amd.doubts_of_visible_gpus(facts)
    return faults


def _wrong_image(facts: Facts) -> Finding | None:
    """Compares the build that the image's name shows with the GPUs that its container is given."""
    build, container, request = facts.plan.image_build, facts.request.container, facts.request
    if build is None or container is None or request.device == "cpu":
        return None
    # --privileged also brings in the graphics that are built into AMD's CPUs, which nobody means.
    meant = (gpu for gpu in facts.machine.gpus if not gpu.error and not (gpu.unified and gpu.vendor == "amd"))
    given = {DEVICE_OF_VENDOR[gpu.vendor] for gpu in meant}
    if build in given or not (given or (build == "cpu" and request.device == "cuda")):
        return None
    summary = f"{container.image} is built for {BUILDS[build]}, so it cannot use the GPU"
    fix = Fix(f"Use the engine's image for {BUILDS[min(given, default='cuda')]}.")
    finding = warned if build == "cpu" and request.device == "auto" else failed
    return finding(summary, "Its name says so.", fix=fix, subject="image").by_rule()


def _too_many_asked(facts: Facts) -> list[Finding]:
    """Fails a container that asks for more GPUs than there are, however few the server would use."""
    asked, present = (facts.request.container and facts.request.container.gpus) or "", len(facts.machine.gpus)
    if not asked.isdigit() or int(asked) <= present:
        return []
    summary = f"The container asks for {asked} GPUs, and the machine has {present}"
    return [failed(summary, fix=Fix("Ask for fewer, or use a machine that has that many."))]


def _wrong_torch(facts: Facts) -> Iterator[Finding]:
    torch, device = facts.stack.torch, facts.plan.device
    if torch is None or not facts.plan.uses_torch or device == "mps" or (torch.hip if device == "rocm" else torch.cuda):
        return
    wanted, other = ("ROCm", "CUDA") if device == "rocm" else ("CUDA", "ROCm")
    built = f"for {other}" if torch.hip or torch.cuda else "for the CPU only"
    yield failed(
        f"torch {torch.version} is built {built}, so it cannot see the GPU",
        f"torch/version.py in {facts.stack.python} names no {wanted} version.",
        fix=Fix(f"Install a {wanted} build of torch: https://pytorch.org/get-started/locally has the command."),
        subject="torch",
    )


def _shortage(facts: Facts) -> Finding:
    plan, machine = facts.plan, facts.machine
    if plan.device == "mps":
        return failed("--device mps needs an Apple GPU, and there is none", fix=Fix("Leave out --device."))
    if plan.device == "cuda" and not machine.nvidia.has_libcuda:
        return _no_driver(_as_it_is_run(facts))
    if machine.nvidia.stalled.get("cuda") or (plan.device == "cuda" and start_fault(machine.nvidia)):
        return failed("No GPU can be used while the driver does not start", fix=Fix("Repair the driver."))
    present = [gpu for gpu in machine.gpus if gpu.vendor == ("nvidia" if plan.device == "cuda" else "amd")]
    if plan.device == "rocm" and not present:
        return amd.none_present(machine)
    return _unusable(facts, present) or _masked(facts, present) or _too_few(facts, present)


def _as_it_is_run(facts: Facts) -> Machine:
    """Gives the machine to blame. A container that asks for GPUs and has no driver is on a host with none."""
    container = facts.request.container
    asks = container and "nvidia" in (container.gpu_vendors or ())
    return replace(facts.machine, container=None) if asks else facts.machine


def _seen(plan: Plan) -> str:
    return f"{len(plan.gpus)} of the {plan.gpus_needed} GPUs needed" if plan.gpus else "no GPU"


def _listing(present: list[Gpu]) -> list[str]:
    return [f"{gpu.label}: {gpu.error or ('hidden' if gpu.ordinal is None else 'visible')}" for gpu in present]


def _unusable(facts: Facts, present: list[Gpu]) -> Finding | None:
    plan = facts.plan
    if any(gpu.mig == "unpartitioned" for gpu in present):
        fix = Fix("Create a MIG instance with `nvidia-smi mig`, or turn MIG off.")
        return failed(f"The process sees {_seen(plan)}: MIG is on, with no instance", *_listing(present), fix=fix)
    if any(gpu.error for gpu in present):
        why, fix = amd.why_closed(facts.machine) if plan.device == "rocm" else NVIDIA_CLOSED
        return failed(f"The process sees {_seen(plan)}: {why}", *_listing(present), fix=fix)
    return None


def _masked(facts: Facts, present: list[Gpu]) -> Finding | None:
    machine, launch = facts.machine, facts.request.launch
    masks = [name for name in machine.masks if name.endswith("VISIBLE_DEVICES") and name != "NVIDIA_VISIBLE_DEVICES"]
    if not masks or all(gpu.ordinal is not None for gpu in present):
        return None
    setting = ", ".join(f"{name}={machine.masks[name]!r}" for name in masks)
    is_inherited = not (launch and masks[0] in launch.env)
    return failed(
        f"{setting} leaves the process {_seen(facts.plan)}",
        *_listing(present),
        "An empty list hides every GPU, and the list ends at the first entry that names none.",
        *amd.how_masks_combine(facts),
        fix=Fix("Leave it out, or list enough GPUs that exist.", f"unset {' '.join(masks)}" if is_inherited else None),
        subject=masks[0],
    )


def _too_few(facts: Facts, present: list[Gpu]) -> Finding:
    if any(gpu.mig == "instance" for gpu in facts.plan.gpus):
        fix = Fix("Use one shard on a slice that is large enough, or whole GPUs.")
        return failed(f"The process sees {_seen(facts.plan)}: it can use one MIG slice", *_listing(present), fix=fix)
    if facts.plan.gpus:
        fix = Fix("Use fewer shards, or attach more GPUs.")
        return failed(f"The process sees {_seen(facts.plan)}", *_listing(present), fix=fix)
    return failed("The driver is here, but it has no GPU to offer", *_listing(present), fix=_attach(facts.machine))


def _attach(machine: Machine) -> Fix:
    if machine.container:
        docker = "Start the container with `--gpus all`, which needs the NVIDIA Container Toolkit on the host."
        return CONTAINER_FIXES.get(machine.container, Fix(docker, topic="container-gpus"))
    if machine.wsl:
        return Fix("Install the NVIDIA driver on Windows, not inside WSL, and use WSL 2.")
    needs_passthrough = machine.cpu.virtual and not machine.nvidia.pci_gpus
    through = " Pass the GPU through to this virtual machine." if needs_passthrough else ""
    text = f"Attach a GPU and install the NVIDIA driver.{through} In a container, start it with `--gpus all`."
    return Fix(text, topic="container-gpus")


def _no_driver(machine: Machine) -> Finding:
    driver, masks = machine.nvidia, machine.masks
    evidence = ["libcuda.so.1 cannot be loaded."]
    evidence += [f"The PCI bus has {counted(driver.pci_gpus, 'NVIDIA GPU')}."] if driver.pci_gpus else []
    evidence += [f"{name}={value!r}" for name, value in masks.items() if name.startswith("NVIDIA_")]
    if folder := driver.unsearched_folder:
        fix = Fix("Add that folder to the library path.", f"export LD_LIBRARY_PATH={folder}:$LD_LIBRARY_PATH")
        return failed(f"The driver is in {folder}, where the loader does not look", *evidence, fix=fix)
    if driver.has_nvml:
        fix = Fix("In a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES. On a host, reinstall the driver.")
        return failed("nvidia-smi's library is here, but CUDA's is not", *evidence, fix=fix)
    if machine.container:
        summary = f"No GPU was passed through to this {machine.container} container"
        return failed(summary, *evidence, fix=_attach(machine))
    if driver.pci_gpus:
        fix = Fix("Install the NVIDIA driver, and reboot.")
        return failed("There is an NVIDIA GPU, but no driver", *evidence, fix=fix)
    return failed("There is no NVIDIA GPU or driver on this machine", *evidence, fix=_attach(machine))
