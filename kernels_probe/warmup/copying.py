"""Judges a model against itself: a sound one goes on with a list that it has just read, and a broken one cannot.

The words are in an order that no training could teach, so only working attention and positions can recall them.
Decoding is greedy, which needs no log-probabilities and runs the KV cache too.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernels_probe.warmup.prompts import PASSAGE
from kernels_probe.warmup.speaker import Refused, Reply, Speaker

WORDS = (
    *("river", "table", "music", "green", "horse", "window", "paper", "garden", "doctor", "winter", "bread", "stone"),
    *("letter", "island", "coffee", "mirror", "forest", "engine", "yellow", "market", "bridge", "silver", "cloud"),
    "chair",
)
NEW_TOKENS = 16  # a word and its comma take two, or three in a small vocabulary
ENOUGH_WORDS = 3  # in their right order. By chance, one in 23 is.
USUAL_PASSAGES = 6  # about 400 tokens
TEMPLATE_TOKENS = 64
ROOMY_CONTEXT = 1024
SHORT_CONTEXT = 256  # which has room for half of the list
SHORTEST_CONTEXT = 80
ROOM_TO_REASON = 1024
REQUEST = "Repeat the list."


class Form(NamedTuple):
    """One way to ask. Some models know only plain text, and others only their own turns of a chat."""

    kind: str  # "text", "answer" for one that is begun, or "request"
    order: int = 0  # seeds the order of the words. A very small model may miss one order.


FORMS = (Form("text"), Form("text", 1), Form("answer"), Form("request"))


class Attempt(NamedTuple):
    form: Form
    reply: Reply
    recalled: int

    @property
    def copies(self) -> bool:
        return self.recalled >= ENOUGH_WORDS


class CopyTest:
    def __init__(self, speaker: Speaker, context: int | None, step: Callable[[str], None]) -> None:
        self._speaker, self._context, self._step = speaker, context, step
        self._words = WORDS[: len(WORDS) // 2] if context and context < SHORT_CONTEXT else WORDS
        self.results: list[dict[str, Any]] = []
        self.replies: list[Reply] = []

    def run(self, length: int | None, batch_size: int) -> None:
        """Tries a few hundred tokens, and then `length`. Raises Refused if a prompt of that length is."""
        if self._context and self._context < SHORTEST_CONTEXT:
            return
        self._step("having the model repeat a list")
        passages = USUAL_PASSAGES
        if self._context and self._context < ROOMY_CONTEXT:
            passages = min(self._passages_within(self._context), USUAL_PASSAGES)
        best = self._note("across", self._best_of_forms(passages)) if passages else None
        if not (best and best.copies):
            best = self._note("beside", self._best_of_forms(0)) or best
        if best and best.reply.finite and length:
            self._at_length(best.form, length, passages, batch_size)

    def _at_length(self, form: Form, length: int, passages_tried: int, batch_size: int) -> None:
        passages = self._passages_within(min(length + NEW_TOKENS, self._context or length))
        if passages <= passages_tried and batch_size == 1:
            return
        self._step(f"running a prefill of {batch_size} x about {length:,} tokens")
        across = self._note("across-context", self._attempt(form, passages, batch_size=batch_size))
        if across and across.reply.finite and not across.copies:
            # A window or a recurrent state forgets what is far, but only broken positions lose what is near.
            self._note("beside-at-end", self._attempt(form, 0, passages_before=passages))

    def _passages_within(self, tokens: int) -> int:
        count = self._speaker.count_tokens
        bare = count("".join(self._texts(FORMS[0], 0, 0)))
        each = count(f"{PASSAGE} {PASSAGE}") - count(PASSAGE) if tokens >= SHORT_CONTEXT else count(PASSAGE)
        return max((tokens - bare - NEW_TOKENS - TEMPLATE_TOKENS) // max(each, 1), 0)

    def _best_of_forms(self, passages: int) -> Attempt | None:
        attempts = []
        for attempt in self._attempts(passages):
            attempts.append(attempt)
            if attempt.copies or not attempt.reply.finite:
                return attempt
        return max(attempts, key=lambda each: (each.form.kind != "request", each.recalled), default=None)

    def _attempts(self, passages: int) -> Iterator[Attempt]:
        for form in FORMS:
            if form.kind == "text" or self._speaker.chats:
                try:
                    yield self._attempt(form, passages)
                except Refused:
                    continue

    def _attempt(self, form: Form, passages: int, passages_before: int = 0, batch_size: int = 1) -> Attempt:
        read, cue = self._texts(form, passages, passages_before)
        if form.kind == "text":
            replies = self._speaker.continue_texts([read + cue] * batch_size, NEW_TOKENS)
        elif form.kind == "answer":
            replies = [self._speaker.continue_answer(read + REQUEST, cue, NEW_TOKENS)]
        else:
            replies = [self._requested(read + REQUEST)]
        attempts = (Attempt(form, reply, self._recalled(form, reply.text)) for reply in replies)
        return min(attempts, key=lambda each: (each.reply.finite, each.recalled))

    def _requested(self, prompt: str) -> Reply:
        reply = self._speaker.answer([prompt], 3 * NEW_TOKENS)[0]
        if reply.answer or not reply.finite:
            return reply
        room = min(ROOM_TO_REASON, self._context - reply.prompt_tokens) if self._context else ROOM_TO_REASON
        return self._speaker.answer([prompt], room)[0]

    def _list(self, form: Form) -> list[str]:
        return random.Random(form.order).sample(self._words, len(self._words))

    def _texts(self, form: Form, passages: int, passages_before: int) -> tuple[str, str]:
        """Gives what the model reads, and the start of the list's second copy."""
        words = self._list(form)
        parts = (_filler(passages_before), f"The list: {', '.join(words)}.", _filler(passages))
        return "".join(f"{part}\n\n" for part in parts if part), f"The list: {', '.join(words[: len(words) // 2])}"

    def _recalled(self, form: Form, text: str) -> int:
        """Counts the words that follow the same word as in the list. Those of the cue prove nothing."""
        words = self._list(form)
        unseen = words if form.kind == "request" else words[len(words) // 2 - 1 :]
        written = [unseen[0], *re.findall(r"[a-z]+", text.lower())]
        return len(set(zip(written, written[1:])) & set(zip(unseen, unseen[1:])))

    def _note(self, place: str, attempt: Attempt | None) -> Attempt | None:
        if attempt:
            reply = attempt.reply
            self.replies.append(reply)
            self.results.append(
                {
                    "place": place,
                    "copies": attempt.copies,
                    "was_begun": attempt.form.kind != "request",
                    "prompt_tokens": reply.prompt_tokens,
                    "text": reply.text[:80],
                }
            )
        return attempt


def _filler(passages: int) -> str:
    return " ".join([PASSAGE] * passages)
