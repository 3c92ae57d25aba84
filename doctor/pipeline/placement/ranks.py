"""Gives each machine the ranks that the engine would put on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Observations, Plan, Report, Request, Seat, Spread
from doctor.pipeline.judging import with_plan


class Site(NamedTuple):
    """A machine that a server may run on. Alike sites share their `request` and `seen`, and are judged once."""

    request: Request
    seen: Observations
    seat: Seat

    @property
    def seated_request(self) -> Request:
        return replace(self.request, seat=self.seat)

    @property
    def kind(self) -> tuple[object, ...]:
        seat = self.seat
        return id(self.request), id(self.seen), seat.first_rank, seat.gpus, seat.idle_because, seat.trouble

    def with_seat(self, **changes: object) -> "Site":
        return self._replace(seat=replace(self.seat, **changes))

    def plan(self) -> Plan:
        return with_plan(self.seated_request, self.seen).plan


def seated(sites: Sequence[Site], is_all_started: bool = False) -> list[Site]:
    """The ranks fill the sites in their order. With `is_all_started`, each site runs a command, so none is spare."""
    seen = [site for site in sites if site.seen.machine.is_seen]
    plan = max(seen, key=_offer).plan() if seen else None
    if plan is None or plan.device == "cpu":
        return list(sites)
    spread = plan.spread
    if spread and spread.nodes:
        return _dealt(sites, spread, is_all_started)
    if spread and _needs_several(sites, spread):
        return _with_its_starter(_packed(sites, spread), spread)
    # Ray puts all the ranks on a node that can hold them. A command that stays on its machine takes any.
    least = spread.gpus if spread and not spread.lacks else 1
    return _with_its_starter([_idle_below(least, site) for site in sites], spread)


def reseated(requests: Sequence[Request], members: Sequence[Report]) -> list[Request]:
    """Gives the requests of a replay the seats that their changed settings lead to."""
    pairs = list(zip(requests, members, strict=True))
    if not any(request.definition for request in requests):
        return [site.seated_request for site in seated([_unseated(*pair) for pair in pairs])]
    for request, old in pairs:
        has_ranks = request.seat is not None and request.seat.first_rank is not None
        if has_ranks and with_plan(request, old.facts).plan.spread != old.plan.spread:
            raise UsageError("These settings would be placed on other pods than the report holds. Check the file anew.")
    return list(requests)


def _unseated(request: Request, old: Report) -> Site:
    assert request.seat
    seat, node = request.seat, old.facts.node
    offered = node.offered_gpus(request.assume_idle) if node else seat.offered_gpus
    role = "dead" if seat.role == "dead" else "alone"
    return Site(request, old.facts, seat).with_seat(offered_gpus=offered, role=role, first_rank=None, gpus=0)


def _offer(site: Site) -> int:
    return site.seat.offered_gpus


def _is_own(site: Site) -> bool:
    return site.seen.node is not None and site.seen.node.is_own


def _needs_several(sites: Sequence[Site], spread: Spread) -> bool:
    starts_too_small = spread.starter_holds_a_rank and any(0 < _offer(s) < spread.gpus for s in sites if _is_own(s))
    is_too_large = max(map(_offer, sites)) < spread.gpus
    return (is_too_large and spread.gpus > 1) or (starts_too_small and not spread.lacks)


def _idle_below(gpus: int, site: Site) -> Site:
    """Only a cluster passes over a node. Any other machine was named to be judged."""
    if site.seen.node is None or _offer(site) >= gpus or site.seat.idle_because or _has_lost_its_gpus(site):
        return site
    return site.with_seat(role="too-small" if _offer(site) else "no-gpu")


def _has_lost_its_gpus(site: Site) -> bool:
    """Ray counts none where the driver is broken, and then that is the fault to show."""
    driver = site.seen.machine.nvidia
    return bool(driver.stalled or (driver.has_nvml and driver.nvml_error))


def _with_its_starter(sites: list[Site], spread: Spread | None) -> list[Site]:
    """The node on which the command runs needs the engine and the model, even if Ray gives it no rank."""

    def as_starter(site: Site) -> Site:
        if spread and not spread.lacks:
            return site.with_seat(role="starter", first_rank=0, gpus=0)
        return site.with_seat(role="alone")

    return [
        as_starter(site) if _is_own(site) and site.seat.idle_because and site.request.model_id else site
        for site in sites
    ]


def _dealt(sites: Sequence[Site], spread: Spread, is_all_started: bool) -> list[Site]:
    assert spread.nodes
    each = math.ceil(spread.gpus / spread.nodes)
    result, shares = [_idle_below(1, site) for site in sites], list[Seat]()
    for number, site in enumerate(result):
        if not site.seat.idle_because and (len(shares) < spread.nodes or is_all_started):
            result[number] = site.with_seat(role="ranks", first_rank=len(shares) * each, gpus=each)
            shares.append(result[number].seat)
    return _with_spares(result, shares, is_even=True)


def _packed(sites: Sequence[Site], spread: Spread) -> list[Site]:
    def precedence(number: int) -> tuple[bool, int]:
        return not (spread.starter_holds_a_rank and _is_own(sites[number])), -_offer(sites[number])

    result, shares, rank = [_idle_below(1, site) for site in sites], list[Seat](), 0
    for number in sorted(range(len(sites)), key=precedence):
        if gpus := min(_offer(sites[number]), spread.gpus - rank):
            result[number] = sites[number].with_seat(role="ranks", first_rank=rank, gpus=gpus)
            shares.append(result[number].seat)
            rank += gpus
    return _with_spares(result, shares, is_even=False)


def _with_spares(sites: Sequence[Site], shares: Sequence[Seat], is_even: bool) -> list[Site]:
    """Gives each site that is left over the share that would be hardest for it."""
    hardest: dict[tuple[object, ...], Seat] = {}

    def as_spare(site: Site) -> Site:
        key = (*site.kind, _offer(site))
        if key not in hardest:
            most = math.inf if is_even else max(_offer(site), 1)
            trials = (site.with_seat(first_rank=each.first_rank, gpus=min(each.gpus, most)) for each in shares)
            hardest[key] = min(trials, key=_room).seat
        return site.with_seat(role="spare", first_rank=hardest[key].first_rank, gpus=hardest[key].gpus)

    return [as_spare(site) if shares and site.seat.role == "alone" else site for site in sites]


def _room(site: Site) -> float:
    tightest = site.plan().tightest
    return tightest.spare_bytes if tightest else 0
