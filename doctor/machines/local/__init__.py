"""The hardware, its drivers and its limits."""

from doctor.facts.machine import Machine
from doctor.hub_settings import hub_settings
from doctor.machines.local import host
from doctor.machines.local.amd import HSA_VARIABLES, amd_driver, amd_gpus
from doctor.machines.local.apple import apple_gpu
from doctor.machines.local.cpu import observe_cpu
from doctor.machines.local.nvidia import observe_nvidia
from doctor.machines.local.ram import observe_ram
from doctor.machines.local.visibility import GPU_MASKS
from doctor.process import Child
from doctor.target import Target

MASKS = (
    *GPU_MASKS,
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "CUDA_DEVICE_ORDER",
    *HSA_VARIABLES,
)
# Without persistence mode, a healthy eight-GPU machine can take over ten seconds to start its driver.
DRIVER_SECONDS = 30.0


def ask_driver(target: Target) -> Child:
    """Starts the query. Call it first, so that the driver wakes up while everything else is being read."""
    return Child.of_module("doctor.machines.nvidia_query", {}, target.env)


def observe_machine(driver: Child, target: Target, timeout: float = DRIVER_SECONDS) -> Machine:
    root, env, system = target.root, target.env, target.platform.os
    cpu, ram = observe_cpu(target.platform, root), observe_ram(root)
    masks = {name: env[name] for name in MASKS if name in env}
    amd = amd_driver(root)  # while NVIDIA's driver is still being waited for
    nvidia, gpus = observe_nvidia(driver, timeout, root)
    return Machine(
        os=system,
        cpu=cpu,
        ram=ram,
        gpus=(*gpus, *amd_gpus(root, masks), *apple_gpu(system, cpu, ram)),
        nvidia=nvidia,
        amd=amd,
        masks=masks,
        shm=host.space(root / "dev/shm") if (root / "dev/shm").is_dir() else None,
        disk=host.space(hub_settings(target).cache),
        container=host.container(root, env),
        wsl=host.is_wsl(root),
    )
