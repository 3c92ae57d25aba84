"""Follows a server through its log, and keeps the clues that it did not survive."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from doctor.diagnosis.clues import Clue, Reached
from doctor.diagnosis.errors import ErrorForm
from doctor.diagnosis.levels import Level
from doctor.diagnosis.passages import BEHIND
from doctor.diagnosis.phrases import letters_of
from doctor.diagnosis.tables import Circumstance, Signature

UNKNOWN_KEPT = 12  # different errors of each form and level
OUTLIVED_KEPT = 48
STAGE_AFTER = {"connecting": "devices", "loading": "loading", "loaded": "warmup"}

_FAILED_IMPORT = re.compile(r"ImportError|ModuleNotFoundError|cannot open shared object|undefined symbol")
# A client can bring these about, by naming an adapter or a feature that is not there.
_CAUSED_BY_REQUESTS = ("model.", "engine.")


@dataclass
class History:
    started: bool = False
    died: bool = False
    stage: str | None = None
    circumstances: dict[Circumstance, Clue] = field(default_factory=dict)
    _stopping: bool = False
    _restarted: bool = False
    _first: dict[object, Clue] = field(default_factory=dict)  # few clues of each kind, so memory is bounded
    _outlived: dict[object, Clue] = field(default_factory=dict)  # the errors that a successful request followed
    _unknown: Counter[object] = field(default_factory=Counter)

    def note(self, event: Clue | Reached) -> None:
        if self._restarted:
            return
        if isinstance(event, Reached):
            self._reach(event)
        elif isinstance(event.known, Circumstance):
            self.circumstances.setdefault(event.known, event)
        elif not self._stopping:
            if event.keeps_logging and event.level == Level.ERROR:
                self._note_normal_record()
            self._keep(replace(event, stage=self.stage, survived=self._survives(event)))
            self.died |= event.is_fatal

    def clues(self) -> list[Clue]:
        """Lists the clues in the log's order. There are none for a server that started and seems to work still."""
        clues = list(self._first.values())
        return clues if self.died or not self.started or any(map(_is_trouble, clues)) else []

    def outlived(self) -> list[Clue]:
        """Lists the errors that count after all if the server fails too often, though it answered after each."""
        return [replace(clue, survived=False) for clue in self._outlived.values()]

    @property
    def outlived_an_exception(self) -> bool:
        return any(clue.error.form == ErrorForm.RAISED for clue in self._outlived.values())

    def _note_normal_record(self) -> None:
        """Notes that an ordinary record follows every clue so far, as it follows the last of a run of errors."""
        if not all(clue.keeps_logging for clue in self._first.values()):
            followed = [replace(clue, keeps_logging=True) for clue in self._first.values()]
            self._keep_only(replace(clue, survived=clue.survived or self._survives(clue)) for clue in followed)

    def _survives(self, clue: Clue) -> bool:
        """Tells whether the server survived an error. While it starts, its other workers outlast one that dies."""
        if not clue.keeps_logging or clue.is_fatal or _breaks_the_server(clue) or clue.error.form == ErrorForm.ANSWER:
            return False
        return self.started or not (clue.known or clue.error.form == ErrorForm.RAISED or clue.error.traceback.rows)

    def _keep(self, clue: Clue) -> None:
        kind = (clue.known, clue.level, bool(clue.subject), clue.survived, clue.error.form)
        key = kind if clue.known else (kind, letters_of(clue.text))
        if key not in self._first and self._unknown[kind] < UNKNOWN_KEPT:
            self._first[key] = clue
            self._unknown[kind] += 1

    def _keep_only(self, clues: Iterable[Clue]) -> None:
        kept, self._first, self._unknown = list(clues), {}, Counter()
        for clue in kept:
            self._keep(clue)

    def _reach(self, reached: Reached) -> None:
        milestone = reached.milestone
        if self.died:
            # Replies still in flight fix nothing, and a second run must not be mixed with the one that died.
            self._restarted = milestone == "ready"
        elif milestone == "stopping":
            self._stopping = self.started and all(clue.survived or not _is_trouble(clue) for clue in self.clues())
        elif milestone == "starting":
            self._begin_again()
        elif milestone in STAGE_AFTER:
            self._advance(STAGE_AFTER[milestone])
        elif milestone == "refused":
            self._keep_only(clue for clue in self._first.values() if not _is_the_clients(clue, reached.line))
        else:
            self.started, self.stage = True, "serving"
            self._stopping &= milestone == "served"
            self._outlived = self._with_outlived() if milestone == "served" else {}
            self._keep_only([])

    def _with_outlived(self) -> dict[object, Clue]:
        errors = {key: clue for key, clue in self._first.items() if clue.level > Level.WARNING}
        new = {key: clue for key, clue in errors.items() if key not in self._outlived}
        return self._outlived | new if len(self._outlived) < OUTLIVED_KEPT else self._outlived

    def _begin_again(self) -> None:
        """Forgets a run that was stopped in good order, which says nothing for the next one in the same log."""
        if self._stopping:
            self.started, self.stage, self._stopping = False, None, False
            self._keep_only([])

    def _advance(self, stage: str) -> None:
        self._stopping = False
        if stage != self.stage:
            self.stage = stage
            self._keep_only(map(_left_behind, self._first.values()))


def _left_behind(clue: Clue) -> Clue:
    """Demotes a clue once the engine reaches its next stage: it did not need what it failed to import or use."""
    if clue.error.form == ErrorForm.ANSWER:
        return clue
    if _FAILED_IMPORT.search(clue.text) or (clue.error.form == ErrorForm.STATED and clue.keeps_logging):
        return replace(clue, level=Level.WARNING)
    return replace(clue, survived=True)


def _is_the_clients(clue: Clue, refusal_line: int) -> bool:
    """Tells whether the server held an error against the request, by answering with a status of 4xx."""
    is_recent = refusal_line - clue.line < BEHIND
    return (
        is_recent and clue.stage == "serving" and clue.error.form != ErrorForm.ANSWER and not _breaks_the_server(clue)
    )


def _is_trouble(clue: Clue) -> bool:
    """Says whether the clue keeps a server that has started from being called well."""
    if clue.survived:
        return clue.level == Level.ERROR and clue.error.form == ErrorForm.RAISED
    return _breaks_the_server(clue) or clue.level >= (Level.ERROR if clue.known else Level.PLAIN)


def _breaks_the_server(clue: Clue) -> bool:
    known = clue.known
    return (
        isinstance(known, Signature) and clue.level > Level.WARNING and not known.cause.startswith(_CAUSED_BY_REQUESTS)
    )
