"""Judges a report's facts again, as they are or with other settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.errors import UsageError
from doctor.facts import Facts, Finding, Fix, Report, Request, unanswered
from doctor.launch.spelling import own_flag
from doctor.pipeline.judging import run_checks, validate_ignores, with_plan
from doctor.pipeline.observing import as_launched, named_machine
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.remedies import changed
from doctor.pipeline.settings import tidied, validated
from doctor.pipeline.stages import may_go_deeper, report_of, static_findings
from doctor.pipeline.what_if import driver_named
from doctor.plugin import Check
from doctor.report.documents import read_report

FIXED = ("model_id", "revision", "python", "url", "api_key_env", "repeat")
# What decides which code runs. The rest of a plan is estimates and wording.
DECISIVE = (
    *("engine", "engine_version", "device", "gpus", "dtype", "quantization", "attention", "kv_cache_dtype"),
    *("max_total_tokens", "max_input_tokens", "batch_size", "tensor_parallel"),
)


def replay(path: Path, settings: Mapping[str, Any]) -> Report:
    old, checks = read_report(path), load_checks()
    request = _request(old, settings)
    validate_ignores(request.ignore, checks)
    seen = old.facts
    if (settings.get("machine") or settings.get("gpu")) and (machine := named_machine(request)):
        if request.gpu:  # other GPUs, in the same machine
            has_driver = seen.machine.nvidia.has_libcuda
            machine = replace(
                seen.machine,
                gpus=machine.gpus,
                masks={},
                origin="what-if",
                nvidia=(seen.machine if has_driver else machine).nvidia,
            )
        seen = replace(seen, machine=as_launched(machine, request))
    if settings.get("driver"):
        seen = replace(seen, machine=replace(seen.machine, nvidia=driver_named(request.driver)))
    before = replace(with_plan(old.request, old.facts), warmup=old.warmup)
    facts = with_plan(request, seen)
    findings = static_findings(facts, checks)
    same_plan = all(getattr(facts.plan, name) == getattr(before.plan, name) for name in DECISIVE)
    same_request = all(
        getattr(request, name) == getattr(old.request, name) for name in ("gpu_memory_utilization", "trust_remote_code")
    )
    if same_plan and same_request and seen == old.facts:
        facts = replace(facts, warmup=old.warmup)
        is_untouched = request == replace(old.request, depth=request.depth)
        facts = replace(
            facts, request=replace(request, depth=old.depth_requested if is_untouched else old.depth_reached)
        )
        return report_of(facts, checks, findings + _deeper_findings(facts, checks), old.depth_reached)
    if may_go_deeper(findings):
        failures = [each for each in _deeper_findings(replace(before, request=request), checks) if each.blocks]
        findings += map(_not_retested, failures)
    return report_of(replace(facts, probes=None), checks, findings, "static")


def _request(old: Report, settings: Mapping[str, Any]) -> Request:
    engine = tidied({"engine": settings.get("engine")}, old.request.engine).get("engine", old.request.engine)
    given = tidied(settings, engine)
    for name in FIXED:
        if name in given and given[name] != getattr(old.request, name):
            raise UsageError(f"--replay cannot change {own_flag(name)}: the report holds no facts about another.")
    if given.pop("depth", "static") != "static":
        raise UsageError("--replay runs nothing, so it works at depth static only.")
    base = old.request
    if engine != base.engine:
        base = replace(base, engine=engine, engine_version=None, launch=None, options={}, companions=())
    if given.keys() & {"machine", "gpu"}:
        given = {"machine": None, "gpu": None, "assume_idle": True} | given
    given["ignore"] = [*base.ignore, *given.get("ignore", ())]
    driver = given.pop("driver", None if given.get("machine") else base.driver)  # here, it needs no --gpu
    fixed = {"depth": "warmup" if base.url else "static", "driver": None, "url": base.url and "http://recorded"}
    checked = validated(msgspec.to_builtins(base) | given | fixed)
    return replace(
        changed(base, {name: getattr(checked, name) for name in given.keys() - set(FIXED)}),
        depth=checked.depth,
        driver=driver,
    )


def _deeper_findings(facts: Facts, checks: list[Check]) -> list[Finding]:
    probed = run_checks(checks, facts, "probe") if facts.probes else []
    return probed + (run_checks(checks, facts, "warmup") if facts.warmup else [])


def _not_retested(failure: Finding) -> Finding:
    fix = Fix("Run the check with these settings on that machine.")
    return unanswered(f"Not retested: {failure.summary}", fix=fix, id=failure.id, subject=failure.subject)
