"""Where the servers of a deploy file would run: the pods that serve together, and the nodes that each may land on."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Fix, Request, failed
from doctor.facts.base import counted
from doctor.facts.cluster import RankAssignment
from doctor.facts.machine import Machine
from doctor.facts.report import Observations
from doctor.facts.stack import Stack
from doctor.machines.host import Host
from doctor.machines.what_if import what_if_machine
from doctor.pipeline.placement.ranks import Site, assign_ranks
from doctor.pipeline.sources.fleet import Surveyor
from doctor.pipeline.stages import NOWHERE, observed
from doctor.report.documents import read_machine
from doctor.workloads.deploy_file import Server

MAX_REASONS = 6
MAKE_IT_LAND = Fix("Correct its selectors, tolerations or number of GPUs, or add a node that suits them.")


class Command(NamedTuple):
    """One command of a deploy."""

    server: Server
    request: Request
    fleet: Sequence[Host] = ()  # the machines that it may land on, where the call names several

    @property
    def pod_group(self) -> str | None:
        """Gives None for one that cannot be judged, too."""
        definition = self.request.definition
        return definition.pod_group if definition and not definition.unjudged_because else None

    @property
    def is_on_several(self) -> bool:
        definition = self.request.definition
        return bool(self.fleet or self.server.pods) and not (definition and definition.unjudged_because)


def selects_other_cards(server: Server, settings: Mapping[str, Any], fleet: Sequence[Host]) -> bool:
    """Tells whether the file rules out all the hardware that the call names. A real fleet is what there is."""
    gpu, snapshot = settings.get("gpu"), settings.get("machine")
    if not server.cards or not (gpu or snapshot) or any(host.gpu is None for host in fleet):
        return False
    container = server.workload.container
    asked = int(container.gpus) if container and container.gpus and container.gpus.isdigit() else 0
    if all(int(card.partition("x")[0]) < asked for card in server.cards):  # its type of node has too few
        return True
    if fleet:
        machines = [host.machine for host in fleet]
    else:
        machines = [what_if_machine(str(gpu), None) if gpu else read_machine(Path(str(snapshot)))]
    return all(each.gpus and not any(_is_one_of(card, each) for card in server.cards) for each in machines)


def without_broken_groups(commands: Sequence[Command]) -> list[Command]:
    """A command whose partner could not be read, or selects other cards, is judged for its own machine alone."""
    sizes = Counter(each.pod_group for each in commands)
    return [
        each._replace(server=dataclasses.replace(each.server, pods=()))
        if each.pod_group and sizes[each.pod_group] < 2
        else each
        for each in commands
    ]


def pod_groups_of(commands: Sequence[Command]) -> list[list[Command]]:
    """Groups the commands that are one deploy."""
    pod_groups: dict[object, list[Command]] = {}
    for number, each in enumerate(commands):
        pod_groups.setdefault(each.pod_group or number, []).append(each)
    return list(pod_groups.values())


def sites_of(pod_group: Sequence[Command], surveyor: Surveyor) -> list[Site]:
    """With no fleet, every pod gets a machine like the one that its request names."""
    pods, fleet = list(_pods(pod_group)), pod_group[0].fleet
    if not fleet:
        return _assign_to_pods([_pod_site(*pod, surveyor) for pod in pods], pod_group)
    landings = {id(request): _landings(server, request, fleet, surveyor) for server, request, _ in pods}
    if homeless := [Command(server, request) for server, request, _ in pods if not landings[id(request)]]:
        return [_homeless(homeless[0], fleet)]
    if len(pods) == 1:
        return landings[id(pods[0][1])]
    homes = list(_homes(pods, landings))
    sites = [landing.with_assignment(offered_gpus=gpus) for landing, gpus in homes]
    return _with_other_landings(_assign_to_pods(sites, pod_group), [landings[id(pod[1])] for pod in pods])


def _pods(pod_group: Sequence[Command]) -> Iterator[tuple[Server, Request, int]]:
    """Yields each pod with its GPUs. Alike ones share a request."""
    for server, request, _ in pod_group:
        with_count = {gpus: _given(request, gpus) for gpus in set(server.pods)}
        yield from ((server, with_count[gpus], gpus) for gpus in server.pods)
        if not server.pods:
            yield server, request, 0


def _given(request: Request, gpus: int) -> Request:
    launch, container = request.launch, request.container
    if launch and container and container.runtime == "kubernetes":
        return replace(request, launch=replace(launch, container=replace(container, gpus=str(gpus))))
    return request


def _pod_site(server: Server, request: Request, gpus: int, surveyor: Surveyor) -> Site:
    seen = surveyor.memo.once(
        ("pod", request.definition and request.definition.source, request.definition and request.definition.name, gpus),
        lambda: observed(request, surveyor.host, surveyor.progress, surveyor.memo),
    )
    return Site(request, seen, RankAssignment(name="", source=server.definition.source, offered_gpus=gpus))


def _assign_to_pods(pods: list[Site], pod_group: Sequence[Command]) -> list[Site]:
    """Pods that only lend their GPUs, and are not needed, are left out."""
    is_kubernetes = pod_group[0].server.definition.form == "kubernetes"
    unit = "pod" if is_kubernetes else "node"
    named = [site.with_assignment(name=site.assignment.name or f"{unit} {number}") for number, site in enumerate(pods)]
    sites = [site for site in assign_ranks(named, is_all_started=is_kubernetes) if site.assignment.role != "spare"]
    if any(site.assignment.first_rank is not None for site in sites):
        return sites
    alone = {site.request.definition and site.request.definition.name: site for site in sorted(sites, key=_offer)}
    return list(alone.values())


def _offer(site: Site) -> int:
    return site.assignment.offered_gpus


def _homes(pods: list[tuple[Server, Request, int]], landings: dict[int, list[Site]]) -> Iterator[tuple[Site, int]]:
    """Yields a node for each pod, for as long as there is one with GPUs left."""
    taken: Counter[str] = Counter()
    for _, request, gpus in pods:
        free = (
            site for site in landings[id(request)] if taken[site.assignment.name] + gpus <= site.assignment.offered_gpus
        )
        if home := next(free, None):
            taken[home.assignment.name] += gpus
            yield home, gpus


def _with_other_landings(placed: list[Site], landings: list[list[Site]]) -> list[Site]:
    """Judges each pod's share on every further node that it may land on."""
    sites = list(placed)
    for site in placed:
        own = next(each for each in landings if any(other.request is site.request for other in each))
        share = {"first_rank": site.assignment.first_rank, "gpus": site.assignment.gpus, "role": "spare"}
        used = {each.assignment.name for each in placed if each.assignment.first_rank is not None} | {
            site.assignment.name
        }
        sites += [other.with_assignment(**share) for other in own if other.assignment.name not in used]
    return sites


