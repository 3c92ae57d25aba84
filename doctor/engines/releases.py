"""What changed in which release of an engine: sourced data, resolved to one typed value."""

import functools
from pathlib import Path
from typing import Any, Generic

import msgspec

from doctor.engines.deploy import Behaviour
from doctor.facts.base import Fact, release
from doctor.scan_cache import remembered, text_identity

Version = tuple[int, ...]


class Trait(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One field of an engine's behaviour, through its releases."""

    since: dict[str, Any]  # a release: the value from it on
    source: str  # where the engine's source shows it: a release, a file, and a name within that
    adds: bool = False  # each list or table adds to those before it
    only_if_known: bool = False  # it takes something away, so a release that is merely assumed keeps the first value

    def value_in(self, version: Version, is_known: bool) -> Any:
        history = sorted(self.since.items(), key=lambda change: release(change[0]))
        reached = [value for first, value in history if release(first) <= version]
        if self.adds and isinstance(history[0][1], dict):
            return {key: value for table in reached for key, value in table.items()}
        if self.adds:
            return [item for items in reached for item in items]
        return reached[-1] if reached and (is_known or not self.only_if_known) else history[0][1]


class History(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    newest: str = ""  # the last release whose source was read
    rules_age: bool = True  # False where nearly all is read from the installed copy
    trait: dict[str, Trait] = {}


class Releases(Generic[Behaviour]):
    """An engine's behaviour by release. `file` has a [trait.NAME] table for each field, and no other is allowed."""

    def __init__(self, behaviour: type[Behaviour], file: Path | None = None) -> None:
        self._behaviour, self._file = behaviour, file
        self._resolved: dict[tuple[Version, bool], Behaviour] = {}

    @functools.cached_property
    def history(self) -> History:
        if not self._file:
            return History(rules_age=False)
        text = self._file.read_text(encoding="utf-8")
        return remembered(
            ("releases",), [text_identity(text)], History, lambda: msgspec.toml.decode(text, type=History)
        )

    @functools.cached_property
    def newest(self) -> Version:
        return release(self.history.newest)

    def validate(self) -> None:
        """Raises ValueError unless every release has a behaviour."""
        try:
            self._validate()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{self._file or 'its releases'}: {error}") from error

    def _validate(self) -> None:
        traits = self.history.trait
        if self._file and not self.newest:
            raise ValueError("`newest` must name the last release that was read")
        if unknown := traits.keys() - set(self._behaviour.__struct_fields__):
            raise ValueError(f"the trait {min(unknown)} is no field of {self._behaviour.__name__}")
        for name, trait in traits.items():
            if not trait.since or not all(map(release, trait.since)):
                raise ValueError(f"each key of {name}'s `since` must be a release, and it needs one")
        # Each value is tried once, which is far quicker than resolving each release.
        first = {name: next(iter(trait.since.values())) for name, trait in traits.items()}
        changes = ({name: value} for name, trait in traits.items() for value in trait.since.values())
        for change in ({}, *changes):
            msgspec.convert(first | change, self._behaviour)

    def is_beyond(self, version: Version) -> bool:
        """Tells whether a release is newer than the written rules. A patch release changes none of them."""
        return self.history.rules_age and version[:2] > self.newest[:2]

    def behaviour(self, version: Version, is_known: bool = True) -> Behaviour:
        if (version, is_known) not in self._resolved:
            padded = (*version, 0, 0)  # so that 0.9 counts as 0.9.0
            values = {name: trait.value_in(padded, is_known) for name, trait in self.history.trait.items()}
            self._resolved[version, is_known] = msgspec.convert(values, self._behaviour)
        return self._resolved[version, is_known]
