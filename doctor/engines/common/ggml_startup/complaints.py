"""Finds what a program complained of. Words that are not listed here never count as a refusal."""

import re
from collections.abc import Iterable
from typing import NamedTuple

NOT_ITS_FAULT = re.compile(
    r"download|curl|offline|Permission denied|alloc|mmap|memory(?! address)|backend|\bdevices?\b|CUDA|symbol", re.I
)


class Wording(NamedTuple):
    pattern: str  # whose first group is quoted
    stage: str
    rests_on: str | None = None  # the "model" or the "draft", where a miniature of it could be to blame


class Complaint(NamedTuple):
    words: str
    stage: str
    rests_on: str | None = None

    @property
    def is_about_the_machine(self) -> bool:
        return bool(NOT_ITS_FAULT.search(self.words))


# Of two that match at one place, the first is taken.
OF_THE_LIBRARY = (
    Wording(r"^(.*(?:failed to allocate|insufficient memory|out of memory).*)", "weights"),  # explains what follows
    Wording(r"(gguf_init\w*: (?!failed to read magic).*)", "configuration", "model"),
    Wording(r"error loading model: (error loading model architecture.*|unknown model architecture.*)", "configuration"),
    Wording(r"error loading model: (error loading model vocabulary.*)", "tokenizer"),
    Wording(r"error loading model: (.*tensor.*)", "weights", "model"),
    Wording(r"error loading model: (.*)", "configuration", "model"),
    Wording(r"llama_init_from_model: (.*(?:[KV] cache|n_seq_max|n_u?batch).*)", "cache"),
    Wording(r"llama_init_from_model: (.*)", "cache", "model"),
    Wording(r"(failed to apply lora adapter: .*)", "configuration"),
    Wording(r"clip_init: failed to load model '.*?': (?:\w+: )?(.*tensor.*)", "weights"),
    Wording(r"clip_init: failed to load model '.*?': (?:\w+: )?(.*)", "model"),
    Wording(r"mtmd_init_from_file: error: (.*(?:\nhint: .*)?)", "model"),
    # These sources hold no kernel, so they assert nothing about values.
    Wording(r"\b((?:models/[\w-]+|llama-(?:model|hparams|vocab)|clip)\.cpp:\d+: .*)", "model", "model"),
)


def first_complaint(log: str, wordings: Iterable[Wording]) -> Complaint | None:
    """Finds the earliest. Those that follow only pass it on."""
    found = [(match, wording) for wording in wordings if (match := re.search(wording.pattern, log, re.M))]
    if not found:
        return None
    match, wording = min(found, key=lambda each: each[0].start())
    return Complaint(" ".join(match[1].split()), wording.stage, wording.rests_on)
