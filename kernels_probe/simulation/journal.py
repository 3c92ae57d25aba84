"""What a run tells the process that watches it. Each entry is sent at once, so a crash loses nothing."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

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
    "graphs": "warming up and capturing CUDA graphs",
    "server": "setting up the server",
    "request": "answering the first request",
}
# In these stages no tensor or kernel is involved, so the simulation has little chance to matter.
BEFORE_DEVICES = ("arguments", "configuration", "tokenizer")
FORWARD_PASSES = ("profile", "graphs", "request")


class Started(BaseException):
    """The engine reached the point where it would serve."""


class CannotTell(BaseException):
    """The simulation has reached its limit, which the message states as a sentence.

    It is no Exception, so that an engine cannot catch it and fall back to something it would never really choose.
    """


@dataclass
class Progress:
    """What this process knows of its own run, for laying blame."""

    engine: str | None = None  # its top-level package
    stage: str = "imports"
    first_frame: FrameType | None = None  # of a process that the engine started
    logged_error: BaseException | None = None  # the last of this stage that was caught near to that frame
    children: list[Any] = field(default_factory=list)  # the processes that the engine started from this one
    stages_that_wanted_network: set[str] = field(default_factory=set)
    readers_of_invented_values: set[CodeType] = field(default_factory=set)
    errors_seen_without_simulation: list[BaseException] = field(default_factory=list)
    certain_errors: list[BaseException] = field(default_factory=list)  # the deploy's, whatever their words
    has_guessed: bool = False  # in this stage, a stand-in gave a value or a shape that a real GPU might not
    avoided_short_cuts: list[str] = field(default_factory=list)
    parts_left_out: list[str] = field(default_factory=list)
    pipe: int | None = None


progress = Progress()


def send(kind: str, **fields: Any) -> None:
    if progress.pipe:
        os.write(progress.pipe, json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")


def enter(stage: str) -> None:
    """Says that the run is now in one of STAGES."""
    if stage != progress.stage:
        progress.stage, progress.has_guessed, progress.logged_error = stage, False, None
    send("stage", stage=stage)


def note(**facts: Any) -> None:
    """Sets fields of the answer. Lists are merged with what was noted before."""
    send("facts", facts=facts)


def takes_short_cut(name: str) -> bool:
    """Says whether the run may depart from the engine's own way. If it then fails, it is tried again without that."""
    if name in progress.avoided_short_cuts:
        return False
    note(short_cuts=[name])
    return True


def leaves_out(part: str) -> bool:
    """Says whether to start without a part of the deploy, because an earlier run could not get through it."""
    note(optional_parts=[part])
    return part in progress.parts_left_out


def note_rank(stage: int, **figures: int | None) -> None:
    """Sets memory figures of one pipeline stage."""
    send("rank", stage=stage, figures=figures)


def gap(sentence: str) -> None:
    """Records something that was skipped, and that does not change the outcome."""
    note(gaps=[sentence])
