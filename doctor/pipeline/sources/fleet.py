"""Judges one deploy for each machine of a fleet, or across them where it needs several."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Request
from doctor.facts.base import counted, some_of
from doctor.facts.cluster import RankAssignment
from doctor.facts.report import Observations, Report, ReportSet
from doctor.machines.host import Host, representatives
from doctor.pipeline.memo import Memo
from doctor.pipeline.placement.ranks import Site, assign_ranks
from doctor.pipeline.placement.together import about_the_whole, judged_by_kind
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.sets import set_of
from doctor.pipeline.stages import examine, observed
from doctor.progress import Progress, Quiet
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.target import Target


@dataclass(frozen=True)
class Surveyor:
    """Observes the software and the model once, however many machines they are put on."""

    host: Target
    progress: Progress
    memo: Memo

    def sites(self, request: Request, hosts: Sequence[Host]) -> list[Site]:
        model = self._seen_on(request, hosts[0], self.progress)[1].model
        alike = representatives(hosts, model.download_bytes if model else 0, repr(request.launch))
        distinct = {each.name: each for each in alike}
        kinds = {name: self._seen_on(request, each, Quiet(self.progress)) for name, each in distinct.items()}
        return [
            Site(*kinds[kind.name], RankAssignment(name=each.name, source=each.source, offered_gpus=each.gpus))
            for each, kind in zip(hosts, alike, strict=True)
        ]

    def _seen_on(self, request: Request, machine: Host, progress: Progress) -> tuple[Request, Observations]:
        there = replace(request, gpu=machine.gpu, machine=None if machine.gpu else machine.source.file)
        return there, observed(there, self.host, progress, self.memo, machine.machine)

    def judge(self, site: Site) -> Report:
        return examine(site.seated_request, self.host, self.progress, self.memo, site.seen)

    def judge_again(self, request: Request, seen: Observations) -> Report:
        """Judges a server on a changed machine, and asks the engine anew."""
        return examine(request, self.host, self.progress, self.memo, replace(seen, dry_runs=(), probes=None))


def judge_fleet(
    request: Request, hosts: Sequence[Host], host: Target, progress: Progress, secrets: KnownSecrets
) -> ReportSet:
    hosts, notes = _open_ones(hosts, wants_gpus=request.device != "cpu")
    surveyor = Surveyor(host, progress, Memo())
    reports = judged_by_kind(assign_ranks(surveyor.sites(request, hosts)), surveyor.judge, secrets)
    return set_of(reports, about_the_whole(reports, load_checks()), notes)


def _open_ones(hosts: Sequence[Host], wants_gpus: bool) -> tuple[list[Host], list[str]]:
    """Leaves out the nodes of Kubernetes that would be given no server, and says which."""
    closed = [each.name for each in hosts if each.is_closed]
    kept = [each for each in hosts if not each.is_closed]
    if not kept:
        raise UsageError("--machine: every node is cordoned or not ready.")
    with_gpus = [each for each in kept if not each.has_no_gpus] if wants_gpus else []
    notes = [f"Cordoned or not ready, and so left out: {some_of(closed)}."] if closed else []
    if 0 < len(with_gpus) < len(kept):
        notes.append(f"Without a GPU, and so left out: {counted(len(kept) - len(with_gpus), 'node')}.")
    return with_gpus or kept, notes
