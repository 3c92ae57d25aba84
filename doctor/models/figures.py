"""Reads a config's figures. Configs nest them, rename them and omit those that have defaults."""

from typing import Any

Config = dict[str, Any]

TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")


class BadConfig(ValueError):
    pass


def text_section(config: Config) -> Config:
    for key in TEXT_SECTIONS:
        if isinstance(config.get(key), dict):
            return text_section(config[key])
    return config


class Figures:
    """Looks in each of several configs in turn. The file's value under any of a figure's names wins over a default."""

    def __init__(self, *layers: Config) -> None:
        self._layers = layers

    def get(self, *names: str) -> Any:
        for layer in self._layers:
            if present := [layer[name] for name in names if name in layer]:
                return next((value for value in present if value is not None), None)
        return None

    def number(self, *names: str) -> int:
        value = self.get(*names)
        if isinstance(value, list):  # by layer
            value = max((item for item in value if isinstance(item, int)), default=None)
        if value is not None and (not isinstance(value, int | float) or not -1 <= value < 2**62):
            name = next(name for name in names if self.get(name) is not None)
            raise BadConfig(f"{name} is {value!r}, where a positive number belongs")
        return max(int(value or 0), 0)

    def section(self, *names: str) -> "Figures":
        value = self.get(*names)
        return Figures(value if isinstance(value, dict) else {})


class Underivable(Exception):
    """Says why a config alone does not tell what the weights are."""
