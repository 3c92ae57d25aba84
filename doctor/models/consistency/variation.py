"""The ways in which layers differ by design."""

import itertools
import re
from typing import Any

from doctor.models.keys import EXPERTS
from doctor.models.stated import Stated

COUNTS_LAYERS = re.compile(r"layer|dense|first|last")
FEED_FORWARD = re.compile(r"mlp|moe|dense|expert|ffn|feed_?forward|router|intermediate")
NOT_A_PART_OF_THE_DEPTH = re.compile(r"nextn|mtp|freq|step|interval|period")


class LayerVariation:
    def __init__(self, stated: Stated, depth: int) -> None:
        self._section, self._depth = stated.text, depth
        self.experts_are_counted = stated.figure(*EXPERTS) is not None  # so every layer has as many

    def explains(self, some: set[int], others: set[int], module: str) -> bool:
        """Says whether the config, or a regular pattern, sets these layers apart from those in that module."""
        if some & others:
            return False
        keys = (key for key in self._section if FEED_FORWARD.search(module) or not FEED_FORWARD.search(key))
        return _is_regular(some, others) or any(self._sets_apart(key, self._section[key], some, others) for key in keys)

    def _sets_apart(self, key: str, value: Any, some: set[int], others: set[int]) -> bool:
        is_by_layer = isinstance(value, list | str) and len(value) >= self._depth and _is_by_layer(key, value)
        if is_by_layer and {repr(value[layer]) for layer in some}.isdisjoint(repr(value[layer]) for layer in others):
            return True
        return bool(COUNTS_LAYERS.search(key)) and self._selects(key, value, some, others)

    def _selects(self, key: str, value: Any, some: set[int], others: set[int]) -> bool:
        if isinstance(value, list | dict):
            listed = {int(item) for item in value if re.fullmatch(r"[0-9]{1,4}", str(item))}
            return _separates(listed, some, others)
        if type(value) is int and 0 < value < self._depth and not NOT_A_PART_OF_THE_DEPTH.search(key):
            layers = range(self._depth - value, self._depth) if "shared" in key or "last" in key else range(value)
            return some == set(layers) or others == set(layers)
        return False


def _is_by_layer(key: str, value: list[Any] | str) -> bool:
    """Tells a list with an entry for each layer from one of layers' numbers, or of something else."""
    return "pattern" in key if isinstance(value, str) else not re.search("token|architectures|id(xs?|s)$|indices", key)


def _separates(listed: set[int], some: set[int], others: set[int]) -> bool:
    return (some <= listed and not others & listed) or (others <= listed and not some & listed)


def _is_regular(some: set[int], others: set[int]) -> bool:
    """Tells whether the layers lie at either end or recur at a fixed step, which lost files would not cause."""
    if len(some) < 2:
        return False
    return max(some) < min(others) or min(some) > max(others) or _is_periodic(some) or _is_periodic(others)


def _is_periodic(layers: set[int]) -> bool:
    steps = {after - before for before, after in itertools.pairwise(sorted(layers))}
    return len(layers) > 2 and len(steps) == 1 and steps != {1}
