"""Judges a model against itself: a sound one goes on with a list that it has just read, and a broken one cannot.

The words are in an order that no training could teach, so only working attention and positions can recall them.
Decoding is greedy, which needs no log-probabilities and runs the KV cache too.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from kernels_probe.warmup.prompts import PASSAGE
from kernels_probe.warmup.speaker import Busy, Refused, Reply, Speaker

WORDS = (
    *("river", "table", "music", "green", "horse", "window", "paper", "garden", "doctor", "winter", "bread", "stone"),
    *("letter", "island", "coffee", "mirror", "forest", "engine", "yellow", "market", "bridge", "silver", "cloud"),
    "chair",
)
NEW_TOKENS = 16  # a word and its comma take two, or three in a small vocabulary
ENOUGH_WORDS = 3  # in their right order. By chance, one in 23 is.
WORDS_TRIED, WORD_TOKENS = 6, 4  # word by word
USUAL_PASSAGES = 6  # about 400 tokens
TEMPLATE_TOKENS = 64
ROOMY_CONTEXT = 1024
SHORT_CONTEXT = 256  # which has room for half of the list
SHORTEST_CONTEXT = 80
ROOM_TO_REASON = 1024
REQUEST = "Repeat the list."


# The ways to ask, in the order tried. Some models know only plain text, and others only their own turns of a chat.
Form = Literal["text", "word by word", "begun answer", "request"]
PLAIN_FORMS: tuple[Form, ...] = ("text", "word by word")
CHAT_FORMS: tuple[Form, ...] = ("begun answer", "request")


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
        self._half = len(self._words) // 2
        self._takes_plain_text = False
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
        if across and across.reply.finite and not (across.copies or across.reply.is_reasoning):
            # A window or a recurrent state forgets what is far, but only broken positions lose what is near.
            patient: Form = "word by word" if form == "text" else form
            self._note("beside-at-end", self._attempt(patient, 0, passages_before=passages))

    def _passages_within(self, tokens: int) -> int:
        count = self._speaker.count_tokens
        bare = count(self._text(0, 0) + self._cue(self._half))
        each = count(f"{PASSAGE} {PASSAGE}") - count(PASSAGE) if tokens >= SHORT_CONTEXT else count(PASSAGE)
        each = each if each > 0 else len(PASSAGE) // 3  # a count that does not grow is no count
        return max((tokens - bare - NEW_TOKENS - TEMPLATE_TOKENS) // each, 0)

    def _best_of_forms(self, passages: int) -> Attempt | None:
        attempts = []
        for attempt in self._attempts(passages):
            attempts.append(attempt)
            if attempt.copies or not attempt.reply.finite:
                return attempt
        return max(attempts, key=lambda each: each.form != "request", default=None)

    def _attempts(self, passages: int) -> Iterator[Attempt]:
        for form in (*PLAIN_FORMS, *(CHAT_FORMS if self._speaker.chats else ())):
            try:
                attempt = self._attempt(form, passages)
            except Busy:
                raise
            except Refused:
                continue
            self._takes_plain_text |= form in PLAIN_FORMS
            if form in PLAIN_FORMS or attempt.copies or not attempt.reply.is_reasoning:
                yield attempt

    def _attempt(self, form: Form, passages: int, passages_before: int = 0, batch_size: int = 1) -> Attempt:
        text, cue = self._text(passages, passages_before), self._cue(self._half)
        if form == "word by word":
            return self._word_by_word(text)
        if form == "request":
            reply = self._requested(text + REQUEST)
            return Attempt(form, reply, _in_order(self._words, reply.text))
        if form == "text":
            replies = self._speaker.continue_texts([text + cue] * batch_size, NEW_TOKENS)
        else:
            replies = [self._speaker.continue_answer(text + REQUEST, cue, NEW_TOKENS)]
        unseen = self._words[self._half - 1 :]  # those of the cue prove nothing
        attempts = (Attempt(form, reply, _in_order(unseen, reply.text)) for reply in replies)
        return min(attempts, key=lambda each: (each.reply.finite, each.recalled))

    def _word_by_word(self, text: str) -> Attempt:
        """Puts the model right after each word, since a very small one never recovers from its first slip."""
        recalled = 0
        for tried, given in enumerate(range(self._half, self._half + WORDS_TRIED), start=1):
            (reply,) = self._speaker.continue_texts([text + self._cue(given)], WORD_TOKENS)
            recalled += _in_order(self._words[given - 1 : given + 1], reply.text)
            is_hopeless = recalled + WORDS_TRIED - tried < ENOUGH_WORDS
            if recalled >= ENOUGH_WORDS or is_hopeless or not reply.finite:
                break
        return Attempt("word by word", reply, recalled)

    def _requested(self, prompt: str) -> Reply:
        reply = self._speaker.answer([prompt], 3 * NEW_TOKENS)[0]
        may_open_at_length = not self._takes_plain_text and _in_order(self._words, reply.text) < ENOUGH_WORDS
        if not (reply.was_cut and reply.finite and (reply.is_reasoning or may_open_at_length)):
            return reply
        room = min(ROOM_TO_REASON, self._context - reply.prompt_tokens) if self._context else ROOM_TO_REASON
        return self._speaker.answer([prompt], room)[0]

    def _text(self, passages: int, passages_before: int) -> str:
        parts = (_filler(passages_before), f"{self._cue(len(self._words))}.", _filler(passages))
        return "".join(f"{part}\n\n" for part in parts if part)

    def _cue(self, words: int) -> str:
        return f"The list: {', '.join(self._words[:words])}"

    def _note(self, place: str, attempt: Attempt | None) -> Attempt | None:
        if attempt:
            reply = attempt.reply
            self.replies.append(reply)
            self.results.append(
                {
                    "place": place,
                    "copies": attempt.copies,
                    "words": attempt.recalled,
                    "was_begun": attempt.form != "request",
                    "prompt_tokens": reply.prompt_tokens,
                    "text": reply.text[:80],
                }
            )
        return attempt


def _in_order(words: Sequence[str], text: str) -> int:
    """Counts the words of a text that follow the same word as in the list. The text itself follows the first."""
    written = [words[0], *re.findall(r"[a-z]+", text.lower())]
    return len(set(zip(written, written[1:])) & set(zip(words, words[1:])))


def _filler(passages: int) -> str:
    return " ".join([PASSAGE] * passages)
