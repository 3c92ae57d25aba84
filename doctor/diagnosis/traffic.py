"""Counts how a running server answered, since one success does not make up for many errors."""

import re
from collections import Counter, deque
from typing import Literal

from doctor.diagnosis.phrases import log_pattern
from doctor.diagnosis.prefilter import Index
from doctor.diagnosis.tables import ANSWERS, knowledge
from doctor.diagnosis.tracebacks import CHAINING, HEADING
from doctor.facts.report import Requests

RECENT = 1000  # the requests by which a server is judged
# With both, it is failing.
LEAST_ERRORS = 3
LEAST_SHARE = 0.1

Outcome = Literal["served", "failed", "raised"]


class Traffic:
    def __init__(self) -> None:
        self._total: Counter[Outcome] = Counter()
        self._recent: deque[Outcome] = deque(maxlen=RECENT)
        self._unanswered = 0  # tracebacks since the last reply
        self._is_chained = False

    def count(self, index: Index) -> None:
        milestones = knowledge().milestone
        sources: dict[str, tuple[str, ...]] = {name: milestones[name] for name in ("ready", *ANSWERS)}
        sources |= {"traceback": (re.escape(HEADING),), "chain": CHAINING}
        events = [(at, name) for name, each in sources.items() for at in index.places(map(log_pattern, each))]
        for _, name in sorted(events):
            self._note(name)

    @property
    def requests(self) -> Requests:
        return Requests(served=self._total["served"], failed=self._total["failed"], tracebacks=self._total["raised"])

    def is_failing(self, tracebacks_count: bool) -> bool:
        errors = self._recent.count("failed") + tracebacks_count * self._recent.count("raised")
        return errors >= max(LEAST_ERRORS, LEAST_SHARE * len(self._recent))

    def _note(self, event: str) -> None:
        if event == "served":
            while self._unanswered:  # no status says whose fault they were
                self._unanswered -= 1
                self._add("raised")
            self._add("served")
        elif event in ("chain", "traceback"):
            self._unanswered += event == "traceback" and not self._is_chained
            self._is_chained = event == "chain"
        else:
            self._unanswered = 0
            if event == "failed":
                self._add("failed")
            elif event == "ready":
                self._total.clear()
                self._recent.clear()

    def _add(self, outcome: Outcome) -> None:
        self._total[outcome] += 1
        self._recent.append(outcome)
