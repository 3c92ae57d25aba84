"""Puts the warm-up's prompts to a server, and measures its answers."""

import math
import statistics
import time

from msgspec.structs import replace

from doctor.facts import Likelihood, Served, Warmup
from doctor.probing.client import Client, ServerError
from doctor.probing.replies import EMBEDDING, Answer
from doctor.progress import Progress
from doctor.threads import in_parallel
from kernels_probe.prompts import NEW_TOKENS, PASSAGE, PROMPTS, QUESTION, shortened

USUAL_VOCABULARY = 32000
SAMPLES_KEPT = 6
LONG_PROMPT_SHARE = 0.9  # its length in tokens can only be estimated


def question(client: Client, by: str, rounds: int, length: int | None, vocabulary: int, progress: Progress) -> Warmup:
    progress.step("sending the prompts")
    client.ask(QUESTION, 1)  # finds the form, and pays for whatever is lazy
    started = time.perf_counter()
    client.ask(PROMPTS[1], 1)
    first_token = time.perf_counter() - started
    answers: list[Answer] = []
    started = time.perf_counter()
    for _ in range(rounds):
        answers += in_parallel(lambda prompt: client.ask(prompt, NEW_TOKENS), PROMPTS, len(PROMPTS))
    speed = sum(answer.sample.tokens for answer in answers) / len(PROMPTS) / (time.perf_counter() - started)
    likelihood = _likelihood(client, answers, vocabulary or USUAL_VOCABULARY)
    longest, not_checked = _long_prompt(client, length, answers, progress) if length else (None, [])
    samples = [replace(answer.sample, prompt=shortened(answer.sample.prompt)) for answer in answers]
    garbled = [sample for sample in samples if sample.is_garbled]
    return Warmup(
        served=Served(by=by, answers=len(samples), garbled=len(garbled), embeds=client.form is EMBEDDING),
        samples=tuple(dict.fromkeys([*garbled[:2], *samples]))[:SAMPLES_KEPT],
        likelihood=likelihood,
        first_token_seconds=round(first_token, 3),
        tokens_per_second=round(speed, 1) or None,
        longest_prefill=longest,
        not_checked=(*not_checked, *([] if likelihood else ["The server gave no log-probabilities to judge."])),
    )


def _likelihood(client: Client, answers: list[Answer], vocabulary: int) -> Likelihood | None:
    """Of plain text, where the server will score it. Otherwise of its own answers, which is a weaker test."""
    echoed = client.score(PASSAGE)
    scores = echoed if len(echoed) > NEW_TOKENS else [score for answer in answers for score in answer.logprobs]
    if not scores:
        return None
    loss = -statistics.fmean(max(score, -100) for score in scores)
    return Likelihood(loss=round(loss, 3), chance=round(math.log(vocabulary), 3), of_own_answers=scores is not echoed)


def _long_prompt(
    client: Client, length: int, answers: list[Answer], progress: Progress
) -> tuple[int | None, list[str]]:
    short, long = answers[0].prompt_tokens, answers[len(PROMPTS) - 1].prompt_tokens
    copies = int(
        (length * LONG_PROMPT_SHARE - short - NEW_TOKENS) / (long - short if long > short else len(PASSAGE) / 3)
    )
    if copies < 2:
        return None, []
    progress.step(f"sending a prompt of about {int(length * LONG_PROMPT_SHARE):,} tokens")
    try:
        answers.append(client.ask(" ".join([*[PASSAGE] * (copies - 1), PROMPTS[-1]]), NEW_TOKENS))
    except ServerError as error:
        if error.status is None or error.status >= 500:
            raise
        return None, [f"The server refused a prompt of nearly {length:,} tokens ({error})."]
    return answers[-1].prompt_tokens or None, []
