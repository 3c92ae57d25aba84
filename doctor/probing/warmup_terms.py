"""What a warm-up through a library and one through a server have in common."""

from doctor.facts import Facts, Failure, Fix, Warmup

ONLY_SHORT = "Only short prompts were run. Set --max-total-tokens to try a prefill of that length."


def asked_length(facts: Facts) -> int | None:
    request, plan = facts.request, facts.plan
    is_asked = request.max_total_tokens or request.max_input_tokens or (request.batch_size and not request.launch)
    return max(min(plan.max_input_tokens, plan.max_total_tokens - 1), 1) if is_asked else None


def not_run(summary: str, fix: str) -> Warmup:
    return Warmup(failure=Failure(cause="warmup.run", summary=summary, fix=Fix(fix), inconclusive=True))
