"""One examination, as deep as it was asked to go and no deeper than makes sense."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.facts import (
    DEPTHS,
    Cpu,
    Depth,
    Facts,
    Finding,
    Fix,
    Machine,
    Observations,
    Ram,
    Report,
    Request,
    Stack,
    Warmup,
    unanswered,
)
from doctor.pipeline.judging import fold, run_checks, validate_ignores, verdict_of, with_plan
from doctor.pipeline.observing import observe, target_of
from doctor.pipeline.plugins import load_checks, run_observers
from doctor.pipeline.remedies import with_remedies
from doctor.plugin import Check
from doctor.progress import Progress
from doctor.report.documents import stamp
from doctor.target import Target

UNSEEN_AT = {
    "static": "No kernel was run.",
    "probe": "The real weights were not loaded, so the model's output was not judged.",
}


def examine(request: Request, host: Target, progress: Progress) -> Report:
    checks, target = load_checks(), target_of(request, host)
    validate_ignores(request.ignore, checks)
    if request.url:
        return _examine_server(request, checks, target, progress)
    extra, crashes = run_observers(request, target)
    facts = with_plan(request, replace(observe(request, target, progress), extra=extra, observer_crashes=crashes))
    findings = static_findings(facts, checks)
    reached: Depth = "static"
    if request.depth != "static" and may_go_deeper(findings):
        facts, reached = _go_deeper(facts, checks, findings, target, progress)
    return report_of(facts, checks, findings, reached)


def static_findings(facts: Facts, checks: Sequence[Check]) -> list[Finding]:
    findings = [
        Finding(id=f"plugin.{name}", status="error", summary=why) for name, why in facts.observer_crashes.items()
    ]
    if not checks:
        return [unanswered("No checks are installed", fix=Fix("Reinstall llmdoctor."), id="plugin.checks")]
    if facts.request.url:
        return []
    findings += run_checks(checks, facts, "static")
    return with_remedies(facts, findings, checks, fold(findings, checks)[1])


def may_go_deeper(findings: Sequence[Finding]) -> bool:
    """A check that crashed is no reason to stop."""
    return not any(finding.blocks or (finding.incomplete and not finding.ignored) for finding in findings)


def _examine_server(request: Request, checks: Sequence[Check], target: Target, progress: Progress) -> Report:
    """A running server is judged by its answers alone: this machine is not its machine."""
    from doctor.probing.server import question_running_server

    unknown = Machine(os="", cpu=Cpu(arch="", name=""), ram=Ram(total_bytes=0, available_bytes=0), origin="what-if")
    facts = with_plan(request, Observations(machine=unknown, stack=Stack()))
    facts = replace(facts, warmup=question_running_server(request, target, progress))
    return report_of(facts, checks, static_findings(facts, checks) + run_checks(checks, facts, "warmup"), "warmup")


def _go_deeper(
    facts: Facts, checks: Sequence[Check], findings: list[Finding], target: Target, progress: Progress
) -> tuple[Facts, Depth]:
    from doctor.pipeline.trials import run_trials
    from doctor.probing.kernels import probe_kernels
    from doctor.probing.warmup import warm_up
    from doctor.probing.worker import Worker, torch_devices

    if not torch_devices(facts.plan) or not facts.plan.engine_installed:  # their absence was ignored
        return facts, "static"
    with Worker(facts.stack.python, target.env, progress) as worker:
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


def report_of(facts: Facts, checks: Sequence[Check], findings: list[Finding], reached: Depth) -> Report:
    folded, root_cause = fold(findings, checks)
    verdict = verdict_of(folded)
    if verdict != "fail" and DEPTHS.index(reached) < DEPTHS.index(facts.request.depth):
        verdict = "incomplete"
    return Report(
        **stamp(),
        verdict=verdict,
        depth_requested=facts.request.depth,
        depth_reached=reached,
        root_cause=root_cause,
        findings=tuple(folded),
        not_checked=tuple(_not_checked(facts, reached)),
        request=facts.request,
        plan=facts.plan,
        memory=facts.plan.tightest,
        warmup=facts.warmup,
        facts=Observations(**{name: getattr(facts, name) for name in Observations.__struct_fields__}),
    )


def _not_checked(facts: Facts, reached: Depth) -> Iterator[str]:
    plan, model = facts.plan, facts.model
    yield from plan.not_checked
    yield from facts.probes.not_checked if facts.probes else ()
    yield from facts.warmup.not_checked if facts.warmup else ()
    if facts.request.url:
        yield "Only the server's answers were judged, not its machine, its packages or its settings."
        return
    if not facts.machine.ram.total_bytes:
        driver = "" if facts.request.driver else ", and so is its driver"
        yield f"The machine's CPU, RAM, shared memory and disk are unknown{driver}."
    if facts.request.container:
        yield f"The contents of the image {facts.request.container.image} were not seen."
    elif not plan.engine_installed:
        yield f"The stack: {plan.engine} is not installed here, so its packages and binaries were not judged."
    if model and not plan.memory:
        yield "The memory that the model needs was not counted."
    if unscanned := [library.title for library in facts.loaded_libraries if library.unscanned]:
        yield f"The CPU instructions of {', '.join(unscanned)}: there is no table of functions to read."
    unseen = [text for depth, text in UNSEEN_AT.items() if DEPTHS.index(depth) >= DEPTHS.index(reached)]
    yield from unseen if model else [*unseen[:-1], "No model was named, so only the machine and the stack were judged."]
