"""The pods of a LeaderWorkerSet."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from doctor.workloads.kubernetes.objects import Object
from doctor.workloads.kubernetes.pods import Pod


def leader_and_worker(owner: Object, serves: Callable[[Pod], bool]) -> Iterator[Pod]:
    """Yields the first group's leader, and its first worker if that starts an engine too."""
    group = owner.spec["leaderWorkerTemplate"]
    size = group["size"].whole(1)
    workers = group["workerTemplate"]["spec"]
    address = f"{owner.name}-0.{owner.name}.{owner.namespace or 'default'}"
    shared = {"LWS_LEADER_ADDRESS": address, "LWS_GROUP_SIZE": str(size)}
    spec = group["leaderTemplate"]["spec"] or workers
    leader = Pod(owner=owner, spec=spec, role="leader", variables=shared | {"LWS_WORKER_INDEX": "0"})
    worker = Pod(owner=owner, spec=workers, role="worker", variables=shared | {"LWS_WORKER_INDEX": "1"})
    if size <= 1:
        yield leader
    elif serves(worker):
        yield from (replace(leader, is_in_a_group=True), replace(worker, is_in_a_group=True, copies=size - 1))
    else:  # the workers only lend their GPUs, as through Ray
        yield replace(leader, workers=((workers, size - 1),))
