"""Picks the few rows of a passage that deserve a close look, using only operations that run at the speed of C."""

import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise

from doctor.diagnosis.passages import Passage
from doctor.diagnosis.phrases import Wording, squeezed, vocabulary, wording
from doctor.diagnosis.signatures import wordings
from doctor.diagnosis.tables import knowledge

EXCEPTIONS = ("Error:", "Exception:", "AssertionError", "NotImplementedError")
REPEATS_KEPT = 4  # at each end of a flood of rows that differ only in their figures


def notable_rows(passage: Passage) -> list[int]:
    text = "\n".join(passage.rows)
    words = vocabulary(text)
    letters = squeezed(text).split(b"\n")
    joined, ends = b"".join(letters), list(accumulate(map(len, letters)))
    is_used = functools.cache(words.__contains__)

    def rows_with(wanted: Iterable[Wording]) -> set[int]:
        rows = set()
        for phrase in {each.phrase for each in wanted if all(map(is_used, each.words))}:
            at = joined.find(phrase)
            while at >= 0:
                row = bisect_right(ends, at)
                rows.add(row)
                at = joined.find(phrase, ends[row])
        return {row for row in rows if row in passage.fresh}

    rare, routine = _wanted()
    notable = _without_floods(rows_with(rare), letters)
    # A busy server logs a success for each request; the last of each unbroken run tells as much as all of them.
    in_order = sorted(notable | rows_with(routine))
    return [row for row, after in pairwise([*in_order, -1]) if row in notable or after in notable or after < 0]


@functools.cache
def _wanted() -> tuple[list[Wording], list[Wording]]:
    milestones = knowledge().milestone
    rare = [source for name, sources in milestones.items() if name != "served" for source in sources]
    known = [words for words, _ in wordings()]
    return [*known, *map(wording, [*rare, *EXCEPTIONS])], [*map(wording, milestones["served"])]


def _without_floods(rows: set[int], letters: list[bytes]) -> set[int]:
    alike = defaultdict(list)
    for row in sorted(rows):
        alike[letters[row]].append(row)
    return {row for same in alike.values() for row in (*same[:REPEATS_KEPT], *same[-REPEATS_KEPT:])}
