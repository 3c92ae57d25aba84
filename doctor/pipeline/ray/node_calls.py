"""Asks the nodes of a cluster, and turns each that does not answer into a finding that names it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from doctor.facts import Finding, Fix, failed, unanswered, warned
from doctor.pipeline.deployment import Deployment
from doctor.runners.ray.cluster import RayCluster, Reply

OWNER = "cluster.placement"
STARTING_SECONDS = 10.0  # beside a job's own limit, so that what hangs within it is named by the node itself
MAX_LINES = 3
REVIVE = Fix("Look at that node's raylet log and `dmesg`, and start Ray on it again.")
WAIT = Fix("Look for a stuck mount, driver or firewall on that node. If it is only slow, raise --timeout.")
MAKE_IT_RUN = Fix(
    "A node needs Python 3.10 or newer and a temporary folder from which code may run. If its Python or its CPU is"
    " not the doctor's own, it needs msgspec too, as vLLM and SGLang do."
)

Answers = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class NodeCalls:
    cluster: RayCluster
    ids: Mapping[str, str]  # Ray's, by the names of the nodes

    def ask(
        self, nodes: Sequence[Deployment], jobs: Mapping[str, Any], seconds: float, is_collective: bool = False
    ) -> tuple[list[Deployment], Answers]:
        """Gives the nodes, each with its trouble if it had any, and the answers by their names."""
        limit = seconds + STARTING_SECONDS
        by_id = self.cluster.ask({self.ids[name]: job for name, job in jobs.items()}, limit, is_collective)
        replies = {name: by_id[self.ids[name]] for name in jobs if self.ids[name] in by_id}
        troubles = {name: _trouble(name, reply, limit) for name, reply in replies.items() if reply.answer is None}
        after = [
            node.with_assignment(trouble=troubles.get(node.assignment.name, node.assignment.trouble)) for node in nodes
        ]
        return after, {name: reply.answer for name, reply in replies.items() if reply.answer is not None}


def lost(name: str) -> Finding:
    """Reports a node that is gone. The deploy may well do without a node that was dead before the check."""
    return warned(f"Node {name} is dead, and was left out", fix=REVIVE, id=OWNER, subject=name)


def _trouble(name: str, reply: Reply, seconds: float) -> Finding:
    """Words a failed call. What kills the doctor's worker would kill the engine's, but a hang proves less."""
    if reply.death is not None:
        summary = f"Node {name}, or Ray's worker on it, died during the check"
        return failed(summary, *reply.death[-MAX_LINES:], fix=REVIVE, id=OWNER, subject=name)
    if reply.crash is not None:
        summary = f"The doctor crashed on node {name}"
        return unanswered(summary, *reply.crash[-MAX_LINES:], fix=MAKE_IT_RUN, id=OWNER, subject=name)
    doing = f"It was {reply.hang[0]}." if reply.hang else "Ray's worker did not answer either."
    return unanswered(f"Node {name} did not answer in {seconds:g} s", doing, fix=WAIT, id=OWNER, subject=name)
