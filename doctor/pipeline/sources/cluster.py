"""Judges the nodes of a running Ray cluster, each observed in its own workers' interpreter."""

from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from doctor.engines.registry import engine_named
from doctor.facts import Fix, Request, unanswered
from doctor.facts.base import counted
from doctor.facts.cluster import Node, RankAssignment
from doctor.facts.model import Model
from doctor.facts.network import Network
from doctor.facts.report import Facts, Observations, ReportSet
from doctor.facts.source import Source
from doctor.facts.stack import Stack
from doctor.machines.local.network import network_variables
from doctor.pipeline.judging import validate_ignores, with_plan
from doctor.pipeline.memo import Memo
from doctor.pipeline.observing import observe_weights, target_of
from doctor.pipeline.placement.ranks import Site, assign_ranks
from doctor.pipeline.placement.together import about_the_whole, judged_by_kind
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.ray.node_calls import Visits, lost
from doctor.pipeline.ray.traffic import with_traffic
from doctor.pipeline.sets import set_of
from doctor.pipeline.stages import NOWHERE, judged_from, tries_dry_run
from doctor.plugin import Check
from doctor.progress import Progress
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.redact import redacted
from doctor.runners.ray.cluster import RayCluster, RayNode, Unreachable
from doctor.software.installed.programs import choose_python
from doctor.target import Target

VISITOR = "doctor.pipeline.ray.node_agent"
OBSERVING_SECONDS = 120.0
JOB_SECONDS = 300.0
JOBS_OF_A_DEEPER_STAGE = 4  # a node's dry runs and probes each have a time limit of their own
NO_CACHE = "/nonexistent/llmdoctor"
MAY_DOWNLOAD = "Some nodes have yet to download the model, and whether they can reach the Hub was not tried."
REACH_IT = Fix(
    "Run this on a node, with `auto` or the address that `ray start` printed, or from outside with ray://HOST:10001."
    " A cluster that asks for a token needs RAY_AUTH_MODE and RAY_AUTH_TOKEN here too."
)
HAS_NO_RAY = Fix("Name the interpreter that has the cluster's Ray with --python.")


def judge_cluster(request: Request, host: Target, progress: Progress, secrets: KnownSecrets) -> ReportSet:
    assert request.cluster
    checks = load_checks()
    validate_ignores(request.ignore, checks)
    python = choose_python(request, "ray", engine_named(request.engine).installation.script, host)
    progress.step("joining the cluster")
    try:
        with RayCluster(python, request.cluster, host.env, request.timeout) as cluster:
            sites = _examined(cluster, request, host, progress, checks)
    except Unreachable as trouble:
        fix = HAS_NO_RAY if "No module named 'ray" in str(trouble) else REACH_IT
        summary = f"The cluster at {request.cluster} could not be asked through {python}"
        whole = set_of((), [unanswered(summary, *trouble.args, fix=fix, id="cluster.placement")])
        return redacted(whole, secrets=secrets)
    reports = judged_by_kind(sites, lambda site: judged_from(site.seated_request, site.seen, checks), secrets)
    downloads = any(site.seen.model and site.seen.model.download_bytes for site in sites)
    return set_of(reports, about_the_whole(reports, checks), [MAY_DOWNLOAD] if downloads else [])


def _examined(
    cluster: RayCluster, request: Request, host: Target, progress: Progress, checks: Sequence[Check]
) -> list[Site]:
    nodes = _in_rays_order(cluster.nodes())
    visits = Visits(cluster, {name: node.id for name, node in nodes.items()})
    given = network_variables({**host.env, **(request.launch.env if request.launch else {})})
    sites = [_unseen(name, node, request, given) for name, node in nodes.items()]
    progress.step(f"observing {counted(len(nodes), 'node')}")
    cluster.visit([node.id for node in nodes.values() if node.is_alive], VISITOR)
    sites = assign_ranks(_observed(sites, visits, target_of(request, host)))
    if request.depth != "static":
        progress.step(f"going to depth {request.depth} on each node")
        sites = _deepened(sites, visits, request.timeout or JOB_SECONDS)
    if request.depth == "probe":
        progress.step("sending between the nodes")
        sites = with_traffic(sites, visits, checks)
    return sites


def _in_rays_order(nodes: Sequence[RayNode]) -> dict[str, RayNode]:
    """The engine gives its own node the first ranks, and the others theirs by id. A node that rejoined counts once."""
    living = Counter(node.address for node in nodes if node.is_alive)
    current = sorted(
        (node for node in nodes if node.is_alive or not living[node.address]),
        key=lambda node: (not node.is_own, node.id),
    )
    return {node.address + (f" ({node.id[:6]})" if living[node.address] > 1 else ""): node for node in current}


def _unseen(name: str, listed: RayNode, request: Request, given: dict[str, str]) -> Site:
    node = Node(
        address=listed.address,
        gpus=listed.gpus,
        reserved_gpus=listed.gpus - listed.free_gpus,
        is_alive=listed.is_alive,
        is_own=listed.is_own,
        given_variables=given,
    )
    assignment = RankAssignment(
        name=name,
        source=Source(request.cluster or "", 0),
        offered_gpus=node.offered_gpus(request.assume_idle),
        role="alone" if listed.is_alive else "dead",
        trouble=None if listed.is_alive else lost(name),
    )
    return Site(request, Observations(machine=NOWHERE, stack=Stack(), node=node), assignment)


def _observed(sites: list[Site], visits: Visits, here: Target) -> list[Site]:
    request, memo = sites[0].request, Memo()
    jobs = {
        site.assignment.name: {"step": "observe", "request": request}
        for site in sites
        if not site.assignment.idle_because
    }
    sites, answers = visits.ask(sites, jobs, request.timeout or OBSERVING_SECONDS)
    for number, site in enumerate(sites):
        if (answer := answers.get(site.assignment.name)) and site.seen.node:
            seen = msgspec.convert(answer["seen"], Observations)
            if request.model_id and answer["may_download"] and _is_uncached(seen.model):
                seen = replace(seen, model=_from_the_hub(request, seen.stack, here, memo))
            node = replace(site.seen.node, network=msgspec.convert(answer["network"], Network))
            sites[number] = site._replace(seen=replace(seen, node=node))
    return sites


def _is_uncached(model: Model | None) -> bool:
    models = (model, *model.companions.values()) if model else ()
    lacks_files = any(each.problems and each.checkpoint and each.checkpoint.source == "cache" for each in models)
    return lacks_files or any(each.access and each.access.kind == "not-cached" for each in models)


def _from_the_hub(request: Request, stack: Stack, here: Target, memo: Memo) -> Model:
    """Reads it once for all the nodes, as if into an empty cache, since this machine's own is of no use to them."""
    assert request.model_id
    return observe_weights(request.model_id, request, stack, here.with_variables({"HF_HUB_CACHE": NO_CACHE}), memo)


def _deepened(sites: list[Site], visits: Visits, seconds: float) -> list[Site]:
    jobs = {
        site.assignment.name: {"step": "go deeper", "request": site.seated_request, "seen": site.seen}
        for site in sites
        if not (site.assignment.idle_because or site.assignment.trouble)
        and _has_more_to_do(with_plan(site.seated_request, site.seen))
    }
    sites, answers = visits.ask(sites, jobs, seconds * JOBS_OF_A_DEEPER_STAGE)
    deeper = {name: msgspec.convert(answer["seen"], Observations) for name, answer in answers.items()}
    return [site._replace(seen=deeper.get(site.assignment.name, site.seen)) for site in sites]


def _has_more_to_do(facts: Facts) -> bool:
    return facts.request.depth == "probe" or tries_dry_run(facts)
