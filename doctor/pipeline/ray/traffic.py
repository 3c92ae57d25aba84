"""Has the nodes that must work together connect to each other, and then make an all-reduce."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from doctor.facts import Facts
from doctor.facts.cluster import Traffic, Unreached
from doctor.facts.runs import KernelResult
from doctor.pipeline.judging import run_checks, with_plan
from doctor.pipeline.placement.ranks import Site
from doctor.pipeline.ray.node_calls import Answers, Visits
from doctor.plugin import Check
from doctor.runners.worker import torch_devices

OWNER = "cluster.network"
CONNECTING_SECONDS = 60.0
REDUCING_SECONDS = 120.0


def with_traffic(sites: list[Site], visits: Visits, checks: Sequence[Check]) -> list[Site]:
    nodes = _worth_trying(sites, checks)
    if not nodes:
        return sites
    sites, listening = visits.ask(sites, {name: _listening(each) for name, each in nodes.items()}, CONNECTING_SECONDS)
    sites, traffic = _called(sites, visits, listening)
    nodes = {name: each for name, each in nodes.items() if name in traffic}
    if len(nodes) > 1 and not any(each.unreached for each in traffic.values()):
        ports = listening[next(iter(nodes))]["ports"]
        for library, port in zip(_libraries(list(nodes.values())), ports, strict=False):
            sites, results = _reduced(sites, visits, nodes, library, port)
            for name, result in results.items():
                traffic[name] = replace(traffic[name], reductions=(*traffic[name].reductions, result))
            if sum(result.healthy for result in results.values()) < len(nodes):
                break
    return [_having(site, traffic.get(site.assignment.name)) for site in sites]


def _worth_trying(sites: Sequence[Site], checks: Sequence[Check]) -> dict[str, Facts]:
    """Leaves out the nodes that are in trouble, and gives none where an address is already known to be wrong."""
    machines = tuple(with_plan(site.seated_request, site.seen) for site in sites if not site.assignment.trouble)
    if not machines:
        return {}
    whole = replace(machines[0], machines=machines)
    found = run_checks([check for check in checks if check.id == OWNER], whole, "static")
    is_wrong = any(finding.blocks and finding.id == OWNER for finding in found)
    return {} if is_wrong or len(whole.partners) < 2 else {each.name: each for each in whole.partners}


def _called(sites: list[Site], visits: Visits, listening: Answers) -> tuple[list[Site], dict[str, Traffic]]:
    listeners = [listener for answer in listening.values() for listener in answer["listeners"]]
    calls = {
        name: {"step": "call", "listeners": [each for each in listeners if each["node"] != name]} for name in listening
    }
    sites, answers = visits.ask(sites, calls, sites[0].request.timeout or CONNECTING_SECONDS)
    traffic = {}
    for name, answer in answers.items():
        # A node that has died since it listened is its own finding, and no fault of the links to it.
        unreached = msgspec.convert(answer["unreached"], list[Unreached])
        traffic[name] = Traffic(unreached=tuple(each for each in unreached if each.node in answers))
    return sites, traffic


def _listening(node: Facts) -> dict[str, object]:
    addresses = dict.fromkeys(pick.address for pick in node.picks.values())
    return {"step": "listen", "node": node.name, "addresses": list(addresses)}


def _libraries(nodes: Sequence[Facts]) -> list[str]:
    return ["Gloo", "NCCL"] if all("NCCL" in node.picks and node.plan.gpus for node in nodes) else ["Gloo"]


def _reduced(
    sites: list[Site], visits: Visits, nodes: Mapping[str, Facts], library: str, port: int
) -> tuple[list[Site], dict[str, KernelResult]]:
    """One rank runs on each node."""
    if not all(node.stack.torch for node in nodes.values()):
        lacking = KernelResult(name=library, owner=OWNER, device="cpu", skipped="it has no torch")
        return sites, {name: lacking for name, node in nodes.items() if not node.stack.torch}
    first = next(iter(nodes.values()))
    assert first.node
    seconds = first.request.timeout or REDUCING_SECONDS
    probe = {"kind": "peers.all_reduce", "ranks": len(nodes), "host": first.node.address, "port": port}
    jobs = {
        name: {
            "step": "reduce",
            "probe": probe | {"rank": rank, "device": torch_devices(node.plan)[0] if library == "NCCL" else "cpu"},
            "variables": node.worker_variables,
            "seconds": seconds,
        }
        for rank, (name, node) in enumerate(nodes.items())
    }
    sites, answers = visits.ask(sites, jobs, seconds, is_collective=True)
    if any(
        site.assignment.trouble for site in sites if site.assignment.name in nodes
    ):  # the others could only fail with it
        return sites, {}
    results = {name: msgspec.convert(answer["result"], KernelResult) for name, answer in answers.items()}
    return sites, {name: replace(result, name=library) for name, result in results.items()}


def _having(site: Site, traffic: Traffic | None) -> Site:
    node = site.seen.node and replace(site.seen.node, traffic=traffic)
    return site._replace(seen=replace(site.seen, node=node))
