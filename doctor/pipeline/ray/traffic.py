"""Has the nodes that must work together connect to each other, and then make an all-reduce."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from doctor.facts import Facts
from doctor.facts.cluster import Traffic, Unreached
from doctor.facts.runs import KernelResult
from doctor.pipeline.checking import run_checks, with_plan
from doctor.pipeline.deployment import Deployment
from doctor.pipeline.ray.node_calls import Answers, NodeCalls
from doctor.plugin import Check
from doctor.runners.worker import torch_devices

OWNER = "cluster.network"
CONNECTING_SECONDS = 60.0
REDUCING_SECONDS = 120.0


def with_traffic(deployments: list[Deployment], node_calls: NodeCalls, checks: Sequence[Check]) -> list[Deployment]:
    nodes = _worth_trying(deployments, checks)
    if not nodes:
        return deployments
    deployments, listening = node_calls.ask(
        deployments, {name: _listening(each) for name, each in nodes.items()}, CONNECTING_SECONDS
    )
    deployments, traffic = _called(deployments, node_calls, listening)
    nodes = {name: each for name, each in nodes.items() if name in traffic}
    if len(nodes) > 1 and not any(each.unreached for each in traffic.values()):
        ports = listening[next(iter(nodes))]["ports"]
        for library, port in zip(_libraries(list(nodes.values())), ports, strict=False):
            deployments, results = _reduced(deployments, node_calls, nodes, library, port)
            for name, result in results.items():
                traffic[name] = replace(traffic[name], reductions=(*traffic[name].reductions, result))
            if sum(result.healthy for result in results.values()) < len(nodes):
                break
    return [_having(deployment, traffic.get(deployment.assignment.name)) for deployment in deployments]


def _worth_trying(deployments: Sequence[Deployment], checks: Sequence[Check]) -> dict[str, Facts]:
    """Leaves out the nodes that are in trouble, and gives none where an address is already known to be wrong."""
    machines = tuple(
        with_plan(deployment.request, deployment.seen)
        for deployment in deployments
        if not deployment.assignment.trouble
    )
    if not machines:
        return {}
    whole = replace(machines[0], machines=machines)
    found = run_checks([check for check in checks if check.id == OWNER], whole, "static")
    is_wrong = any(finding.blocks and finding.id == OWNER for finding in found)
    return {} if is_wrong or len(whole.partners) < 2 else {each.name: each for each in whole.partners}


def _called(
    deployments: list[Deployment], node_calls: NodeCalls, listening: Answers
) -> tuple[list[Deployment], dict[str, Traffic]]:
    listeners = [listener for answer in listening.values() for listener in answer["listeners"]]
    calls = {
        name: {"step": "call", "listeners": [each for each in listeners if each["node"] != name]} for name in listening
    }
    deployments, answers = node_calls.ask(deployments, calls, deployments[0].workload.timeout or CONNECTING_SECONDS)
    traffic = {}
    for name, answer in answers.items():
        # A node that has died since it listened is its own finding, and no fault of the links to it.
        unreached = msgspec.convert(answer["unreached"], list[Unreached])
        traffic[name] = Traffic(unreached=tuple(each for each in unreached if each.node in answers))
    return deployments, traffic


def _listening(node: Facts) -> dict[str, object]:
    addresses = dict.fromkeys(pick.address for pick in node.picks.values())
    return {"step": "listen", "node": node.name, "addresses": list(addresses)}


def _libraries(nodes: Sequence[Facts]) -> list[str]:
    return ["Gloo", "NCCL"] if all("NCCL" in node.picks and node.plan.gpus for node in nodes) else ["Gloo"]


def _reduced(
    deployments: list[Deployment], node_calls: NodeCalls, nodes: Mapping[str, Facts], library: str, port: int
) -> tuple[list[Deployment], dict[str, KernelResult]]:
    """Runs an all-reduce, with one rank on each node."""
    if not all(node.stack.torch for node in nodes.values()):
        lacking = KernelResult(name=library, owner=OWNER, device="cpu", skipped="it has no torch")
        return deployments, {name: lacking for name, node in nodes.items() if not node.stack.torch}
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
    deployments, answers = node_calls.ask(deployments, jobs, seconds, is_collective=True)
    if any(each.assignment.trouble for each in deployments if each.assignment.name in nodes):  # the rest fail with it
        return deployments, {}
    results = {name: msgspec.convert(answer["result"], KernelResult) for name, answer in answers.items()}
    return deployments, {name: replace(result, name=library) for name, result in results.items()}


def _having(deployment: Deployment, traffic: Traffic | None) -> Deployment:
    node = deployment.seen.node and replace(deployment.seen.node, traffic=traffic)
    return deployment._replace(seen=replace(deployment.seen, node=node))
