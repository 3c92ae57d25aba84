"""Copies between each pair of GPUs, and an all-reduce across them all."""

import contextlib
import itertools
import sys

from msgspec.structs import replace

from doctor.facts import Facts, Fix
from doctor.facts.runs import KernelResult
from doctor.runners.private_places import free_port
from doctor.runners.worker import Worker
from doctor.threads import in_parallel

OWNER = "gpu.peers"
DEFAULT_SECONDS = 120.0
BYPASS = Fix(
    "Turn off the IOMMU or PCIe ACS in the firmware, or update the driver. NCCL can also work around it.",
    "export NCCL_P2P_DISABLE=1",
)


class _RankFailed(Exception):
    """A rank's failure. It ends the wait for the others, which would otherwise sit out the time limit."""


def probe_peers(facts: Facts, devices: list[str], worker: Worker) -> list[KernelResult]:
    timeout, results = facts.request.timeout or DEFAULT_SECONDS, []
    copies_directly = not (facts.plan.uses_nccl and (worker.inside or worker).env.get("NCCL_P2P_DISABLE") == "1")
    for source, target in itertools.permutations(devices, 2) if copies_directly else ():
        result = worker.probe("a copy", OWNER, {"kind": "peers.copy", "device": source, "target": target}, timeout)
        results.append(replace(result, device=f"{source} to {target}"))
        if result.failure:  # each further hang would cost the whole time limit
            break
    if facts.plan.uses_nccl and all(result.healthy for result in results):
        results += all_reduce(devices, worker, timeout)
    return [
        replace(each, failure=replace(each.failure, fix=BYPASS))
        if each.failure and each.failure.cause == OWNER and not each.failure.inconclusive
        else each
        for each in results
    ]


def all_reduce(devices: list[str], worker: Worker, timeout: float) -> list[KernelResult]:
    worker.close()  # it has every GPU open, and one in exclusive mode admits no second process
    job = {"kind": "peers.all_reduce", "ranks": len(devices), "port": free_port()}
    loopback = {name: "lo" for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if sys.platform == "linux"}
    with contextlib.ExitStack() as running:
        ranks = [running.enter_context(worker.for_another_rank(loopback)) for _ in devices]

        def run(rank: int) -> KernelResult:
            result = ranks[rank].probe("an all-reduce", OWNER, {**job, "rank": rank, "device": devices[rank]}, timeout)
            if result.failure:
                raise _RankFailed(result)
            return result

        try:
            return in_parallel(run, range(len(devices)), len(devices))
        except _RankFailed as failed_rank:
            return list(failed_rank.args)
