"""Gives each machine the ranks that the engine would put on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Request
from doctor.facts.cluster import RankAssignment, Topology
from doctor.facts.plan import Plan
from doctor.facts.report import Observations, Report
from doctor.pipeline.judging import with_plan


class Site(NamedTuple):
    """A machine that a server may run on. Alike sites share their `request` and `seen`, and are judged once."""

    request: Request
    seen: Observations
    assignment: RankAssignment

    @property
    def seated_request(self) -> Request:
        return replace(self.request, assignment=self.assignment)

    @property
    def kind(self) -> tuple[object, ...]:
        assignment = self.assignment
        return (
            id(self.request),
            id(self.seen),
            assignment.first_rank,
            assignment.gpus,
            assignment.idle_because,
            assignment.trouble,
        )

    def with_assignment(self, **changes: object) -> "Site":
        return self._replace(assignment=replace(self.assignment, **changes))

    def plan(self) -> Plan:
        return with_plan(self.seated_request, self.seen).plan


def assign_ranks(sites: Sequence[Site], is_all_started: bool = False) -> list[Site]:
    """The ranks fill the sites in their order. With `is_all_started`, each site runs a command, so none is spare."""
    seen = [site for site in sites if site.seen.machine.is_seen]
    plan = max(seen, key=_offer).plan() if seen else None
    if plan is None or plan.device == "cpu":
        return list(sites)
    topology = plan.topology
    if topology and topology.nodes:
        return _dealt(sites, topology, is_all_started)
    if topology and _needs_several(sites, topology):
        return _with_its_starter(_packed(sites, topology), topology)
    # Ray puts all the ranks on a node that can hold them. A command that stays on its machine takes any.
    least = topology.gpus if topology and not topology.lacks else 1
    return _with_its_starter([_idle_below(least, site) for site in sites], topology)


def reassign_ranks(requests: Sequence[Request], members: Sequence[Report]) -> list[Request]:
    """Gives the requests of a replay the assignments that their changed settings lead to."""
    pairs = list(zip(requests, members, strict=True))
    if not any(request.definition for request in requests):
        return [site.seated_request for site in assign_ranks([_unassigned(*pair) for pair in pairs])]
    for request, old in pairs:
        has_ranks = request.assignment is not None and request.assignment.first_rank is not None
        if has_ranks and with_plan(request, old.facts).plan.topology != old.plan.topology:
            raise UsageError("These settings would be placed on other pods than the report holds. Check the file anew.")
    return list(requests)


def _unassigned(request: Request, old: Report) -> Site:
    assert request.assignment
    assignment, node = request.assignment, old.facts.node
    offered = node.offered_gpus(request.assume_idle) if node else assignment.offered_gpus
    role = "dead" if assignment.role == "dead" else "alone"
    return Site(request, old.facts, assignment).with_assignment(
        offered_gpus=offered, role=role, first_rank=None, gpus=0
    )


def _offer(site: Site) -> int:
    return site.assignment.offered_gpus


def _is_own(site: Site) -> bool:
    return site.seen.node is not None and site.seen.node.is_own


def _needs_several(sites: Sequence[Site], topology: Topology) -> bool:
    starts_too_small = topology.starter_holds_a_rank and any(0 < _offer(s) < topology.gpus for s in sites if _is_own(s))
    is_too_large = max(map(_offer, sites)) < topology.gpus
    return (is_too_large and topology.gpus > 1) or (starts_too_small and not topology.lacks)


def _idle_below(gpus: int, site: Site) -> Site:
    """Only a cluster passes over a node. Any other machine was named to be judged."""
    if site.seen.node is None or _offer(site) >= gpus or site.assignment.idle_because or _has_lost_its_gpus(site):
        return site
    return site.with_assignment(role="too-small" if _offer(site) else "no-gpu")


def _has_lost_its_gpus(site: Site) -> bool:
    """Ray counts none where the driver is broken, and then that is the fault to show."""
    driver = site.seen.machine.nvidia
    return bool(driver.stalled or (driver.has_nvml and driver.nvml_error))


def _with_its_starter(sites: list[Site], topology: Topology | None) -> list[Site]:
    """The node on which the command runs needs the engine and the model, even if Ray gives it no rank."""

    def as_starter(site: Site) -> Site:
        if topology and not topology.lacks:
            return site.with_assignment(role="starter", first_rank=0, gpus=0)
        return site.with_assignment(role="alone")

    return [
        as_starter(site) if _is_own(site) and site.assignment.idle_because and site.request.model_id else site
        for site in sites
    ]


def _dealt(sites: Sequence[Site], topology: Topology, is_all_started: bool) -> list[Site]:
    assert topology.nodes
    each = math.ceil(topology.gpus / topology.nodes)
    result, shares = [_idle_below(1, site) for site in sites], list[RankAssignment]()
    for number, site in enumerate(result):
        if not site.assignment.idle_because and (len(shares) < topology.nodes or is_all_started):
            result[number] = site.with_assignment(role="ranks", first_rank=len(shares) * each, gpus=each)
            shares.append(result[number].assignment)
    return _with_spares(result, shares, is_even=True)


def _packed(sites: Sequence[Site], topology: Topology) -> list[Site]:
    def precedence(number: int) -> tuple[bool, int]:
        return not (topology.starter_holds_a_rank and _is_own(sites[number])), -_offer(sites[number])

    result, shares, rank = [_idle_below(1, site) for site in sites], list[RankAssignment](), 0
    for number in sorted(range(len(sites)), key=precedence):
        if gpus := min(_offer(sites[number]), topology.gpus - rank):
            result[number] = sites[number].with_assignment(role="ranks", first_rank=rank, gpus=gpus)
            shares.append(result[number].assignment)
            rank += gpus
    return _with_spares(result, shares, is_even=False)


def _with_spares(sites: Sequence[Site], shares: Sequence[RankAssignment], is_even: bool) -> list[Site]:
    """Gives each site that is left over the share that would be hardest for it."""
    hardest: dict[tuple[object, ...], RankAssignment] = {}

    def as_spare(site: Site) -> Site:
        key = (*site.kind, _offer(site))
        if key not in hardest:
            most = math.inf if is_even else max(_offer(site), 1)
            trials = (site.with_assignment(first_rank=each.first_rank, gpus=min(each.gpus, most)) for each in shares)
            hardest[key] = min(trials, key=_room).assignment
        return site.with_assignment(role="spare", first_rank=hardest[key].first_rank, gpus=hardest[key].gpus)

    return [as_spare(site) if shares and site.assignment.role == "alone" else site for site in sites]


def _room(site: Site) -> float:
    tightest = site.plan().tightest
    return tightest.spare_bytes if tightest else 0
