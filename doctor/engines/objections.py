"""How an engine objects to a deploy. Each objection names its rule, and what the rule rests on.

The basis is "rule" for what was written down from the engine's source, which a later release may change. It is
"observed" for arithmetic, and for what was read from the installed copy.
"""

from doctor.facts.finding import Basis, CheckId, Finding, Fix, Status


def refusal(
    check: CheckId,
    rule: str,
    summary: str,
    *evidence: str,
    fix: str | Fix,
    basis: Basis = "rule",
    subject: str | None = None,
) -> Finding:
    """Objects that the deploy will not work."""
    return _objection("fail", check, rule, summary, evidence, fix, basis, subject)


def caution(
    check: CheckId,
    rule: str,
    summary: str,
    *evidence: str,
    fix: str | Fix | None = None,
    basis: Basis = "rule",
    subject: str | None = None,
) -> Finding:
    """Objects that the deploy may not work, or not as it was meant to."""
    return _objection("warn", check, rule, summary, evidence, fix, basis, subject)


def approval(check: CheckId, rule: str, summary: str, basis: Basis = "observed") -> Finding:
    """Answers a check that only the engine can answer."""
    return _objection("pass", check, rule, summary, (), None, basis, None)


def _objection(
    status: Status,
    check: CheckId,
    rule: str,
    summary: str,
    evidence: tuple[str, ...],
    fix: str | Fix | None,
    basis: Basis,
    subject: str | None,
) -> Finding:
    fix = Fix(fix) if isinstance(fix, str) else fix
    return Finding(
        id=check, rule=rule, basis=basis, status=status, summary=summary, evidence=evidence, fix=fix, subject=subject
    )
