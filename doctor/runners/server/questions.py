"""Puts the warm-up's prompts to a server, and measures its answers."""

import re
import time

import msgspec
from msgspec.structs import replace

from doctor.facts import Fix, Request
from doctor.facts.runs import Failure, Served, Warmup
from doctor.progress import Progress
from doctor.runners.server.client import Client
from doctor.runners.server.forms import CHAT
from doctor.runners.server.scoring import Scoring
from doctor.runners.server.speaker import ServerSpeaker
from doctor.runners.warmup_job import interview_job
from kernels_probe.warmup.interview import Interview
from kernels_probe.warmup.prompts import NEW_TOKENS, PROMPTS
from kernels_probe.warmup.speaker import Busy, Refused

SAMPLES_KEPT = 6
# How vLLM, SGLang, TGI and transformers turn a chat away for a base model.
HAS_NO_TEMPLATE = re.compile(
    r"provide a chat template|chat_template is not set|Template not found|no chat template", re.I
)
ONLY_COMPLETES = "The model has no chat template, so the server refuses chat requests. It was asked for completions."
LATER = Fix("Ask again when the server is less busy, or with a key that may send more requests.")
SHORTER = Fix("Raise the server's limit, or state the longest prompt that it should take with --max-input-tokens.")


def question(
    client: Client, by: str, request: Request, context: int | None, length: int | None, progress: Progress
) -> Warmup:
    """Questions a server. `context` counts where the server names none, and `length` is the prompt to try."""
    progress.step("sending the prompts")
    client.ask(PROMPTS[0], 1)  # finds the form, and pays for whatever is lazy
    assert client.form
    task, timings = client.form.task, _timings(client)
    job = interview_job(request, _context(client, request, context, length), length)
    asker = (
        Interview(ServerSpeaker(client), job, progress.step)
        if task == "generation"
        else Scoring(client, job, progress.step)
    )
    failure = None
    try:
        asker.run()
    except Refused as refusal:
        summary = "The server refused a prompt, so the warm-up could not be finished"
        fix = LATER if isinstance(refusal, Busy) else SHORTER
        failure = Failure(cause="warmup.run", summary=summary, evidence=(str(refusal),), fix=fix, inconclusive=True)
    warmup = msgspec.convert(asker.results | timings, Warmup)
    garbled = [sample for sample in warmup.samples if sample.is_garbled]
    served = Served(by=by, answers=len(warmup.samples), garbled=len(garbled), embeds=task == "embedding", task=task)
    samples = tuple(dict.fromkeys([*garbled[:2], *warmup.samples]))[:SAMPLES_KEPT]
    return _with_chat_refusal(replace(warmup, served=served, failure=failure, samples=samples), client)


def _context(client: Client, request: Request, context: int | None, length: int | None) -> int | None:
    """Gives the server's own limit, unless the user asks a running server for more. Its refusal then shows."""
    stated = client.contexts.get(client.model or "")
    is_too_short = stated and request.url and length and length > stated
    return context if stated is None or is_too_short else stated


def _timings(client: Client) -> dict[str, float]:
    """Times one token, and then several, so that the difference is the decoding."""
    seconds, tokens = [], 0
    for asked in (1, NEW_TOKENS):
        started = time.perf_counter()
        tokens = client.ask(PROMPTS[1], asked).reply.tokens
        seconds.append(time.perf_counter() - started)
    decoding = seconds[1] - seconds[0]
    speed = {"tokens_per_second": round((tokens - 1) / decoding, 1)} if tokens > 1 and decoding > 0 else {}
    return {"first_token_seconds": round(seconds[0], 3), **speed}


def _with_chat_refusal(warmup: Warmup, client: Client) -> Warmup:
    """Notes a chat route that refuses, unless the model has no template."""
    assert warmup.served
    error = client.failed_routes.get(CHAT)
    if error is None or error.is_missing_route or not warmup.served.generates:
        return warmup
    if HAS_NO_TEMPLATE.search(str(error)):
        return replace(warmup, not_checked=(*warmup.not_checked, ONLY_COMPLETES))
    return replace(warmup, served=replace(warmup.served, chat_refusal=str(error)))
