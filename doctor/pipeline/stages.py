"""One examination, as deep as it was asked to go and no deeper than makes sense."""

import os
from collections.abc import Sequence
from datetime import datetime, timezone

from msgspec.structs import asdict, replace

import doctor
from doctor.engines import ENGINES
from doctor.facts import DEPTHS, Depth, Facts, Finding, Fix, Observations, Report, Request, unanswered
from doctor.observe.machine import ask_driver, observe_machine
from doctor.observe.model import observe_model
from doctor.observe.stack import choose_python, observe_stack
from doctor.pipeline.judging import fold, run_checks, validate_ignores, verdict_of
from doctor.pipeline.plugins import load_checks, run_observers
from doctor.plugin import Check
from doctor.progress import Progress

UNSEEN_AT = {
    "static": "No kernel was run.",
    "probe": "The real weights were not loaded, so the model's output was not judged.",
}


def examine(request: Request, progress: Progress) -> Report:
    checks = load_checks()
    validate_ignores(request.ignore, checks)
    extra, findings = run_observers(request)
    facts = with_plan(request, replace(_observe(request, progress), extra=extra))
    findings += run_checks(checks, facts, "static")
    if not checks:
        findings.append(unanswered("No checks are installed", fix=Fix("Reinstall llmdoctor."), id="plugin.checks"))
    reached: Depth = "static"
    if request.depth != "static" and _may_go_deeper(findings):
        facts, reached = _go_deeper(facts, checks, findings, progress)
    return _report(facts, checks, findings, reached)


def _observe(request: Request, progress: Progress) -> Observations:
    env = os.environ
    python = choose_python(request.python, ENGINES[request.engine].module, env)
    with ask_driver(env) as driver:
        progress.step("reading the installed packages")
        stack = observe_stack(python, env)
        model = None
        if request.model_id:
            progress.step(f"reading the headers of {request.model_id}")
            model = observe_model(request.model_id, request.revision, stack)
        progress.step("asking the GPU driver")
        return Observations(machine=observe_machine(driver, env, request.timeout), stack=stack, model=model)


def with_plan(request: Request, seen: Observations) -> Facts:
    plan = ENGINES[request.engine].resolve(request, seen.machine, seen.stack, seen.model)
    return Facts(**asdict(seen), request=request, plan=plan)


def _may_go_deeper(findings: Sequence[Finding]) -> bool:
    """A check that crashed is no reason to stop."""
    return not any(finding.blocks or (finding.incomplete and not finding.ignored) for finding in findings)


def _go_deeper(
    facts: Facts, checks: Sequence[Check], findings: list[Finding], progress: Progress
) -> tuple[Facts, Depth]:
    from doctor.probing.kernels import probe_kernels
    from doctor.probing.warmup import warm_up
    from doctor.probing.worker import Worker, torch_devices

    if not torch_devices(facts.plan):  # its absence was ignored
        return facts, "static"
    with Worker(facts.stack.python, {}, progress) as worker:
        facts = replace(facts, probes=probe_kernels(facts, worker))
        findings += run_checks(checks, facts, "probe")
        if facts.request.depth == "probe" or facts.model is None or not _may_go_deeper(findings):
            return facts, "probe"
        warmup = warm_up(facts, facts.model, worker, progress)
    facts = replace(facts, warmup=warmup)
    findings += run_checks(checks, facts, "warmup")
    return facts, "probe" if warmup.failure and warmup.failure.inconclusive else "warmup"


def _report(facts: Facts, checks: Sequence[Check], findings: list[Finding], reached: Depth) -> Report:
    folded, root_cause = fold(findings, checks)
    verdict = verdict_of(folded)
    if verdict != "fail" and DEPTHS.index(reached) < DEPTHS.index(facts.request.depth):
        verdict = "incomplete"
    unseen = [text for depth, text in UNSEEN_AT.items() if DEPTHS.index(depth) >= DEPTHS.index(reached)]
    if facts.model is None:
        unseen = [*unseen[:-1], "No model was named, so only the machine and the stack were judged."]
    return Report(
        tool_version=doctor.__version__,
        created_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        verdict=verdict,
        depth_requested=facts.request.depth,
        depth_reached=reached,
        root_cause=root_cause,
        findings=tuple(folded),
        not_checked=(*facts.plan.not_checked, *(facts.warmup.not_checked if facts.warmup else ()), *unseen),
        request=facts.request,
        plan=facts.plan,
        memory=facts.plan.tightest,
        warmup=facts.warmup,
        facts=Observations(**{name: getattr(facts, name) for name in Observations.__struct_fields__}),
    )
