"""Whether a verdict was reached without the engine, and how the engine could be asked."""

from collections.abc import Sequence

from doctor.engines.registry import engine_named
from doctor.facts import Depth, Facts, Finding, Verdict
from doctor.pipeline.reconciling import WRITTEN


def to_ask_engine(facts: Facts, findings: Sequence[Finding], verdict: Verdict, reached: Depth) -> str | None:
    """Gives None where the engine was asked, or where its answer could not change the verdict."""
    has_answered = reached == "warmup" or (facts.dry_run is not None and facts.dry_run.outcome != "unknown")
    if has_answered or verdict == "incomplete" or facts.request.is_idle:
        return None
    if any(finding.blocks and finding.basis not in WRITTEN for finding in findings):
        return None
    return _way_to_ask(facts)


def _way_to_ask(facts: Facts) -> str:
    request, plan = facts.request, facts.plan
    startup = engine_named(plan.engine).startup
    if not request.model_id:
        return "name a model"
    has_dry_run = startup is not None and plan.device in startup.devices
    if not has_dry_run or facts.dry_run:  # which then could not tell
        return "use --depth warmup where it serves" if _is_elsewhere(facts) else "use --depth warmup"
    if request.container and not request.image:
        return "add --image and --depth dry-run"
    if request.definition and request.definition.stays_static_because:
        return "give its command after --"
    return "use --depth dry-run" if plan.engine_installed else "install it, use --depth dry-run"


def _is_elsewhere(facts: Facts) -> bool:
    request = facts.request
    return facts.machine.origin != "here" or bool(request.definition or request.container or request.cluster)
