"""What happened when the nodes really talked to each other."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, unanswered
from doctor.facts.base import counted, some_of
from doctor.facts.cluster import Traffic
from doctor.facts.runs import KernelResult
from doctor.plugin import check

from .interfaces import MAX_LISTED, set_the_interface

OPEN_THE_LINK = Fix(
    "Allow TCP on every port between these machines, in their firewalls, security groups or network policies."
    " Ray's own ports are not enough."
)


@check("cluster.network", depth="probe")
def check_nodes_reach_each_other(facts: Facts) -> Iterator[Finding]:
    """Does an all-reduce across the machines arrive intact?

    Each node connects to every other at the addresses that Gloo and NCCL pick, which names a blocked link. Then they
    add up a tensor together, by Gloo, and on GPUs by NCCL too.
    """
    sent = [(each, each.node.traffic) for each in facts.partners if each.node and each.node.traffic]
    if any(traffic.unreached for _, traffic in sent):
        yield _blocked(sent)
        return
    for library in dict.fromkeys(result.name for _, traffic in sent for result in traffic.reductions):
        results = [(node, each) for node, traffic in sent for each in traffic.reductions if each.name == library]
        yield _reduced(library, results, [node for node, _ in sent])


def _blocked(sent: list[tuple[Facts, Traffic]]) -> Finding:
    links = [(node.name, each) for node, traffic in sent for each in traffic.unreached]
    evidence = [f"{name} to {each.node} at {each.address}: {each.error}." for name, each in links[:MAX_LISTED]]
    pairs = list(dict.fromkeys(f"{name} to {each.node}" for name, each in links))
    unreached, nodes = {each.address for _, each in links}, [node for node, _ in sent]
    misaddressed = [
        library
        for node in nodes
        for library, pick in node.picks.items()
        if node.node and pick.address in unreached - {node.node.address}
    ]
    fix = set_the_interface(misaddressed[0], nodes) if misaddressed else OPEN_THE_LINK
    return failed(f"There is no connection from {some_of(pairs)}", *evidence, fix=fix, subject="link")


def _reduced(library: str, results: list[tuple[Facts, KernelResult]], nodes: list[Facts]) -> Finding:
    if broken := [(node, result) for node, result in results if not result.healthy]:
        evidence = [line for node, result in broken[:2] for line in _what_went_wrong(node, result)]
        summary = f"An all-reduce by {library} fails on {some_of([node.name for node, _ in broken])}"
        failure = broken[0][1].failure
        if failure and failure.cause not in ("cluster.network", "gpu.peers"):  # it never got to the network
            say = unanswered if failure.inconclusive or failure.cause == "memory.vram" else failed
            return say(summary, *evidence, fix=failure.fix, subject=library, id=failure.cause)
        return failed(summary, *evidence, fix=set_the_interface(library, nodes), subject=library)
    reasons = [f"{node.name}: {result.skipped}." for node, result in results if result.skipped]
    if reasons or len(results) < len(nodes):
        return unanswered(f"An all-reduce by {library} could not be made", *reasons[:MAX_LISTED], subject=library)
    return passed(f"An all-reduce by {library} across {counted(len(nodes), 'node')} arrives intact", subject=library)


def _what_went_wrong(node: Facts, result: KernelResult) -> list[str]:
    if result.failure is None:
        return [f"{node.name}: the sum is wrong."]
    return [f"{node.name}: {result.failure.summary}", *result.failure.evidence[:2]]
