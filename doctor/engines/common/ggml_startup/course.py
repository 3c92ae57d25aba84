"""The loads that make up a dry run, and the answer that follows from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from doctor.engines.common.ggml_startup.complaints import Complaint
from doctor.engines.common.ggml_startup.copies import Copies, affordable, is_large
from doctor.facts import GIB
from doctor.machines.local.ram import observe_ram
from doctor.models.ggml_types import TensorTypes
from kernels_probe.channel import step

Answer = dict[str, Any]

WORKING_BYTES = GIB  # for the program, its vocabulary and a short context
WORDS_SHOWN = 200
ON_THE_CPU = "The dry run loaded the model on the CPU, with a short context."
LATER_LAYERS = "The tensors of the layers that the miniature lacks were not compared with the architecture's."


@dataclass(frozen=True)
class Ending:
    """How one load ended."""

    got_through: bool = False
    stage: str | None = None
    complaint: Complaint | None = None
    last_words: str = ""  # for an ending that no complaint explains
    gaps: tuple[str, ...] = ()


class Program(Protocol):
    name: str
    types: TensorTypes

    def read_headers(self, copies: Copies) -> Ending:
        """Loads a large model up to its weights, for which the program is denied the memory."""

    def serve(self, copies: Copies) -> Ending:
        """Loads all the copies, and sends the first request."""


def answer_of(program: Program, copies: Copies, scratch: Path) -> Answer:
    gaps, reached = [ON_THE_CPU], None
    if is_large(copies.model):
        step("reading the model's headers")
        headers = program.read_headers(copies)
        if refusal := _refusal(headers, copies):
            return refusal
        gaps, reached = (gaps, "weights") if headers.got_through else ([*gaps, LATER_LAYERS], None)
    reason = "Even one layer of the model is too large to load for a dry run."
    for small in affordable(copies, program.types, scratch):
        if small.bytes + WORKING_BYTES > observe_ram(Path("/")).available_bytes:
            reason = f"This machine lacks the RAM to load a copy of {small.bytes / GIB:.1f} GiB."
            continue
        step("loading a copy that has no values")
        ending = program.serve(small)
        if ending.got_through:
            return {"outcome": "starts", "stage": ending.stage, "gaps": [*gaps, *small.gaps, *ending.gaps]}
        if refusal := _refusal(ending, small):
            return refusal
        words = ending.complaint.words if ending.complaint else ending.last_words
        culprit = "a miniature of the model" if small.shrunk else "the dry run"
        reason = f"{program.name} stopped in a way that {culprit} may have caused ({words[:WORDS_SHOWN]})."
    return unknown(reason) | {"stage": reached}


def _refusal(ending: Ending, copies: Copies) -> Answer | None:
    complaint = ending.complaint
    if complaint is None or complaint.is_about_the_machine or complaint.rests_on in copies.shrunk:
        return None
    return refused(complaint)


def refused(complaint: Complaint) -> Answer:
    return {"outcome": "refused", "stage": complaint.stage, "error": {"type": "", "message": complaint.words}}


def unanswered(why: str) -> str:
    return f"The first request got no answer from weights that have no values ({why[:WORDS_SHOWN]})."


def unknown(reason: str) -> Answer:
    return {"outcome": "unknown", "reason": reason}
