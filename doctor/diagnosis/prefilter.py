"""Picks the few rows of a passage that deserve a close look, using only operations that run at the speed of C."""

import functools
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, pairwise

from doctor.diagnosis.errors import RAISED_PHRASES, STATED_PHRASES
from doctor.diagnosis.passages import AHEAD, CONTEXT, Passage
from doctor.diagnosis.phrases import LogPattern, letters_of, log_pattern, vocabulary
from doctor.diagnosis.signatures import wordings
from doctor.diagnosis.tables import ANSWERS, knowledge
from doctor.diagnosis.tracebacks import closing_row

REPEATS_KEPT = 4  # at each end of a flood of rows that differ only in their figures
ERRORS_KEPT = 24  # at each end of a passage that is full of different ones
FRAME = r'\.py", line \d'


def notable_rows(passage: Passage, index: "Index") -> list[int]:
    notable = {row for words in _rare() for row in _ends(index.rows_for(words), ERRORS_KEPT)}
    for phrases in (RAISED_PHRASES, STATED_PHRASES):
        notable.update(_ends(index.without_floods(index.rows_with(map(log_pattern, phrases))), ERRORS_KEPT))
    notable.update(_ends_of_tracebacks(index, passage))
    # One failed request stands for those that successes follow, which are counted apart.
    notable.update(map(index.row_of_place, islice(index.places(map(log_pattern, knowledge().milestone["failed"])), 1)))
    bounds = [passage.fresh.start - 1, *sorted(notable), passage.fresh.stop]
    for before, after in pairwise(bounds):
        notable.update(_last_answers(index, range(before + 1, after)))
    return sorted(notable)


class Index:
    """Finds phrases in a passage's fresh rows, however they were wrapped."""

    def __init__(self, passage: Passage) -> None:
        self._rows, self._fresh = passage.rows, passage.fresh
        self._first = max(0, passage.fresh.start - AHEAD)
        text = "\n".join(passage.rows[self._first : passage.fresh.stop + CONTEXT])
        self._is_used = functools.cache(vocabulary(text).__contains__)
        self._letters = letters_of(text).split(b"\n")
        self._joined, self._starts = b"".join(self._letters), [0, *accumulate(map(len, self._letters))]

    def rows_with(self, wanted: Iterable[LogPattern], with_context: bool = False) -> list[int]:
        rows = set()
        for phrase in {each.phrase for each in wanted if self._may_hold(each)}:
            at = self._joined.find(phrase)
            while at >= 0:
                row = self._row_at(at)
                rows.add(row)
                at = self._joined.find(phrase, self._start_of(row + 1))
        return sorted(row for row in rows if with_context or row in self._fresh)

    def rows_for(self, words: LogPattern) -> list[int]:
        """Finds a pattern's rows. Where its phrase is as common as the "error" of "Error 804", all of it must match."""
        rows = self.without_floods(self.rows_with([words])) if self._may_hold(words) else []
        return rows if len(rows) <= 2 * REPEATS_KEPT else [row for row in rows if self._matches(words, row)]

    def places(self, wanted: Iterable[LogPattern]) -> Iterator[int]:
        """Yields the place in the fresh rows' text of every match, floods included. Case counts, which is faster."""
        for words in filter(self._may_hold, wanted):
            yield from (found.start() for found in re.finditer(words.source, self._fresh_text))

    def row_of_place(self, place: int) -> int:
        return self._fresh.start + self._fresh_text.count("\n", 0, place)

    @functools.cached_property
    def _fresh_text(self) -> str:
        return "\n".join(self._rows[self._fresh.start : self._fresh.stop])

    def last_match(self, wanted: Iterable[LogPattern], rows: range) -> int | None:
        last = None
        for words in wanted:
            if rows and self._may_hold(words):
                candidates = self._backwards(words.phrase, rows)
                matching = (row for row in candidates if words.regex.search("".join(self._rows[row : row + 2])))
                if (found := next(matching, None)) is not None:
                    last, rows = found, range(found + 1, rows.stop)
        return last

    def without_floods(self, rows: list[int]) -> list[int]:
        alike = defaultdict(list)
        for row in rows:
            alike[self._letters[row - self._first]].append(row)
        return sorted(row for same in alike.values() for row in _ends(same, REPEATS_KEPT))

    def _may_hold(self, words: LogPattern) -> bool:
        return all(map(self._is_used, words.words))

    def _backwards(self, phrase: bytes, rows: range) -> Iterator[int]:
        start, stop = self._start_of(rows.start), self._start_of(rows.stop)
        while (at := self._joined.rfind(phrase, start, stop + len(phrase) - 1)) >= 0:
            row = self._row_at(at)
            yield row
            stop = self._start_of(row)

    def _matches(self, words: LogPattern, row: int) -> bool:
        """Matches a row, alone or with the next, which may hold the rest of a line that lost a space as it wrapped."""
        own, pair = self._rows[row], self._rows[row : row + 2]
        return any(map(words.regex.search, (own, " ".join(pair), "".join(pair))))

    def _row_at(self, letter: int) -> int:
        return self._first + bisect_right(self._starts, letter) - 1

    def _start_of(self, row: int) -> int:
        return self._starts[row - self._first]


def _ends_of_tracebacks(index: Index, passage: Passage) -> Iterator[int]:
    """Yields the row of each exception, whose class may have any name, or else the last frame that the log has."""
    frames = index.rows_with([log_pattern(FRAME)], with_context=True)
    last_frames = [row for row, following in pairwise([*frames, -1]) if not 0 < following - row <= 3]
    for frame in _ends(index.without_floods(last_frames), ERRORS_KEPT):
        if (row := closing_row(passage.rows, frame) or frame) in passage.fresh:
            yield row


def _last_answers(index: Index, rows: range) -> Iterator[int]:
    """Yields the last successful request, and the last of each other kind after it. A busy server logs them all."""
    for name in ANSWERS:
        row = index.last_match(map(log_pattern, knowledge().milestone[name]), rows)
        if row is not None:
            yield row
            rows = range(row + 1, rows.stop) if name == "served" else rows


@functools.cache
def _rare() -> list[LogPattern]:
    milestones = [
        source for name, sources in knowledge().milestone.items() if name not in ANSWERS for source in sources
    ]
    return [*(words for words, _ in wordings()), *map(log_pattern, milestones)]


def _ends(rows: list[int], count: int) -> list[int]:
    return rows if len(rows) <= 2 * count else [*rows[:count], *rows[-count:]]
