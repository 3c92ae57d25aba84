"""Whether a deploy's ranks find their GPUs, and what lies between them."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import counted
from doctor.facts.cluster import RankAssignment, Topology
from doctor.plugin import check

from .interfaces import MAX_LISTED

ADD_GPUS = Fix("Add machines, or use fewer GPUs. A node offers what `ray start --num-gpus` found or was told.")
ADD_MACHINES = Fix("Use more machines, or fewer GPUs.")
FREE_GPUS = Fix("Stop the job that holds them. If this deploy replaces it, judge with --assume-idle.")


@check("cluster.placement", explained_by=["gpu.driver"])
def check_ranks_can_be_placed(facts: Facts) -> Iterator[Finding]:
    """Can the ranks be placed, and does tensor parallelism cross a slow link?

    Ranks are packed onto the machines as Ray would pack them, or dealt evenly where each machine has a command. Tensor
    parallelism waits for the network in every layer, so without RDMA it is a warning.
    """
    if not facts.machines:
        return
    topology = facts.plan.topology
    assignments = [each.request.assignment for each in facts.machines if each.request.assignment]
    placed = [assignment for assignment in assignments if assignment.role == "ranks"]
    has_any = any(assignment.offered_gpus or assignment.role == "alone" for assignment in assignments)
    if not has_any or _is_short(topology, placed):
        yield _too_few(facts, assignments)
    elif topology and placed:
        yield from _of_the_commands(facts, topology, placed) or _of_the_links(facts, placed)
    elif facts.request.model_id:
        yield passed("It fits one machine, and each that may be chosen was judged alone")


def _is_short(topology: Topology | None, placed: list[RankAssignment]) -> bool:
    return bool(topology and placed and sum(assignment.gpus for assignment in placed) < topology.gpus)


def _too_few(facts: Facts, assignments: list[RankAssignment]) -> Finding:
    topology, offered = facts.plan.topology, sum(assignment.offered_gpus for assignment in assignments)
    needed = topology.gpus if topology else facts.plan.gpus_needed
    reserved = 0 if facts.request.assume_idle else sum(each.node.reserved_gpus for each in facts.machines if each.node)
    evidence = [f"{assignment.offer}." for assignment in assignments[:MAX_LISTED]]
    if topology and topology.nodes:
        usable = sum(not assignment.idle_because for assignment in assignments)
        return failed(f"The command is for {topology.nodes} machines, and has {usable}", *evidence, fix=ADD_MACHINES)
    evidence += [f"Other jobs have reserved {reserved} more."] if reserved else []
    add = ADD_GPUS if facts.node else ADD_MACHINES
    fix = FREE_GPUS if reserved and offered + reserved >= needed else add
    summary = f"The deploy needs {counted(needed, 'GPU')}, and its machines offer {offered}"
    return failed(summary, *evidence, fix=fix)


def _of_the_commands(facts: Facts, topology: Topology, placed: list[RankAssignment]) -> list[Finding]:
    if topology.lacks:
        summary = f"No machine has {topology.gpus} GPUs, and as it is written the command uses only its own"
        return [failed(summary, fix=topology.lacks).by_rule()]
    is_overfull = any(assignment.gpus > assignment.offered_gpus for assignment in placed)
    if topology.nodes and (topology.gpus % topology.nodes or is_overfull):
        return [skipped("The ranks do not fit their machines, whose own reports say why")]
    if topology.nodes and len(placed) > topology.nodes:
        summary = f"The command is for {topology.nodes} machines, and is started on {len(placed)}"
        return [failed(summary, fix=Fix("Give --nnodes the size of the group."))]
    ranks = {
        each.request.definition.name: each.plan.topology.node_rank
        for each in facts.machines
        if each.request.definition and each.plan.topology and each.plan.topology.nodes
    }
    if len(set(ranks.values())) < len(ranks):
        evidence = (f"{name}: {rank}" for name, rank in ranks.items())
        return [failed("Two commands take the same node rank", *evidence, fix=Fix("Give each its own, from 0."))]
    return []


def _of_the_links(facts: Facts, placed: list[RankAssignment]) -> Iterator[Finding]:
    tensor = facts.plan.tensor_parallel
    layout = [f"{assignment.name}: {assignment.ranks}" for assignment in placed[:MAX_LISTED]]
    names = {each.name for each in placed if (each.first_rank or 0) % tensor or each.gpus % tensor}
    crossed = [each for each in facts.partners if each.name in names]
    if slow := [each for each in crossed if not _has_rdma(each)]:
        yield _slow_link(tensor, placed, slow, layout)
    else:
        over = ", and tensor parallelism crosses RDMA" if crossed else ""
        yield passed(f"The ranks fit {counted(len(placed), 'machine')}{over}", *layout)


def _slow_link(tensor: int, placed: list[RankAssignment], slow: list[Facts], layout: list[str]) -> Finding:
    links = [_link(each) for each in slow[:MAX_LISTED] if each.network]
    kind = "without RDMA" if links else "whose link was not seen"
    each_has, gpus = {assignment.gpus for assignment in placed}, sum(assignment.gpus for assignment in placed)
    within = f"{min(each_has)}, with {gpus // min(each_has)} pipeline stages" if len(each_has) == 1 else "one machine"
    fix = Fix(f"Unless they share InfiniBand, RoCE or NVLink, keep tensor parallelism to {within}.")
    return warned(f"Tensor parallelism of {tensor} crosses machines {kind}", *layout, *links, fix=fix, subject="link")


def _has_rdma(facts: Facts) -> bool:
    return bool(facts.network and facts.network.rdma_ports) and facts.worker_variables.get("NCCL_IB_DISABLE") != "1"


def _link(facts: Facts) -> str:
    assert facts.network
    if facts.network.rdma_ports:
        return f"{facts.name} has RDMA, and NCCL_IB_DISABLE turns it off."
    interface = facts.network.holding(facts.network.nccl(facts.worker_variables).address)
    speed = f" at {interface.megabits / 1000:g} Gb/s" if interface and interface.megabits else ""
    return f"{facts.name} has TCP{f' on {interface.name}' if interface else ''}{speed}."
