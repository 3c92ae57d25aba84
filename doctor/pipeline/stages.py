"""One examination, as deep as it was asked to go and no deeper than makes sense."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.facts import Finding, Fix, Request, skipped, unanswered
from doctor.facts.base import Depth
from doctor.facts.machine import Cpu, Machine, Ram
from doctor.facts.report import Facts, Observations, Report
from doctor.facts.runs import Warmup
from doctor.facts.stack import Stack
from doctor.pipeline.fixes.search import with_fixes
from doctor.pipeline.judging import as_ignored, fold, run_checks, validate_ignores, with_plan
from doctor.pipeline.memo import Memo
from doctor.pipeline.observing import observe, target_of, with_image
from doctor.pipeline.plugins import load_checks, run_observers
from doctor.pipeline.reporting import report_of
from doctor.plugin import Check
from doctor.progress import Progress
from doctor.runners.activation import activated
from doctor.target import Target

NOWHERE = Machine(os="", cpu=Cpu(arch="", name=""), ram=Ram(total_bytes=0, available_bytes=0), origin="what-if")
RUNTIME_FIX = Fix("Install or repair podman or Docker, with its support for GPUs, or settle for --depth static.")
GIVE_THE_VALUE = Fix("Put the value in the files, or give a variable with --env NAME=VALUE. A file sees none of yours.")
MEND_THE_FILE = Fix(
    "Mend the file if it is wrong. If it is right, give any variable that it lacks with --env NAME=VALUE, or the"
    " server's own command after --."
)


def examine(
    request: Request, host: Target, progress: Progress, memo: Memo | None = None, seen: Observations | None = None
) -> Report:
    """`seen` is what `observed` gave, where that was needed earlier."""
    memo = memo or Memo()
    checks, target = memo.once("checks", load_checks), target_of(request, host)
    validate_ignores(request.ignore, checks)
    if request.url:
        return _examine_server(request, checks, target, progress)
    if request.definition and request.definition.unjudged_because:
        return judged_from(request, Observations(machine=NOWHERE, stack=Stack()), checks)
    target, _ = with_image(request, target, progress, memo, seen.machine if seen else None)
    facts = with_plan(request, seen or observed(request, host, progress, memo))
    target = activated(target, request, facts.stack.python)
    findings = static_findings(facts, checks)
    if tries_dry_run(facts):
        from doctor.pipeline.dry_running import with_dry_runs

        facts = with_dry_runs(facts, findings, checks, target, progress)
        findings = static_findings(facts, checks) if facts.dry_runs else findings
    reached = depth_without_running(facts)
    if request.depth in ("probe", "warmup") and may_go_deeper(findings):
        facts, reached = _go_deeper(facts, checks, findings, target, progress)
    return report_of(facts, checks, findings, reached)


def observed(
    request: Request, host: Target, progress: Progress, memo: Memo, machine: Machine | None = None
) -> Observations:
    """`machine` takes the place of the one that the request names."""
    target, image = with_image(request, target_of(request, host), progress, memo, machine)
    extra, crashes = run_observers(request, target)
    return replace(observe(request, target, progress, memo, image, machine), extra=extra, observer_crashes=crashes)


def judged_from(request: Request, seen: Observations, checks: Sequence[Check]) -> Report:
    """Judges what was already observed, and runs nothing."""
    facts = with_plan(request, seen)
    findings = static_findings(facts, checks)
    if facts.probes:
        return report_of(facts, checks, findings + run_checks(checks, facts, "probe"), "probe")
    return report_of(facts, checks, findings, depth_without_running(facts))


def tries_dry_run(facts: Facts) -> bool:
    request = facts.request
    if request.depth == "static" or (request.definition and request.definition.stays_static_because):
        return False
    return facts.plan.engine_installed or not request.depth_is_default


def depth_without_running(facts: Facts) -> Depth:
    return "dry-run" if facts.dry_run and facts.dry_run.outcome != "unknown" else "static"


def static_findings(facts: Facts, checks: Sequence[Check], seeks_fixes: bool = True) -> list[Finding]:
    findings = [
        Finding(id=f"plugin.{name}", status="error", summary=why) for name, why in facts.observer_crashes.items()
    ]
    if not checks:
        return [unanswered("No checks are installed", fix=Fix("Reinstall llmdoctor."), id="plugin.checks")]
    if facts.request.url:
        return []
    if (definition := facts.request.definition) and definition.unjudged_because:
        fix = GIVE_THE_VALUE if definition.lacks_a_value else MEND_THE_FILE
        return [unanswered(definition.unjudged_because, fix=fix, id="engine.flags")]
    assignment = facts.request.assignment
    if assignment and assignment.idle_because and not assignment.trouble:
        return [skipped(assignment.idle_because, id="cluster.placement", subject=assignment.name)]
    findings += [as_ignored(assignment.trouble, facts.request)] if assignment and assignment.trouble else []
    if not facts.machine.is_seen:
        return findings
    findings += run_checks(checks, facts, "static")
    _, cause = fold(findings, checks)
    return with_fixes(findings, cause, facts, checks) if seeks_fixes else findings


def may_go_deeper(findings: Sequence[Finding]) -> bool:
    """A check that crashed is no reason to stop."""
    return not any(finding.blocks or (finding.incomplete and not finding.ignored) for finding in findings)


def _examine_server(request: Request, checks: Sequence[Check], target: Target, progress: Progress) -> Report:
    """A running server is judged by its answers alone: this machine is not its machine."""
    from doctor.runners.server.running import question_running_server

    facts = with_plan(request, Observations(machine=NOWHERE, stack=Stack()))
    facts = replace(facts, warmup=question_running_server(request, target, progress))
    return report_of(facts, checks, static_findings(facts, checks) + run_checks(checks, facts, "warmup"), "warmup")


def _go_deeper(
    facts: Facts, checks: Sequence[Check], findings: list[Finding], target: Target, progress: Progress
) -> tuple[Facts, Depth]:
    from doctor.pipeline.fixes.trials import run_trials
    from doctor.runners.containers import CannotRun, inside_with_gpus
    from doctor.runners.kernels.probes import probe_kernels
    from doctor.runners.warmup import warm_up
    from doctor.runners.worker import Worker, torch_devices

    if not torch_devices(facts.plan) or not facts.plan.engine_installed:  # their absence was ignored
        return facts, depth_without_running(facts)
    try:
        inside = inside_with_gpus(facts, target)
    except CannotRun as trouble:
        findings.append(unanswered("The image could not be run", str(trouble), fix=RUNTIME_FIX, id="warmup.run"))
        return facts, depth_without_running(facts)
    with Worker(facts.stack.python, target.env, progress, inside) as worker:
        facts = replace(facts, probes=probe_kernels(facts, worker))
        findings += run_checks(checks, facts, "probe")
        if facts.request.depth == "probe" or facts.model is None or not may_go_deeper(findings):
            return facts, "probe"
        model = facts.model

        def again(variant: Facts) -> Warmup:
            worker.retire()  # it still holds the last model's memory
            return warm_up(variant, model, worker, target, progress)

        warmup = warm_up(facts, model, worker, target, progress)
        facts = replace(facts, warmup=warmup)
        trials = tuple(run_trials(facts, run_checks(checks, facts, "warmup"), checks, again))
    facts = replace(facts, warmup=replace(warmup, trials=trials))
    findings += run_checks(checks, facts, "warmup")
    return facts, "probe" if warmup.failure and warmup.failure.inconclusive else "warmup"
