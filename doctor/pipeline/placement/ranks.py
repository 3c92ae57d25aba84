"""Gives each machine the ranks that the engine would put on it."""

import math
from collections.abc import Sequence

from doctor.facts.cluster import RankAssignment, Topology
from doctor.pipeline.deployment import Deployment


def assign_ranks(nodes: Sequence[Deployment], is_all_started: bool = False) -> list[Deployment]:
    """Fills the nodes with ranks, in order. With `is_all_started`, each node runs a command, so none is spare."""
    seen = [node for node in nodes if node.seen.machine.is_seen]
    plan = max(seen, key=offered_gpus).plan() if seen else None
    if plan is None or plan.device == "cpu":
        return list(nodes)
    topology = plan.topology
    if topology and topology.nodes:
        return _split_evenly(nodes, topology, is_all_started)
    if topology and _needs_several(nodes, topology):
        return _with_its_starter(_packed(nodes, topology), topology)
    # Ray puts all the ranks on a node that can hold them. A command that stays on its machine takes any.
    least = topology.gpus if topology and not topology.lacks else 1
    return _with_its_starter([_idle_below(least, node) for node in nodes], topology)


def offered_gpus(node: Deployment) -> int:
    return node.assignment.offered_gpus


def _is_own(node: Deployment) -> bool:
    return node.seen.node is not None and node.seen.node.is_own


def _needs_several(nodes: Sequence[Deployment], topology: Topology) -> bool:
    starts_too_small = topology.starter_holds_a_rank and any(
        0 < offered_gpus(s) < topology.gpus for s in nodes if _is_own(s)
    )
    is_too_large = max(map(offered_gpus, nodes)) < topology.gpus
    return (is_too_large and topology.gpus > 1) or (starts_too_small and not topology.lacks)


def _idle_below(gpus: int, node: Deployment) -> Deployment:
    """Leaves a cluster's node idle if it has fewer GPUs than that. Any other machine was named to be judged."""
    if node.seen.node is None or offered_gpus(node) >= gpus or node.assignment.idle_because or _has_lost_its_gpus(node):
        return node
    return node.with_assignment(role="too-small" if offered_gpus(node) else "no-gpu")


def _has_lost_its_gpus(node: Deployment) -> bool:
    """Tells a node whose driver is broken, so that Ray counts no GPU there."""
    driver = node.seen.machine.nvidia
    return bool(driver.stalled or (driver.has_nvml and driver.nvml_error))


def _with_its_starter(nodes: list[Deployment], topology: Topology | None) -> list[Deployment]:
    """Keeps the node on which the command runs, which needs the engine and the model even with no rank."""

    def as_starter(node: Deployment) -> Deployment:
        if topology and not topology.lacks:
            return node.with_assignment(role="starter", first_rank=0, gpus=0)
        return node.with_assignment(role="alone")

    return [
        as_starter(node) if _is_own(node) and node.assignment.idle_because and node.workload.model_id else node
        for node in nodes
    ]


def _split_evenly(nodes: Sequence[Deployment], topology: Topology, is_all_started: bool) -> list[Deployment]:
    assert topology.nodes
    each = math.ceil(topology.gpus / topology.nodes)
    result, shares = [_idle_below(1, node) for node in nodes], list[RankAssignment]()
    for number, node in enumerate(result):
        if not node.assignment.idle_because and (len(shares) < topology.nodes or is_all_started):
            result[number] = node.with_assignment(role="ranks", first_rank=len(shares) * each, gpus=each)
            shares.append(result[number].assignment)
    return _with_spares(result, shares, is_even=True)


def _packed(nodes: Sequence[Deployment], topology: Topology) -> list[Deployment]:
    def precedence(number: int) -> tuple[bool, int]:
        return not (topology.starter_holds_a_rank and _is_own(nodes[number])), -offered_gpus(nodes[number])

    result, shares, rank = [_idle_below(1, node) for node in nodes], list[RankAssignment](), 0
    for number in sorted(range(len(nodes)), key=precedence):
        if gpus := min(offered_gpus(nodes[number]), topology.gpus - rank):
            result[number] = nodes[number].with_assignment(role="ranks", first_rank=rank, gpus=gpus)
            shares.append(result[number].assignment)
            rank += gpus
    return _with_spares(result, shares, is_even=False)


def _with_spares(nodes: Sequence[Deployment], shares: Sequence[RankAssignment], is_even: bool) -> list[Deployment]:
    """Gives each node that is left over the share that would be hardest for it."""
    hardest: dict[tuple[object, ...], RankAssignment] = {}

    def as_spare(node: Deployment) -> Deployment:
        key = (*node.dedup_key, offered_gpus(node))
        if key not in hardest:
            most = math.inf if is_even else max(offered_gpus(node), 1)
            trials = (node.with_assignment(first_rank=each.first_rank, gpus=min(each.gpus, most)) for each in shares)
            hardest[key] = min(trials, key=_room).assignment
        return node.with_assignment(role="spare", first_rank=hardest[key].first_rank, gpus=hardest[key].gpus)

    return [as_spare(node) if shares and node.assignment.role == "alone" else node for node in nodes]


def _room(node: Deployment) -> float:
    tightest = node.plan().tightest
    return tightest.spare_bytes if tightest else 0
