"""Whether an embedder tells texts apart, and puts those that mean the same together."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

# The two of a pair share no word, since even random weights put texts together that do.
PARAPHRASES = (
    ("The puppy barked loudly.", "A dog made much noise."),
    ("Stock prices fell sharply.", "Shares lost their value."),
    ("She cooked dinner.", "A woman prepared the evening meal."),
    ("Heavy rain is coming.", "Expect wet weather soon."),
    ("My laptop won't boot.", "This computer fails to start."),
    ("Our team won the match.", "We beat them at football."),
)
TEXTS = tuple(text for pair in PARAPHRASES for text in pair)


def separation(vectors: Sequence[Sequence[float]]) -> dict[str, float]:
    """Takes an embedding for each of TEXTS. `ordered` is how often a pair is closer than two unrelated texts."""
    related: list[float] = []
    unrelated: list[float] = []
    for first, second in itertools.combinations(range(len(vectors)), 2):
        cosine = _cosine(vectors[first], vectors[second])
        (related if first // 2 == second // 2 else unrelated).append(cosine)
    ordered = statistics.fmean(near > far for near in related for far in unrelated)
    return {"ordered": round(ordered, 3), "unrelated_cosine": round(statistics.fmean(unrelated), 7)}


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return sum(a * b for a, b in zip(first, second)) / lengths if lengths else 1.0
