"""What a config states, and under which key, so that a finding can name the key."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from doctor.facts.model import Model
from doctor.models.figures import Config, text_section

LARGEST_FIGURE = 2**40


class Figure(NamedTuple):
    key: str
    value: int
    is_default: bool = False

    def __str__(self) -> str:
        return f"{self.key} is {self.value:,}" + (" by default" if self.is_default else "")


class Stated:
    """The figures of a text model. The file's value under any of a figure's keys wins over a default."""

    def __init__(self, config: Config, defaults: Config | None = None) -> None:
        self.config, self.text, self._defaults = config, text_section(config), defaults or {}
        self.knows_defaults = bool(defaults)

    @classmethod
    def of(cls, model: Model) -> "Stated":
        return cls(model.config, model.implementation.defaults if model.implementation else None)

    def get(self, *keys: str) -> Any:
        sections = (self.text, self.config, self._defaults)
        return next((section[key] for section in sections for key in keys if section.get(key) is not None), None)

    def figure(self, *keys: str) -> Figure | None:
        """Gives None unless it is one positive number, for all layers."""
        unset = {key: value for key, value in self._defaults.items() if key not in self.text}
        for section in (self.text, unset):
            for key in keys:
                if section.get(key) is not None:
                    return Figure(key, section[key], section is unset) if is_size(section[key]) else None
        return None

    def number(self, *keys: str) -> int:
        figure = self.figure(*keys)
        return figure.value if figure else 0

    def numbers_like(self, pattern: str) -> set[int]:
        """Collects the sizes under every key that matches, however deep, since families name their variants freely."""
        entries = (*_entries(self.text), *(each for each in self._defaults.items() if each[0] not in self.text))
        return {value for key, value in entries if is_size(value) and re.search(pattern, key)}

    def has_key_like(self, pattern: str) -> bool:
        return any(value and re.search(pattern, key) for key, value in _entries(self.text))


def by_layer(listed: Any, layer: int) -> int:
    """Gives a layer's entry in a list of sizes or switches, and 0 if there is none."""
    entry = listed[layer] if isinstance(listed, list) and layer < len(listed) else 0
    return entry if is_size(entry) else 0


def is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < LARGEST_FIGURE


def _entries(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Walks a section, but not into the configs of a model's other parts."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not re.search("vis|audio|quantization|label", name):
                yield from _entries(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _entries(item, key)
    else:
        yield key, value
