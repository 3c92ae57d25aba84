"""The addresses that each node would give to the others."""

from collections.abc import Iterable, Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import some_of
from doctor.facts.network import Pick
from doctor.plugin import check

from .interfaces import MAX_LISTED, set_the_interface
from .meeting import meeting_findings

# What may be wrong with an address, each as the end of a sentence.
NO_INTERFACE = "finds no interface"
LOOPBACK = "would listen on loopback"
DUPLICATE = "would use an address that another machine has too"
BRIDGE = "would use a bridge that ends in its own machine"
APART = "would use a network of its own"
OTHER_VERSION = "would use another version of IP than the others"


@check("cluster.network")
def check_nodes_pick_reachable_addresses(facts: Facts) -> Iterator[Finding]:
    """Can the machines reach each other?

    Works out the address that Gloo and NCCL would pick on each node of a running cluster. Loopback, an address that two
    machines have, a missing interface, and commands that are not told where the first machine is fail.
    A local bridge, or a network of its own, is a warning.
    """
    partners = facts.partners
    nodes = [each for each in partners if each.network]
    if len(partners) < 2:
        return
    yield from meeting_findings(facts)
    if not nodes:
        yield skipped("Only --cluster sees the network between the machines", subject="network")
        return
    picks = [(node, node.picks) for node in nodes]
    for library in ("Gloo", "NCCL"):
        if own := [(node, each[library]) for node, each in picks if library in each]:
            yield from _of_a_library(library, own)
    yield from _of_the_engines_own_address(nodes)


def _of_a_library(library: str, picks: list[tuple[Facts, Pick]]) -> Iterator[Finding]:
    nodes, faults = [node for node, _ in picks], _picks_by_fault(library, picks)
    for fault, having in faults.items():
        is_proven = all(node.node and node.node.traffic for node, _ in having)  # then the traffic has the last word
        if fault in (BRIDGE, APART) and is_proven:
            continue
        say = warned if fault in (BRIDGE, APART) else failed
        summary = f"{library} {fault} on {some_of([node.name for node, _ in having])}"
        evidence = (_in_words(node, pick) for node, pick in having[:MAX_LISTED])
        yield say(summary, *evidence, fix=set_the_interface(library, nodes), subject=library)
    if not faults:
        evidence = (_in_words(node, pick) for node, pick in picks[:MAX_LISTED])
        yield passed(f"{library} picks an address that the others should reach", *evidence, subject=library)


def _picks_by_fault(library: str, picks: list[tuple[Facts, Pick]]) -> dict[str, list[tuple[Facts, Pick]]]:
    faults: dict[str, list[tuple[Facts, Pick]]] = {}
    owners = _owners([node for node, _ in picks])
    is_ipv6_usual = sum(":" in (pick.address or "") for _, pick in picks) > len(picks) / 2
    for node, pick in picks:
        is_mixed = library == "Gloo" and pick.address and (":" in pick.address) != is_ipv6_usual
        if fault := (OTHER_VERSION if is_mixed and not pick.is_loopback else _fault(node, pick, picks, owners)):
            faults.setdefault(fault, []).append((node, pick))
    return faults


def _owners(nodes: list[Facts]) -> dict[str, set[str]]:
    """Gives, for each address, the network namespaces that have it."""
    owners: dict[str, set[str]] = {}
    for network in filter(None, (node.network for node in nodes)):
        for interface in network.interfaces:
            owners.setdefault(interface.address, set()).add(network.namespace)
    return owners


def _are_one_machine(nodes: Iterable[Facts]) -> bool:
    return len({node.network.namespace for node in nodes if node.network}) == 1


def _fault(node: Facts, pick: Pick, picks: list[tuple[Facts, Pick]], owners: dict[str, set[str]]) -> str | None:
    assert node.node and node.network
    if pick.address is None:
        return NO_INTERFACE
    if _are_one_machine(each for each, _ in picks):
        return None
    if pick.is_loopback:
        return LOOPBACK
    if len(owners.get(pick.address, ())) > 1:
        return DUPLICATE
    interface = node.network.holding(pick.address)
    if pick.address == node.node.address or interface is None:
        return None
    if interface.is_local_bridge:
        return BRIDGE
    others = (theirs.address for other, theirs in picks if other is not node and theirs.address)
    return None if any(map(interface.is_beside, others)) else APART


def _in_words(node: Facts, pick: Pick) -> str:
    interface = node.network and node.network.holding(pick.address)
    place = f"{pick.address} on {interface.name}" if interface else pick.address or "none"
    return f"{node.name}: {place}, since {pick.why}."


def _of_the_engines_own_address(nodes: list[Facts]) -> Iterator[Finding]:
    """Compares the address that the engine picks for each worker with the one that Ray has for it."""
    topology = nodes[0].plan.topology
    if not (topology and topology.address_variable) or _are_one_machine(nodes):
        return
    variable = topology.address_variable
    taken = {
        node.name: node.worker_variables.get(variable) or node.network.outward_address or "0.0.0.0"
        for node in nodes
        if node.network
    }
    misaddressed = [node.name for node in nodes if node.node and taken[node.name] != node.node.address]
    if not misaddressed:
        return
    evidence = (f"{name} would go by {taken[name]}." for name in misaddressed[:MAX_LISTED])
    fix = Fix(f"Before `ray start`, set {variable} on each node to the address that Ray has for it.")
    if len(set(taken.values())) < len(taken):
        summary = f"{nodes[0].plan.engine} would take two nodes for one, by their address"
        yield failed(summary, *evidence, fix=fix, subject=variable).by_rule()
    else:
        summary = f"{nodes[0].plan.engine} would go by another address than Ray's on {some_of(misaddressed)}"
        yield warned(summary, *evidence, fix=fix, subject=variable).by_rule()
