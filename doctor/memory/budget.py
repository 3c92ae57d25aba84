"""Puts one device's parts together."""

from doctor.facts.machine import Gpu, Ram
from doctor.facts.plan import MemoryBudget
from doctor.memory.kv_cache import CacheCost


def free_on(gpu: Gpu, assume_idle: bool) -> int:
    return gpu.total_bytes if assume_idle or gpu.free_bytes is None else min(gpu.free_bytes, gpu.total_bytes)


def free_ram(ram: Ram, assume_idle: bool) -> int:
    return ram.total_bytes if assume_idle else ram.available_bytes


def budget(
    gpu: Gpu | None,
    *,
    available: float,
    weights: float,
    cache: CacheCost,
    tokens: int,
    sequences: int,
    overhead: dict[str, float],
    uncertainty: float,
    context_limit: int | None,
    reclaimable: float = 0,
    held: float | None = None,
) -> MemoryBudget:
    """Adds up what one device holds. `gpu` is None for the host's RAM."""
    parts = {name: round(amount) for name, amount in overhead.items() if amount}
    capacity = round(available) - round(weights) - sum(parts.values())
    longest = cache.longest_within(capacity / sequences)
    return MemoryBudget(
        device=gpu.label if gpu else "RAM",
        gpu=gpu.id if gpu else None,
        weights_bytes=round(weights),
        kv_bytes_per_token=cache.per_token,
        kv_bytes=cache.of_sequence(tokens) * sequences,
        overhead_bytes=sum(parts.values()),
        uncertainty_bytes=round(uncertainty),
        available_bytes=round(available),
        kv_capacity_bytes=capacity,
        max_context=min(longest, context_limit or longest),
        overhead_parts=parts,
        reclaimable_bytes=round(reclaimable),
        held_bytes=None if held is None else round(held),
    )
