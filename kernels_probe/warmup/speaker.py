"""A model that writes text, as a warm-up sees it: loaded in this process, or behind a server."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

REASONING_START = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis|<\|channel>thought")
REASONING_END = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")


class Refused(Exception):
    """The model never saw the text, since it was too long or came in a form that is not offered."""


class Busy(Refused):
    """The server has a limit on requests, so the refusal says nothing of the text or its form."""


class Reply(NamedTuple):
    text: str
    tokens: int
    distinct_tokens: int
    finite: bool = True  # its logits or log-probabilities, where they can be seen
    prompt_tokens: int = 0  # zero where that is not told
    was_cut: bool = False  # by the limit on its tokens

    @property
    def answer(self) -> str:
        """Gives the text without the model's reasoning."""
        return "" if self.is_reasoning else REASONING_END.split(self.text)[-1].strip()

    @property
    def is_reasoning(self) -> bool:
        return bool(REASONING_START.match(self.text.lstrip())) and not REASONING_END.search(self.text)


class Speaker(Protocol):
    """Each method decodes greedily, for at most `tokens` new tokens."""

    @property
    def chats(self) -> bool:
        """Tells whether `answer` goes through a chat template."""

    def answer(self, prompts: Sequence[str], tokens: int) -> list[Reply]:
        """Asks as a user would, in one batch."""

    def continue_texts(self, texts: Sequence[str], tokens: int) -> list[Reply]:
        """Has the model go on with plain texts."""

    def continue_answer(self, prompt: str, start: str, tokens: int) -> Reply:
        """Has the model go on with an answer that was begun for it."""

    def count_tokens(self, text: str) -> int:
        """Gives the length of a text, as `answer` would send it."""
