"""A value in a manifest, with the place where it was written."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from doctor.errors import UsageError
from doctor.facts.source import Source
from doctor.yaml_files import Document

QUANTITY = re.compile(r"\+?(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})(?:[eE]([-+]?\d{1,2})|([KMGTPE]i|[mkMGTPE]))?")
UNITS = {"m": 0.001} | {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}
# The key by which a strategic merge pairs the items of a list. Any other list is replaced.
MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


@dataclass(frozen=True)
class Field:
    """A field that is absent has the value None and its parent's line. No error quotes a value, which may be secret."""

    value: Any  # a mapping or a list may hold Fields, which keep their own places
    label: str  # its key, or that of the list which it is in
    file: str
    line: int
    document: Document

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> "Field":
        mapping = self._of_type(dict, "a mapping") or {}
        return self._child(mapping.get(key), key, getattr(mapping, "lines", {}).get(key))

    @property
    def source(self) -> Source:
        return Source(self.file, self.line)

    @property
    def is_set(self) -> bool:
        return self.value is not None

    def entries(self) -> dict[str, "Field"]:
        return {str(key): self[key] for key in self._of_type(dict, "a mapping") or {}}

    def items(self) -> list["Field"]:
        values = self._of_type(list, "a list") or []
        lines = getattr(values, "lines", [None] * len(values))
        return [self._child(value, self.label, line) for value, line in zip(values, lines, strict=True)]

    def named(self, name: str) -> "Field":
        """Finds an item of a list by its name."""
        return next((item for item in self.items() if item["name"].value == name), self.holding(None))

    def text(self) -> str:
        if isinstance(self.value, int | float):
            self.refuse("holds a number or a truth value where Kubernetes takes only text. Put it in quotes")
        return self._of_type(str, "text") or ""

    def whole(self, default: int) -> int:
        if isinstance(self.value, bool) or (self._of_type(int, "a whole number") or 0) < 0:
            self.refuse("must be a whole number")
        return self.value if self.is_set else default

    def truth(self, default: bool = False) -> bool:
        return default if self._of_type(bool, "true or false, without quotes") is None else self.value

    def quantity(self) -> float:
        """Reads an amount such as 32Gi, 500M or 2. One that is absent is 0."""
        amount = quantity_of(str(self.value) if self.is_set else "0")
        if amount is None:
            self.refuse("must be a quantity, such as 2, 512Mi or 32Gi")
        return amount

    def size(self) -> int:
        """Kubernetes rounds up to a byte. So 32m, which is 32 thousandths, is a limit and not the lack of one."""
        return math.ceil(self.quantity())

    def holding(self, value: Any) -> "Field":
        """Gives what an operator makes of this field, at the same place."""
        return replace(self, value=value)

    def with_entries(self, **entries: Any) -> "Field":
        return self.holding(self.entries() | entries)

    def written_lines(self) -> Iterator[tuple[int, str]]:
        """Yields its line as the file has it, and those that are indented under it."""
        first, *following = self.document.text.split("\n")[self.line - self.document.first_line :] or [""]
        yield self.line, first
        for number, line in enumerate(following, self.line + 1):
            if line.strip() and _indent(line) <= _indent(first):
                return
            yield number, line

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.source}: `{self.label}` {problem}.")

    def _of_type(self, kind: type, name: str) -> Any:
        if self.is_set and not isinstance(self.value, kind):
            self.refuse(f"must be {name}")
        return self.value

    def _child(self, value: Any, label: str, line: int | None) -> "Field":
        return value if isinstance(value, Field) else Field(value, label, self.file, line or self.line, self.document)


def quantity_of(text: str) -> float | None:
    found = QUANTITY.fullmatch(text.strip())
    return float(found[1]) * 10.0 ** int(found[2] or 0) * UNITS.get(found[3], 1) if found else None


def merged(base: Field, patch: Field) -> Field:
    """Lays one field over another, as Kubernetes' strategic merge does."""
    if not patch.is_set:
        return base if base.is_set else patch
    if isinstance(base.value, Mapping) and isinstance(patch.value, Mapping):
        return patch.holding({key: merged(base[key], patch[key]) for key in {**base.value, **patch.value}})
    if base and (key := MERGE_KEYS.get(patch.label)):
        items = {item[key].text(): item for item in base.items()}
        for item in patch.items():
            items[item[key].text()] = merged(items.get(item[key].text(), item.holding(None)), item)
        return patch.holding(list(items.values()))
    return patch


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
