"""Follows a server through its log, and keeps the clues that it did not outlive."""

import re
from dataclasses import dataclass, field, replace

from doctor.diagnosis.clues import Clue, Level
from doctor.diagnosis.tables import Milestone, Signature

_FAILED_IMPORT = re.compile(r"ImportError|ModuleNotFoundError|cannot open shared object|undefined symbol")
# A client can bring these about, by naming an adapter or a feature that is not there.
_CAUSED_BY_REQUESTS = ("model.", "engine.")


@dataclass
class History:
    started: bool = False
    died: bool = False
    _stopping: bool = False
    _restarted: bool = False
    _first: dict[object, Clue] = field(default_factory=dict)  # one clue of each kind, so memory is bounded

    def note(self, event: Clue | Milestone) -> None:
        if self._restarted:
            return
        if not isinstance(event, Clue):
            self._reach(event)
        elif not self._stopping:
            self._keep(event)
            self.died |= bool(event.known and event.known.fatal)

    def clues(self) -> list[Clue]:
        """In the order of the log. Empty for a server that started and, as far as the log shows, still works."""
        clues = list(self._first.values())
        if self.died or not self.started or any(map(_breaks_the_server, clues)):
            return clues
        # No request succeeded after these. They prove no cause, but neither is the server known to be well.
        return [replace(clue, known=None) for clue in clues if clue.level == Level.ERROR]

    def _keep(self, clue: Clue) -> None:
        self._first.setdefault((clue.known, clue.level, bool(clue.subject)), clue)

    def _reach(self, milestone: Milestone) -> None:
        if self.died:
            # Replies still in flight mend nothing, and a second run must not be mixed with the one that died.
            self._restarted = milestone == "ready"
        elif milestone == "stopping":
            self._stopping = self.started and not self.clues()
        elif milestone == "loading":
            self._stopping = False
            self._forgive_imports()
        else:
            self.started = True
            self._stopping &= milestone == "served"
            self._first.clear()

    def _forgive_imports(self) -> None:
        """An engine that goes on to load the model did not need what it failed to import."""
        clues, self._first = self._first.values(), {}
        for clue in clues:
            self._keep(replace(clue, level=Level.WARNING) if _FAILED_IMPORT.search(clue.text) else clue)


def _breaks_the_server(clue: Clue) -> bool:
    known = clue.known
    return (
        isinstance(known, Signature) and clue.level > Level.WARNING and not known.cause.startswith(_CAUSED_BY_REQUESTS)
    )
