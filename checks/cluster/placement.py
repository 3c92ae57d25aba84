"""Whether a deploy's ranks find their GPUs, and what lies between them."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, Seat, Spread, counted, failed, passed, skipped, warned
from doctor.plugin import check

from .interfaces import MOST_LISTED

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
    spread, seats = facts.plan.spread, [each.request.seat for each in facts.machines if each.request.seat]
    placed = [seat for seat in seats if seat.role == "ranks"]
    if not any(seat.offered_gpus or seat.role == "alone" for seat in seats) or _is_short(spread, placed):
        yield _too_few(facts, seats)
    elif spread and placed:
        yield from _of_the_commands(facts, spread, placed) or _of_the_links(facts, placed)
    elif facts.request.model_id:
        yield passed("It fits one machine, and each that may be chosen was judged alone")


def _is_short(spread: Spread | None, placed: list[Seat]) -> bool:
    return bool(spread and placed and sum(seat.gpus for seat in placed) < spread.gpus)


def _too_few(facts: Facts, seats: list[Seat]) -> Finding:
    spread, offered = facts.plan.spread, sum(seat.offered_gpus for seat in seats)
    needed = spread.gpus if spread else facts.plan.gpus_needed
    reserved = 0 if facts.request.assume_idle else sum(each.node.reserved_gpus for each in facts.machines if each.node)
    evidence = [f"{seat.offer}." for seat in seats[:MOST_LISTED]]
    if spread and spread.nodes:
        usable = sum(not seat.idle_because for seat in seats)
        return failed(f"The command is for {spread.nodes} machines, and has {usable}", *evidence, fix=ADD_MACHINES)
    evidence += [f"Other jobs have reserved {reserved} more."] if reserved else []
    fix = FREE_GPUS if reserved and offered + reserved >= needed else ADD_GPUS if facts.node else ADD_MACHINES
    summary = f"The deploy needs {counted(needed, 'GPU')}, and its machines offer {offered}"
    return failed(summary, *evidence, fix=fix)


def _of_the_commands(facts: Facts, spread: Spread, placed: list[Seat]) -> list[Finding]:
    if spread.lacks:
        summary = f"No machine has {spread.gpus} GPUs, and as it is written the command uses only its own"
        return [failed(summary, fix=spread.lacks).by_rule()]
    if spread.nodes and (spread.gpus % spread.nodes or any(seat.gpus > seat.offered_gpus for seat in placed)):
        return [skipped("The ranks do not fit their machines, whose own reports say why")]
    if spread.nodes and len(placed) > spread.nodes:
        summary = f"The command is for {spread.nodes} machines, and is started on {len(placed)}"
        return [failed(summary, fix=Fix("Give --nnodes the size of the group."))]
    ranks = {
        each.request.definition.name: each.plan.spread.node_rank
        for each in facts.machines
        if each.request.definition and each.plan.spread and each.plan.spread.nodes
    }
    if len(set(ranks.values())) < len(ranks):
        evidence = (f"{name}: {rank}" for name, rank in ranks.items())
        return [failed("Two commands take the same node rank", *evidence, fix=Fix("Give each its own, from 0."))]
    return []


def _of_the_links(facts: Facts, placed: list[Seat]) -> Iterator[Finding]:
    tensor = facts.plan.tensor_parallel
    layout = [f"{seat.name}: {seat.ranks}" for seat in placed[:MOST_LISTED]]
    names = {seat.name for seat in placed if (seat.first_rank or 0) % tensor or seat.gpus % tensor}
    crossed = [each for each in facts.partners if each.name in names]
    slow = [each for each in crossed if not _has_rdma(each)]
    if not slow:
        over = ", and tensor parallelism crosses RDMA" if crossed else ""
        yield passed(f"The ranks fit {counted(len(placed), 'machine')}{over}", *layout)
        return
    links = [_link(each) for each in slow[:MOST_LISTED] if each.network]
    kind = "without RDMA" if links else "whose link was not seen"
    each_has, gpus = {seat.gpus for seat in placed}, sum(seat.gpus for seat in placed)
    within = f"{min(each_has)}, with {gpus // min(each_has)} pipeline stages" if len(each_has) == 1 else "one machine"
    fix = Fix(f"Unless they share InfiniBand, RoCE or NVLink, keep tensor parallelism to {within}.")
    yield warned(f"Tensor parallelism of {tensor} crosses machines {kind}", *layout, *links, fix=fix, subject="link")


def _has_rdma(facts: Facts) -> bool:
    return bool(facts.network and facts.network.rdma_ports) and facts.worker_variables.get("NCCL_IB_DISABLE") != "1"


def _link(facts: Facts) -> str:
    assert facts.network
    if facts.network.rdma_ports:
        return f"{facts.name} has RDMA, and NCCL_IB_DISABLE turns it off."
    interface = facts.network.holding(facts.network.nccl(facts.worker_variables).address)
    speed = f" at {interface.megabits / 1000:g} Gb/s" if interface and interface.megabits else ""
    return f"{facts.name} has TCP{f' on {interface.name}' if interface else ''}{speed}."
