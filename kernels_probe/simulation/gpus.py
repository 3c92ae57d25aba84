"""The simulated GPUs, and the count of what is allocated on the one that this process uses."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

MIB = 1 << 20
BLOCK_BYTES = 512  # torch's allocator rounds up to this

# Multiprocessors of each generation's flagship, and the KiB of shared memory that one block may ask for.
GENERATIONS = {(7, 0): (80, 96), (7, 5): (40, 64), (8, 0): (108, 163), (9, 0): (132, 227), (10, 0): (148, 227),
               (10, 3): (148, 227)}  # fmt: skip
OTHER_GENERATIONS = (84, 99)


@dataclass
class SimulatedGpus:
    """GPUs that are all of one kind, and have as little free memory as the fullest."""

    count: int = 0
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    total_bytes: int = 0
    usable_bytes: int = 0
    allocated_bytes: int = 0
    peak_bytes: int = 0
    mapped_bytes: int = 0  # taken from the driver, past torch's allocator
    current: int = 0  # the index of the one that this process uses

    def become(self, described: list[dict[str, Any]]) -> None:
        self.count = len(described)
        if not described:
            return
        fullest = min(described, key=lambda gpu: gpu["free_bytes"])
        self.name, self.capability = fullest["name"], tuple(fullest["capability"])
        self.total_bytes = fullest["total_bytes"]
        self.usable_bytes = fullest["free_bytes"] - fullest["context_bytes"]
        self.show(self.count)

    def show(self, count: int) -> None:
        self.count = count
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self.count)))
        os.putenv("CUDA_VISIBLE_DEVICES", "")  # native code and other programs still see none

    @property
    def free_bytes(self) -> int:
        return self.usable_bytes - self.allocated_bytes - self.mapped_bytes

    @property
    def multiprocessors(self) -> int:
        return GENERATIONS.get(self.capability, OTHER_GENERATIONS)[0]

    @property
    def shared_memory_bytes(self) -> int:
        return GENERATIONS.get(self.capability, OTHER_GENERATIONS)[1] << 10

    def allocate(self, size: int) -> None:
        self.allocated_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def reset_peak(self) -> None:
        self.peak_bytes = self.allocated_bytes


gpus = SimulatedGpus()
