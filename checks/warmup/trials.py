"""What the reruns of a failed warm-up add to its finding."""

from msgspec.structs import replace

from doctor.facts import Finding, Fix
from doctor.facts.runs import Warmup


def with_trials(finding: Finding, warmup: Warmup) -> Finding:
    if finding.status != "fail" or not warmup.trials:
        return finding
    results = [
        f"Run again with {trial.change}, it {'passes' if trial.cured else 'still fails'}." for trial in warmup.trials
    ]
    cure = next((trial for trial in warmup.trials if trial.cured), None)
    fix = Fix(f"Run it with {cure.change}.", cure.command) if cure else finding.fix
    return replace(finding, evidence=(*finding.evidence, *results), fix=fix)
