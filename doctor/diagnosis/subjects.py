"""Classifies an error that no signature knows, by its words, the code that raised it and the stage of the start-up."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from doctor.data import table
from doctor.diagnosis.wrappers import unwrapped
from doctor.facts import Fact

SUMMARY_LENGTH = 160
NO_STAGE = ""  # how the table spells None, which TOML lacks

# A folder's or a model's name, a list of choices and a dump of arguments may hold any word at all.
_ASIDES = re.compile(r"(?<![\w/])(?!/dev/)[\w.~:@-]*/[\w./~:@-]*?(?=[\w-]+\.[a-z]+\b[^/]|[^\w./~:@-]|$)|\['.*?'\]")
_SENTENCE_END = re.compile(r"(?<=[\w)'\"`]\.)\s+(?=[A-Z])")
_FLAGS = re.I | re.S | re.M


class Subject(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cause: str
    says: str
    confirm: str
    stages: tuple[str, ...] = ()
    about: str | None = None
    within: str | None = None
    broad: bool = False
    needs_split: bool = False


class StartupStage(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    doing: str
    within: str | None = None


class _Table(Fact, frozen=True, forbid_unknown_fields=True):
    subject: tuple[Subject, ...]
    stage: dict[str, StartupStage]
    settings: dict[str, str]


@dataclass(frozen=True)
class Classification:
    """A subject that fits an error, and on what grounds."""

    subject: Subject
    by_words: bool
    by_place: bool

    @property
    def is_specific(self) -> bool:
        """Says that the words are the subject's own."""
        return self.by_words and not self.subject.broad

    @property
    def by_stage(self) -> bool:
        return bool(self.subject.stages)


@functools.cache
def subjects() -> _Table:
    return table("subjects", _Table)


def classify(words: str, places: Sequence[str], stage: str | None, may_be_split: bool = False) -> list[Classification]:
    """Lists the subjects that fit, the best first. The last of the table fits any error."""
    words = _ASIDES.sub(" ", f"{words} ")
    # A message opens with what went wrong, inside its wrappers. Its advice, which follows, may name anything.
    for part in (unwrapped(_first_sentence(words)), _first_sentence(words), words):
        fitting = [each for each in _fitting(part, places, stage) if may_be_split or not each.subject.needs_split]
        if fitting[0].is_specific:
            break
    return fitting


def stage_of(places: Sequence[str]) -> str | None:
    """Gives the stage that a traceback's frames belong to. They come outermost first, and the innermost decides."""
    known = [(name, stage.within) for name, stage in subjects().stage.items() if stage.within]
    return next((name for place in reversed(places) for name, within in known if re.search(within, place)), None)


def opening(message: str) -> str:
    """Gives as much of a message as suits a summary."""
    sentence = _first_sentence(message)
    return sentence if len(sentence) <= SUMMARY_LENGTH else f"{sentence[:SUMMARY_LENGTH]}..."


def _first_sentence(message: str) -> str:
    return _SENTENCE_END.split(" ".join(message.split()), maxsplit=1)[0].rstrip(".")


def _fitting(words: str, places: Sequence[str], stage: str | None) -> list[Classification]:
    fitting = []
    for subject in subjects().subject:
        if subject.stages and (stage or NO_STAGE) not in subject.stages:
            continue
        by_words = bool(subject.about and re.search(subject.about, words, _FLAGS))
        by_place = bool(subject.within and re.search(subject.within, "\n".join(places), _FLAGS))
        if by_words or by_place or not (subject.about or subject.within):
            fitting.append(Classification(subject, by_words, by_place))
    return fitting
