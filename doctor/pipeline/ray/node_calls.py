"""Asks the nodes of a cluster, and turns each that does not answer into a finding that names it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from doctor.facts import Finding, Fix, failed, unanswered, warned
from doctor.pipeline.placement.ranks import Site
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
class Visits:
    cluster: RayCluster
    ids: Mapping[str, str]  # Ray's, by the names of the assignments

    def ask(
        self, sites: Sequence[Site], jobs: Mapping[str, Any], seconds: float, is_collective: bool = False
    ) -> tuple[list[Site], Answers]:
        """Gives the sites, each with its trouble if it had any, and the answers by the names of their assignments."""
        limit = seconds + STARTING_SECONDS
        by_id = self.cluster.ask({self.ids[name]: job for name, job in jobs.items()}, limit, is_collective)
        replies = {name: by_id[self.ids[name]] for name in jobs if self.ids[name] in by_id}
        troubles = {name: _trouble(name, reply, limit) for name, reply in replies.items() if reply.answer is None}
        after = [
            site.with_assignment(trouble=troubles.get(site.assignment.name, site.assignment.trouble)) for site in sites
        ]
        return after, {name: reply.answer for name, reply in replies.items() if reply.answer is not None}


def lost(name: str) -> Finding:
    """The deploy may well do without a node that was dead before the check."""
    return warned(f"Node {name} is dead, and was left out", fix=REVIVE, id=OWNER, subject=name)


def _trouble(name: str, reply: Reply, seconds: float) -> Finding:
    """What kills a worker of the doctor's would kill the engine's. A hang or a crash of the doctor proves less."""
    if reply.death is not None:
        summary = f"Node {name}, or Ray's worker on it, died during the check"
        return failed(summary, *reply.death[-MAX_LINES:], fix=REVIVE, id=OWNER, subject=name)
    if reply.crash is not None:
        summary = f"The doctor crashed on node {name}"
        return unanswered(summary, *reply.crash[-MAX_LINES:], fix=MAKE_IT_RUN, id=OWNER, subject=name)
    doing = f"It was {reply.hang[0]}." if reply.hang else "Ray's worker did not answer either."
    return unanswered(f"Node {name} did not answer in {seconds:g} s", doing, fix=WAIT, id=OWNER, subject=name)
