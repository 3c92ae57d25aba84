"""What a run tells the process that watches it. Each entry is sent at once, so a crash loses nothing."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from types import CodeType
from typing import IO, Any

STAGES = {
    "imports": "importing the engine",
    "arguments": "reading the arguments",
    "configuration": "resolving the configuration",
    "tokenizer": "loading the tokenizer",
    "devices": "setting up the devices",
    "model": "building the model",
    "weights": "loading meta weights",
    "profile": "running the profile pass",
    "cache": "sizing the cache",
    "server": "setting up the server",
    "request": "sending the first request",
}


class Started(BaseException):
    """The engine reached the point where it would serve."""


class CannotTell(BaseException):
    """The simulation has reached its limit, which the message states as a sentence.

    It is no Exception, so that an engine cannot catch it and fall back to something it would never really choose.
    """


@dataclass
class Progress:
    """What this process knows of its own run, for laying blame."""

    stage: str = "imports"
    stages_that_wanted_network: set[str] = field(default_factory=set)
    readers_of_invented_values: set[CodeType] = field(default_factory=set)
    errors_seen_without_simulation: list[BaseException] = field(default_factory=list)
    certain_errors: list[BaseException] = field(default_factory=list)  # the deploy's, whatever their words
    pipe: IO[bytes] | None = None


progress = Progress()


def send(kind: str, **fields: Any) -> None:
    if progress.pipe:
        progress.pipe.write(json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")
        progress.pipe.flush()


def enter(stage: str) -> None:
    """Says that the run is now in one of STAGES."""
    progress.stage = stage
    send("stage", stage=stage)


def note(**facts: Any) -> None:
    """Sets fields of the answer. Lists are merged with what was noted before."""
    send("facts", facts=facts)


def note_rank(stage: int, **figures: int | None) -> None:
    """Sets memory figures of one pipeline stage."""
    send("rank", stage=stage, figures=figures)


def gap(sentence: str) -> None:
    """Records something that was skipped, and that does not change the outcome."""
    note(gaps=[sentence])
