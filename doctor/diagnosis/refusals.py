"""Files an engine's refusal in a dry run under the check that owns it."""

import re

from doctor.diagnosis.signatures import recognise
from doctor.diagnosis.subjects import classify, opening
from doctor.facts import Fact, Fix
from doctor.facts.runs import Failure

WORDS_SHOWN = 1500
OUT_OF_MEMORY = Fix("Quantize the model, split it across more GPUs, or use larger ones.")
CORRECT_COMMAND = Fix("Correct the command as the engine's message says.")
MEND_TEMPLATE = Fix("See which messages the chat template takes, or give the server another.", only_confirms=True)
REINSTALL = "Reinstall it in a release that the engine asks for. `pip check` lists those that clash."


class EngineError(Fact, frozen=True, kw_only=True):
    """An error as a dry run's child reports it."""

    type: str
    message: str
    place: str = ""
    engine_place: str | None = None  # the engine's own last frame
    missing_module: str | None = None  # or one that broke while it was imported
    imported_by: str | None = None  # the place of that import, outside the engine
    out_of_memory: bool = False
    of_template: bool = False  # the chat template raised it, so the server runs and refuses every chat

    @property
    def words(self) -> str:
        return " ".join((f"{self.type}: {self.message}" if self.type else self.message).split())


def failure_of(error: EngineError, stage: str, engine: str) -> Failure:
    evidence = (f"{engine} says: {error.words[:WORDS_SHOWN]}", *_places(error))
    if error.out_of_memory:
        summary = f"{engine} runs out of GPU memory at start-up"
        return Failure(cause="memory.vram", summary=summary, evidence=evidence, fix=OUT_OF_MEMORY)
    if error.missing_module:
        return _of_package(error, error.missing_module, engine, evidence)
    if error.of_template:
        summary = f"{engine} starts, and its chat template refuses every chat: {opening(error.message)}"
        return Failure(cause="model.files", summary=summary, evidence=evidence[:1], fix=MEND_TEMPLATE)
    # A parser's complaint quotes the user's words, which may look like any message.
    if stage != "arguments" and (known := recognise(error.words)):
        return known.failure(*evidence)
    subject = classify(error.words, [error.place, error.engine_place or ""], stage)[0].subject
    summary = f"{engine} refuses to start: {opening(error.message if ' ' in error.message else error.words)}"
    fix = CORRECT_COMMAND if stage == "arguments" else Fix(subject.confirm, only_confirms=True)
    return Failure(cause=subject.cause, summary=summary, evidence=evidence, fix=fix)


def _places(error: EngineError) -> list[str]:
    if error.engine_place and error.engine_place != error.place:
        return [f"Raised at {error.place}, called from {error.engine_place}"]
    return [f"Raised at {error.place}"] if error.place else []


def _of_package(error: EngineError, module: str, engine: str, evidence: tuple[str, ...]) -> Failure:
    package = module.partition(".")[0]
    is_absent = module == package and re.search(r"No module named|not installed|pip install", error.message)
    if package == engine and error.imported_by:
        summary = f"A plugin imports what this release of {engine} does not have, from {module}"
        fix = f"Update the code at {error.imported_by} for this release, or use the release that it was written for."
    elif is_absent:
        summary, fix = f"{engine} needs {package} for this deploy, and it is not installed", f"Install {package}."
    else:
        summary, fix = f"{package} breaks when {engine} imports {'it' if module == package else module}", REINSTALL
    return Failure(cause="engine.packages", summary=summary, evidence=evidence, fix=Fix(fix), subject=package)
