"""Traffic between devices. A faulty PCIe path can drop it while CUDA reports success."""

from __future__ import annotations

import torch

from kernels_probe.channel import Job
from kernels_probe.kernels.reference import Outcome

ELEMENTS = 1 << 22


def copy(job: Job) -> Outcome:
    values = torch.randn(ELEMENTS)
    target = torch.zeros(ELEMENTS, device=job["target"])
    return target.copy_(values.to(job["device"])), values, 0.0


def all_reduce(job: Job) -> Outcome:
    """Runs one rank of an all-reduce, on small whole numbers, which add up exactly."""
    import torch.distributed as distributed

    on_gpu, ranks = job["device"].startswith("cuda"), job["ranks"]
    host = job.get("host", "127.0.0.1")  # the first rank's
    address = f"tcp://[{host}]:{job['port']}" if ":" in host else f"tcp://{host}:{job['port']}"
    distributed.init_process_group("nccl" if on_gpu else "gloo", address, rank=job["rank"], world_size=ranks)
    pattern = (torch.arange(ELEMENTS) % 251).float()
    values = (pattern * (job["rank"] + 1)).to(job["device"])
    distributed.all_reduce(values)
    return values.cpu(), pattern * (ranks * (ranks + 1) // 2), 0.0
