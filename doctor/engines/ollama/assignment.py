"""Fills GPUs with a model's layers, the last layer first, as assignLayers in Ollama's llm/server.go of 0.24 does."""

import bisect
from collections.abc import Sequence
from itertools import accumulate

STEPS = 1000  # in the search for an even share of each GPU
FORCED_STEPS = 1000 * STEPS  # num_gpu is obeyed, however little room there is


class LayerAssignment:
    """The GPUs that layers go to. `sizes` are the layers' bytes, and `rooms` each GPU's place and free bytes."""

    def __init__(self, sizes: Sequence[int], rooms: Sequence[tuple[int, float]], is_forced: bool = False) -> None:
        self._size_of_last = list(accumulate(reversed(sizes), initial=0))  # by the number of layers
        self._rooms, self._steps = rooms, FORCED_STEPS if is_forced else STEPS
        self.layers = sum(self._counts(self._steps))  # as many of the last ones as fit

    def places(self) -> list[int]:
        """Gives the places of those layers, with the least share of each room that holds so many."""
        step = bisect.bisect_left(range(self._steps), self.layers, key=lambda step: sum(self._counts(step)))
        counts = zip(self._rooms, self._counts(step), strict=True)
        return [place for (place, _), count in counts for _ in range(count)]

    def _counts(self, step: int) -> list[int]:
        """Gives the number of layers in each room. The last layers go to the last GPU."""
        counts, placed = [], 0
        for _, room in reversed(self._rooms):
            reached = bisect.bisect(self._size_of_last, self._size_of_last[placed] + room * step / STEPS) - 1
            counts.append(reached - placed)
            placed = reached
        return counts[::-1]
