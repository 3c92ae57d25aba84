"""What every model that writes text is asked, in a library or behind a server. The doctor judges the results."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from kernels_probe.channel import Job
from kernels_probe.warmup.copying import CopyTest
from kernels_probe.warmup.prompts import CAPITAL, COUNTRY, NEW_TOKENS, PROMPTS, QUESTION, SEQUENCES, shortened
from kernels_probe.warmup.speaker import Busy, Refused, Reply, Speaker

MORE_ROOM = (128, 1024)  # for a model that reasons before it answers
ROOM_FOR_USERS_PROMPT = (48, 512, 4096)
LONGEST_ANSWER = 2000  # characters. Only reasoning gets more room.
PROMPT_TOKENS = 96  # assumed where a server does not count them
SEQUENCE_TOKENS = 4
ENOUGH_SEQUENCES = 2
TEXT_KEPT = 400
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "*`")
A_LIST = "(a list of words to repeat)"


class Interview:
    """`job` has the deploy's `context`, the `length` and `batch_size` to try, `rounds`, and the user's `questions`."""

    def __init__(self, speaker: Speaker, job: Job, step: Callable[[str], None]) -> None:
        self._speaker, self._job, self._step = speaker, job, step
        self.results: dict[str, Any] = {"samples": []}
        self.is_finite = True

    def run(self, continues_text: bool = True) -> None:
        """Stops at the first NaN, after which nothing would be learnt. Raises Refused for the longest prompt."""
        self._step("asking the prompts")
        replies = self._ask_prompts(NEW_TOKENS)
        for _ in range(self._job["rounds"] - 1):
            self._note(PROMPTS, self._speaker.answer(PROMPTS, NEW_TOKENS))
        self.results["through_chat"] = self._speaker.chats
        if self.is_finite:
            self.results["questions"] = [self._ask_users_question(*each) for each in self._job["questions"]]
        if self.is_finite and continues_text:
            self._have_it_copy()
        if self.is_finite and not self._is_broken():  # long answers of a broken model would only take minutes
            replies = self._until_they_differ(replies)
            if continues_text:
                self._ask_for_knowledge(replies[0])
        self.results["answers_are_alike"] = _are_alike(replies)

    def _ask_prompts(self, tokens: int) -> list[Reply]:
        """Asks the three prompts. Their answers are the first samples, in place of any shorter ones."""
        replies = self._speaker.answer(PROMPTS, tokens)
        self.is_finite = all(reply.finite for reply in replies)
        self.results["samples"][: len(PROMPTS)] = map(as_sample, PROMPTS, replies)
        return replies

    def _is_broken(self) -> bool:
        tests = self.results.get("copying")
        return bool(tests and tests[0]["was_begun"] and not any(each["copies"] for each in tests))

    def _until_they_differ(self, replies: list[Reply]) -> list[Reply]:
        """Gives the prompts more room, since reasoning often opens with the same words, or is hidden."""
        for room in MORE_ROOM if self._speaker.chats else ():
            is_open = len({reply.text for reply in replies}) == 1 and replies[0].was_cut
            if not (is_open and self.is_finite) or (room > MORE_ROOM[0] and not replies[0].is_reasoning):
                break
            self._step("giving the model room to reason")
            try:
                replies = self._ask_prompts(self._within_context(room, replies[-1]))
            except Refused:
                break
        return replies

    def _ask_for_knowledge(self, reply: Reply) -> None:
        """Asks for what only the right tokenizer gives, in a chat and then in plain text. Copying works with any."""
        if self._speaker.chats:
            reply = self._until_it_answers(reply)
        is_named = CAPITAL in (reply.text if reply.is_reasoning else reply.answer)
        if self._speaker.chats:
            self.results["answers_question"] = is_named or (None if reply.is_reasoning else False)
            self.results["is_still_reasoning"] = reply.is_reasoning and not is_named
        known = [] if is_named else self._known_next_items()
        counts = len(known) >= ENOUGH_SEQUENCES
        knows_words = is_named or (counts and any(len(item) > 1 for item in known))
        self.results["knows_facts"] = knows_words or (None if reply.is_reasoning else False)
        self.results["only_counts"] = counts and not knows_words

    def _until_it_answers(self, reply: Reply) -> Reply:
        def is_on_its_way(each: Reply) -> bool:  # a template may open the reasoning, and leave it unmarked
            return each.is_reasoning or (COUNTRY in each.text and CAPITAL not in each.text)

        if CAPITAL in reply.answer or not reply.was_cut:
            return reply
        try:
            return self._with_room(QUESTION, MORE_ROOM, is_on_its_way)
        except Busy:
            raise
        except Refused:
            return reply

    def _known_next_items(self) -> list[str]:
        try:
            replies = self._speaker.continue_texts(list(SEQUENCES), SEQUENCE_TOKENS)
        except Busy:
            raise
        except Refused:
            return []
        return [item for item, reply in zip(SEQUENCES.values(), replies) if re.match(rf"\s*{item}\b", reply.text)]

    def _ask_users_question(self, prompt: str, expected: str | None) -> dict[str, Any]:
        def needs_more(reply: Reply) -> bool:
            return not _holds(reply.answer, expected) and len(reply.answer) < LONGEST_ANSWER

        self._step("asking your prompt")
        asked = {"prompt": prompt, "expected": expected}
        try:
            reply = self._with_room(prompt, ROOM_FOR_USERS_PROMPT, needs_more)
        except Refused as refusal:
            return {**asked, "unanswered": f"It was refused: {refusal}"}
        self._note_unless_finite(prompt, reply)
        holds, unanswered = _holds(reply.answer, expected), None
        if reply.is_reasoning:
            unanswered = f"It was still reasoning after {reply.tokens:,} tokens."
        elif reply.was_cut and not holds:
            unanswered = f"It was cut off after {reply.tokens:,} tokens, and began {reply.answer[:80]!r}."
        return {**asked, "answer": reply.answer[:TEXT_KEPT], "holds": holds, "unanswered": unanswered}

    def _have_it_copy(self) -> None:
        test = CopyTest(self._speaker, self._job["context"], self._step)
        try:
            test.run(self._job["length"], self._job["batch_size"])
        finally:
            self.results["copying"] = test.results
            for reply in test.replies:
                self._note_unless_finite(A_LIST, reply)
        if self._job["length"]:
            self.results["longest_prefill"] = max((reply.prompt_tokens for reply in test.replies), default=0) or None

    def _with_room(self, prompt: str, rooms: Sequence[int], needs_more: Callable[[Reply], bool]) -> Reply:
        """Asks again with the next of `rooms`, for as long as the reply is cut short and needs more."""
        reply = Reply("", 0, 0, prompt_tokens=self._speaker.count_tokens(prompt) if self._job["context"] else 0)
        for room in rooms:
            reply = self._speaker.answer([prompt], self._within_context(room, reply))[0]
            if not (reply.was_cut and reply.finite and needs_more(reply)) or self._within_context(room, reply) < room:
                break
        return reply

    def _within_context(self, tokens: int, earlier: Reply) -> int:
        context = self._job["context"]
        return max(min(tokens, context - (earlier.prompt_tokens or PROMPT_TOKENS) - 1), 1) if context else tokens

    def _note_unless_finite(self, prompt: str, reply: Reply) -> None:
        if not reply.finite:
            self._note([prompt], [reply])

    def _note(self, prompts: Sequence[str], replies: Sequence[Reply]) -> None:
        self.is_finite = self.is_finite and all(reply.finite for reply in replies)
        self.results["samples"] += map(as_sample, prompts, replies)


def as_sample(prompt: str, reply: Reply) -> dict[str, Any]:
    return {**reply._asdict(), "prompt": shortened(prompt), "text": reply.text[:TEXT_KEPT]}


def _are_alike(replies: Sequence[Reply]) -> bool:
    return len({reply.answer for reply in replies}) == 1 and not replies[0].is_reasoning


def _holds(answer: str, expected: str | None) -> bool:
    """Looks for whole words, so that "unsafe" does not hold "safe". Scripts without spaces have no such edges."""
    wanted = _plain(expected or "")
    before = "(?<![a-z0-9])" if re.match("[a-z0-9]", wanted) else ""
    after = "(?![a-z0-9])" if re.search("[a-z0-9]$", wanted) else ""
    return bool(answer and re.search(before + re.escape(wanted) + after, _plain(answer)))


def _plain(text: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(TYPOGRAPHY).split())
    return plain or text.strip()
