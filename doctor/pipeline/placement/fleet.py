"""Observes one workload on each machine of a fleet."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.facts import Request
from doctor.facts.cluster import RankAssignment
from doctor.machines.host import Host, representatives
from doctor.pipeline.deployment import Deployment
from doctor.pipeline.observing import observe
from doctor.pipeline.session import Session


def on_each(request: Request, hosts: Sequence[Host], session: Session) -> list[Deployment]:
    """Gives a deployment for each host, with no ranks yet. Hosts that differ in nothing that is judged share one."""

    def observe_on(host: Host, quietly: bool) -> Deployment:
        there = replace(request, gpu=host.gpu, machine=None if host.gpu else host.source.file)
        return observe(there, session, host.machine, quietly=quietly)

    model = observe_on(hosts[0], quietly=False).seen.model
    alike = representatives(hosts, model.download_bytes if model else 0, repr(request.launch))
    distinct = {each.name: each for each in alike}
    kinds = {name: observe_on(each, quietly=True) for name, each in distinct.items()}
    return [
        kinds[kind.name].placed(RankAssignment(name=each.name, source=each.source, offered_gpus=each.gpus))
        for each, kind in zip(hosts, alike, strict=True)
    ]
