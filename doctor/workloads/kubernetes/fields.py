"""The types of a manifest's values, and how Kubernetes merges them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from doctor.workloads.located import Located
from doctor.yaml_files import Document

QUANTITY = re.compile(r"\+?(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})(?:[eE]([-+]?\d{1,2})|([KMGTPE]i|[mkMGTPE]))?")
UNITS = {"m": 0.001} | {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}
# The key by which a strategic merge pairs the items of a list. Any other list is replaced.
MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


@dataclass(frozen=True)
class Field(Located):
    """A value in a manifest, read by Kubernetes' rules for its types. It is false if it is empty."""

    document: Document

    def __bool__(self) -> bool:
        return bool(self.value)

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