def _landings(server: Server, request: Request, fleet: Sequence[Host], surveyor: Surveyor) -> list[Site]:
    resource = server.scheduling.resource if server.scheduling else ""
    hosts = [host.offering(resource) for host in fleet if _objection(server, request, host) is None]
    return surveyor.sites(request, hosts) if hosts else []


def _objection(server: Server, request: Request, host: Host) -> str | None:
    """Says why the scheduler would pass over that machine, as the end of a sentence about it."""
    if host.is_closed:
        return "is cordoned or not ready"
    if not server.is_scheduled:
        return "has no GPU" if host.has_no_gpus and request.device != "cpu" else None
    scheduling, offered = server.scheduling, host.gpus
    if scheduling and host.labels is not None:
        if objection := scheduling.objection_to(host.labels, host.taints):
            return objection
        if scheduling.resource:
            offered = len(host.resources[scheduling.resource].gpus) if scheduling.resource in host.resources else 0
    elif server.cards and host.machine.gpus and not any(_is_one_of(card, host.machine) for card in server.cards):
        return "has another card than the file selects"
    # A snapshot with no usable GPU is judged, since its driver is what must be shown.
    is_short = offered < _gpus_asked(request) and bool(offered or host.labels is not None)
    return f"offers too few of {(scheduling and scheduling.resource) or 'the GPUs'}" if is_short else None


def _gpus_asked(request: Request) -> int:
    allocation, container = request.launch and request.launch.allocation, request.container
    if allocation and allocation.gpus:
        return allocation.gpus
    return int(container.gpus) if container and container.gpus and container.gpus.isdigit() else 0


def _is_one_of(card: str, machine: Machine) -> bool:
    """A snapshot has no labels, so its cards are compared by their generation and size."""
    try:
        wanted = what_if_machine(card, None).gpus[0]
    except UsageError:
        return True
    alike = (gpu for gpu in machine.gpus if gpu.architecture == wanted.architecture)
    return any(abs(gpu.total_bytes - wanted.total_bytes) < wanted.total_bytes / 10 for gpu in alike)


def _homeless(command: Command, fleet: Sequence[Host]) -> Site:
    reasons = Counter(_objection(command.server, command.request, host) for host in fleet)
    evidence = (f"{counted(count, 'node')}: each {reason}." for reason, count in reasons.most_common(MAX_REASONS))
    trouble = failed("There is no node that it can land on", *evidence, fix=MAKE_IT_LAND, id="cluster.placement")
    assignment = RankAssignment(name="no node", source=command.server.definition.source, trouble=trouble)
    return Site(command.request, Observations(machine=NOWHERE, stack=Stack()), assignment)
