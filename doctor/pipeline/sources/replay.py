"""Judges a report's facts again, as they are or with other settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.config.settings import flag_of
from doctor.config.values import by_main_name, tidied
from doctor.engines.registry import command_builder_for, engine_named
from doctor.errors import UsageError
from doctor.facts import Facts, Finding, Fix, Report, ReportSet, Request, unanswered
from doctor.facts.machine import Machine
from doctor.facts.report import RecordedVerdict
from doctor.machines.named import with_fleet_apart
from doctor.machines.what_if import with_driver
from doctor.pipeline.judging import as_ignored, run_checks, validate_ignores, verdict_of, with_plan
from doctor.pipeline.observing import as_launched, named_machine
from doctor.pipeline.placement.neighbours import sharing_machines
from doctor.pipeline.placement.ranks import reassign_ranks
from doctor.pipeline.placement.together import about_the_whole
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.reporting import report_of
from doctor.pipeline.request import validated
from doctor.pipeline.sets import WORST_FIRST, set_of
from doctor.pipeline.sources.replayed_plugins import of_absent_plugins
from doctor.pipeline.stages import depth_without_running, may_go_deeper, static_findings
from doctor.plugin import Check
from doctor.report.documents import read_report_or_set
from doctor.report.redaction.known_secrets import KnownSecrets
from doctor.report.redaction.redact import redacted
from doctor.runners.dry_run.key import key_of

FIXED = ("model_id", "revision", "python", "image", "cluster", "url", "api_key_env", "repeat", "prompt", "expect")
# What decides which code runs. The rest of a plan is estimates and wording.
DECISIVE_IN_PLAN = (
    "engine",
    "engine_version",
    "device",
    "gpus",
    "dtype",
    "quantization",
    "attention",
    "kv_cache_dtype",
    "max_total_tokens",
    "max_input_tokens",
    "batch_size",
    "tensor_parallel",
)
DECISIVE_IN_REQUEST = ("gpu_memory_utilization", "trust_remote_code")


def replay(path: Path, settings: Mapping[str, Any], secrets: KnownSecrets) -> Report | ReportSet:
    old = read_report_or_set(path)
    members = old.reports if isinstance(old, ReportSet) else (old,)
    given = _for_one_machine(by_main_name(settings))
    reports = sharing_machines(_each_again([_with_current_terms(each) for each in members], given))
    labelled = [
        redacted(_labelled(report, before), Request(assignment=report.request.assignment), secrets=secrets)
        for report, before in zip(reports, members, strict=True)
    ]
    if not isinstance(old, ReportSet):
        return labelled[0]
    checks = load_checks()
    of_the_whole = [*about_the_whole(labelled, checks), *of_absent_plugins(old.findings, checks)]
    return set_of(labelled, of_the_whole if labelled else old.findings, old.not_checked)


def _labelled(report: Report, old: Report) -> Report:
    """Adds what only the old report knows: when it was made, its verdict, and what its plugins found."""
    checks = load_checks()
    carried = [as_ignored(each, report.request) for each in of_absent_plugins(old.findings, checks)]
    findings = (*report.findings, *carried)
    verdicts = (report.verdict, verdict_of(findings))
    recorded = RecordedVerdict(verdict=old.verdict, root_cause=old.root_cause, tool_version=old.tool_version)
    return replace(
        report,
        findings=findings,
        verdict=min(verdicts, key=WORST_FIRST.index),
        to_ask_engine=report.to_ask_engine and "run a deeper check on that machine",
        replay_of=old.replay_of or old.created_at,
        recorded=old.recorded or recorded,
    )


def _for_one_machine(given: dict[str, Any]) -> dict[str, Any]:
    fleet, given, _ = with_fleet_apart(given, {})
    if fleet:
        raise UsageError("--replay takes one machine, for every server of the report. Check a fleet anew.")
    return given


def _each_again(members: Sequence[Report], given: Mapping[str, Any]) -> list[Report]:
    checks, requests = load_checks(), [_request(each.request, given) for each in members]
    if given and any(request.assignment for request in requests):
        if given.keys() & {"machine", "gpu"}:
            raise UsageError("This report is of several machines, and --replay cannot put one in the place of all.")
        requests = reassign_ranks(requests, members)
    return [_judged_again(old, request, given, checks) for old, request in zip(members, requests, strict=True)]


def _judged_again(old: Report, request: Request, given: Mapping[str, Any], checks: list[Check]) -> Report:
    recorded_ids = {finding.id for finding in old.findings}
    added = (each for each in request.ignore if each not in old.request.ignore)
    validate_ignores((each for each in added if each.partition(":")[0] not in recorded_ids), checks)
    seen = replace(old.facts, machine=_machine(old.facts.machine, request, given))
    before = replace(with_plan(old.request, old.facts), warmup=old.warmup)
    facts = with_plan(request, seen)
    if seen == old.facts and _runs_the_same(facts, before):
        is_untouched = request == replace(old.request, depth=request.depth)
        depth = old.depth_requested if is_untouched else old.depth_reached
        facts = replace(facts, warmup=old.warmup, request=replace(request, depth=depth))
        findings = static_findings(facts, checks) + _deeper_findings(facts, checks)
        return report_of(facts, checks, findings, old.depth_reached)
    findings = static_findings(facts, checks)
    if may_go_deeper(findings):
        earlier = replace(before, request=request)
        refusals = run_checks(checks, earlier, "dry-run") if depth_without_running(facts) == "static" else []
        findings += [_not_retested(each) for each in (*refusals, *_deeper_findings(earlier, checks)) if each.blocks]
    return report_of(replace(facts, probes=None), checks, findings, depth_without_running(facts))


def _with_current_terms(report: Report) -> Report:
    """The request's own dry run stays its own, though another machine or release may word the key differently."""
    key = key_of(with_plan(report.request, replace(report.facts, dry_runs=()))) if report.facts.dry_runs else None
    runs = tuple(run if run.of_a_fix else replace(run, key=key) for run in report.facts.dry_runs)
    return replace(report, facts=replace(report.facts, dry_runs=runs))


