"""What a server that writes no text is asked: an embedder, a reranker, a classifier or a transcriber."""

import statistics
from collections.abc import Callable
from typing import Any

from doctor.runners.server.client import Client
from doctor.runners.server.speaker import CHARACTERS_IN_A_TOKEN, ask_at_once, refusals_raised
from kernels_probe.channel import Job
from kernels_probe.warmup import similarity
from kernels_probe.warmup.interview import as_sample
from kernels_probe.warmup.prompts import ONLY_A_TONE, PASSAGE, PROMPTS, TONE_NAME

RELEVANT = "Paris is the capital of France."  # to the query that a reranker is given
LONG_PROMPT_SHARE = 0.9  # its length in tokens can only be estimated
SAME_SCORE = 1e-6


class Scoring:
    """It takes the same job as an Interview, and fills its results in the same way."""

    def __init__(self, client: Client, job: Job, step: Callable[[str], None]) -> None:
        assert client.form
        self._client, self._form, self._job, self._step = client, client.form, job, step
        self.results: dict[str, Any] = {"samples": []}

    def run(self) -> None:
        task = self._form.task
        for _ in range(self._job["rounds"]):
            self._values_of(PROMPTS)
        if task == "transcription":
            self.results["not_checked"] = [ONLY_A_TONE]
            return
        if task == "embedding":
            self._compare_embeddings()
        elif task == "reranking":
            self._compare_scores()
        else:
            self.results["not_checked"] = [f"The server does {task}, so its numbers were only checked to be finite."]
        if self._job["length"]:
            self._send_long_text(int(self._job["length"] * LONG_PROMPT_SHARE))

    def _values_of(self, texts: tuple[str, ...]) -> list[tuple[float, ...]]:
        with refusals_raised():
            answers = ask_at_once(self._client, self._form, texts, 1)
        names = [TONE_NAME] * len(texts) if self._form.task == "transcription" else texts
        self.results["samples"] += map(as_sample, names, (each.reply for each in answers))
        return [each.values for each in answers]

    def _compare_embeddings(self) -> None:
        vectors = self._values_of(similarity.TEXTS)
        if all(vectors):
            self.results["separation"] = similarity.separation(vectors)

    def _compare_scores(self) -> None:
        scores = [value for values in self._values_of((RELEVANT, *similarity.TEXTS[::2])) for value in values]
        if len(scores) > len(similarity.PARAPHRASES):
            self.results["constant_output"] = max(scores) - min(scores) <= SAME_SCORE * abs(max(scores))
            self.results["separation"] = {"ordered": statistics.fmean(scores[0] > each for each in scores[1:])}

    def _send_long_text(self, tokens: int) -> None:
        counted = self.results["samples"][len(PROMPTS) - 1]["prompt_tokens"]
        per_token = len(PROMPTS[-1]) / counted if counted else CHARACTERS_IN_A_TOKEN
        if passages := int(tokens * per_token / (len(PASSAGE) + 1)):
            self._step(f"sending a prompt of about {tokens:,} tokens")
            self._values_of((" ".join([PASSAGE] * passages),))
            self.results["longest_prefill"] = self.results["samples"][-1]["prompt_tokens"] or None
