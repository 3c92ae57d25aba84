"""What every way of asking comes down to: a workload, its software and a machine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from doctor.facts import Finding, Request
from doctor.facts.cluster import Node, RankAssignment
from doctor.facts.machine import Cpu, Machine, Ram
from doctor.facts.plan import Plan
from doctor.facts.report import Observations
from doctor.facts.stack import Stack
from doctor.pipeline.checking import with_plan
from doctor.pipeline.software import Recorded, Software

if TYPE_CHECKING:
    from doctor.pipeline.replayed import Replayed

# The report's format requires a machine. `Machine.is_seen` tells this one from any other.
UNSEEN_MACHINE = Machine(os="", cpu=Cpu(arch="", name=""), ram=Ram(total_bytes=0, available_bytes=0), origin="what-if")


class Deployment(NamedTuple):
    """One server on one machine. Alike ones share their `workload` and `seen`, and are judged once."""

    workload: Request  # what will be started, and what the call asks about it
    software: Software
    seen: Observations  # the machine, the software's packages and the model
    placement: RankAssignment | None = None  # where its machine is one of several
    replayed: "Replayed | None" = None

    @classmethod
    def unobserved(cls, workload: Request, software: Software | None = None, node: Node | None = None) -> "Deployment":
        """Makes one whose machine cannot be looked at."""
        return cls(workload, software or Recorded(), Observations(machine=UNSEEN_MACHINE, stack=Stack(), node=node))

    @property
    def request(self) -> Request:
        """Gives the workload with its ranks, as the checks and the report have it."""
        return replace(self.workload, assignment=self.placement) if self.placement else self.workload

    @property
    def assignment(self) -> RankAssignment:
        assert self.placement
        return self.placement

    @property
    def dedup_key(self) -> tuple[object, ...]:
        """Gives what it has in common with the deployments that would get the same findings."""
        placed = self.placement
        ranks = placed and (placed.first_rank, placed.gpus, placed.idle_because, placed.trouble)
        return id(self.workload), id(self.seen), ranks

    def placed(self, assignment: RankAssignment) -> "Deployment":
        return self._replace(placement=assignment)

    def with_assignment(self, **changes: object) -> "Deployment":
        return self.placed(replace(self.assignment, **changes))

    def plan(self) -> Plan:
        return with_plan(self.request, self.seen).plan


class Batch(NamedTuple):
    """The deployments that a call asks about, with what is already known of them as a whole."""

    deployments: Sequence[Deployment]
    findings: Sequence[Finding] = ()
    not_checked: Sequence[str] = ()
    is_set: bool = True  # otherwise there is one, whose report is the answer
