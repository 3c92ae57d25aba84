"""What a warm-up through a library and one through a server have in common."""

import itertools
from typing import Any

from doctor.facts import Facts, Fix, Request
from doctor.facts.runs import Failure, Warmup

ONLY_SHORT = "Only short prompts were run. Set --max-total-tokens to try a prefill of that length."


def asked_length(facts: Facts) -> int | None:
    request, plan = facts.request, facts.plan
    is_asked = request.max_total_tokens or request.max_input_tokens or (request.batch_size and not request.launch)
    return max(min(plan.max_input_tokens, plan.max_total_tokens - 1), 1) if is_asked else None


def interview_job(request: Request, context: int | None, length: int | None, batch_size: int = 1) -> dict[str, Any]:
    """Gives a warm-up's prompts and sizes. `context` limits a sequence, and `length` is the longest prompt's."""
    questions = list(itertools.zip_longest(request.prompt, request.expect))
    sizes = {"context": context, "length": length, "batch_size": batch_size}
    return {**sizes, "rounds": request.repeat, "questions": questions}


def not_run(summary: str, fix: str) -> Warmup:
    return Warmup(failure=Failure(cause="warmup.run", summary=summary, fix=Fix(fix), inconclusive=True))