def _runs_the_same(now: Facts, before: Facts) -> bool:
    same_plan = all(getattr(now.plan, name) == getattr(before.plan, name) for name in DECISIVE_IN_PLAN)
    return (
        same_plan
        and now.dry_run == before.dry_run
        and all(getattr(now.request, name) == getattr(before.request, name) for name in DECISIVE_IN_REQUEST)
    )


def _machine(recorded: Machine, request: Request, given: Mapping[str, Any]) -> Machine:
    machine = recorded
    if given.keys() & {"machine", "gpu"} and (named := named_machine(request)):
        machine = as_launched(_with_gpus_of(named, recorded) if request.gpu else named, request)
    return with_driver(machine, request.driver) if "driver" in given else machine


def _with_gpus_of(named: Machine, recorded: Machine) -> Machine:
    """Puts other GPUs in the same machine, unless the old ones or the new come with a CPU and RAM of their own."""
    is_built_in = named.cpu.arch != "x86_64" or any(gpu.unified for gpu in (*named.gpus, *recorded.gpus))
    host = named if is_built_in else recorded
    driver = recorded.nvidia if recorded.nvidia.has_libcuda and named.nvidia.has_libcuda else named.nvidia
    amd = replace(named.amd, version=recorded.amd.version) if named.amd.is_loaded else named.amd
    return replace(
        host, gpus=named.gpus, masks={}, origin="what-if", nvidia=driver, amd=amd, assumptions=named.assumptions
    )


def _request(old: Request, settings: Mapping[str, Any]) -> Request:
    engine = engine_named(str(settings.get("engine", old.engine)))
    given = tidied(settings, engine.command_line.settings)
    _require_recorded(old, given)
    if engine.name != old.engine:
        old = replace(old, engine=engine.name, engine_version=None, launch=None, options={}, companions=())
    if given.keys() & {"machine", "gpu"}:
        given = {"machine": None, "gpu": None, "assume_idle": True} | given
    given["ignore"] = [*old.ignore, *given.get("ignore", ())]
    driver = given.pop("driver", None if given.get("machine") else old.driver)  # here, it needs no --gpu
    # The recorded address may be redacted, and is never asked.
    unasked = {"depth": "static", "driver": None, "url": None, "api_key_env": None, "prompt": (), "expect": ()}
    checked = validated(msgspec.to_builtins(old) | given | unasked)
    changes = {name: getattr(checked, name) for name in given if name not in FIXED}
    if old.url and (checked.machine or checked.gpu):
        raise UsageError("This report is of a running server, whose hardware was not judged.")
    return replace(command_builder_for(old).changed(changes), depth="warmup" if old.url else "static", driver=driver)


def _require_recorded(old: Request, given: Mapping[str, Any]) -> None:
    for name in FIXED:
        if name in given and given[name] != getattr(old, name):
            raise UsageError(f"--replay cannot change {flag_of(name)}: the report holds no facts about another.")
    if given.get("depth", "static") != "static":
        raise UsageError("--replay runs nothing, so it works at depth static only.")


def _deeper_findings(facts: Facts, checks: list[Check]) -> list[Finding]:
    probed = run_checks(checks, facts, "probe") if facts.probes else []
    return probed + (run_checks(checks, facts, "warmup") if facts.warmup else [])


def _not_retested(failure: Finding) -> Finding:
    fix = Fix("Run the check with these settings on that machine.")
    return unanswered(f"Not retested: {failure.summary}", fix=fix, id=failure.id, subject=failure.subject)
