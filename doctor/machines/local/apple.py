"""Apple's GPU: enough for the memory checks and for choosing a device."""

from doctor.facts.machine import Cpu, Gpu, Ram

# Metal lets one process use about three quarters of the RAM.
METAL_SHARE = 0.75


def apple_gpu(system: str, cpu: Cpu, ram: Ram) -> tuple[Gpu, ...]:
    if system != "darwin" or "Apple" not in cpu.name:
        return ()
    total = int(ram.total_bytes * METAL_SHARE)
    free = min(total, ram.available_bytes)
    return (Gpu(index=0, ordinal=0, vendor="apple", name=cpu.name, total_bytes=total, free_bytes=free, unified=True),)
