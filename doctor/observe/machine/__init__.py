"""The hardware, its drivers and its limits."""

import platform
from collections.abc import Mapping
from pathlib import Path

from doctor.facts import Machine
from doctor.observe.machine import host
from doctor.observe.machine.cpu import observe_cpu
from doctor.observe.machine.nvidia import observe_nvidia
from doctor.observe.machine.other_gpus import amd_gpus, apple_gpu
from doctor.observe.machine.ram import observe_ram
from doctor.observe.machine.visibility import GPU_MASKS
from doctor.process import Child

MASKS = (
    *GPU_MASKS,
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "CUDA_DEVICE_ORDER",
)
# Without persistence mode, a healthy eight-GPU machine can take over ten seconds to start its driver.
DRIVER_SECONDS = 30.0


def ask_driver(env: Mapping[str, str]) -> Child:
    """Started first, so that the driver wakes up while everything else is being read."""
    return Child.of_module("doctor.observe.machine.nvidia_query", {}, env)


def observe_machine(
    driver: Child, env: Mapping[str, str], timeout: float = DRIVER_SECONDS, root: Path = Path("/")
) -> Machine:
    system = platform.system().lower()
    cpu, ram = observe_cpu(system, root), observe_ram(root)
    masks = {name: env[name] for name in MASKS if name in env}
    nvidia, gpus = observe_nvidia(driver, timeout, ram, root)
    return Machine(
        os=system,
        cpu=cpu,
        ram=ram,
        gpus=(*gpus, *amd_gpus(root, masks), *apple_gpu(system, cpu, ram)),
        nvidia=nvidia,
        masks=masks,
        shm=host.space(root / "dev/shm") if (root / "dev/shm").is_dir() else None,
        disk=host.space(host.hub_cache()),
        container=host.container(root, env),
        wsl=host.is_wsl(root),
    )
