"""A tree of YAML values that remember where they were written. Manifests and Compose files are both read as one."""

import abc
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from doctor.errors import UsageError
from doctor.facts.source import Source

Node = TypeVar("Node", bound="Located")


@dataclass(frozen=True)
class Located(abc.ABC):
    """A value and its line. One that is absent is None, on its parent's line. No error quotes it: it may be secret."""

    value: Any  # a mapping or a list may hold others of this class, which keep their own places
    label: str  # its key, or that of the list which it is in
    file: str
    line: int

    def __getitem__(self: Node, key: str) -> Node:
        mapping = self._of_type(dict, "a mapping") or {}
        return self._child(mapping.get(key), key, getattr(mapping, "lines", {}).get(key))

    @property
    def source(self) -> Source:
        return Source(self.file, self.line)

    @property
    def is_set(self) -> bool:
        return self.value is not None

    def entries(self: Node) -> dict[str, Node]:
        return {str(key): self[key] for key in self._of_type(dict, "a mapping") or {}}

    def items(self: Node) -> list[Node]:
        values = self._of_type(list, "a list") or []
        lines = getattr(values, "lines", [None] * len(values))
        return [self._child(value, self.label, line) for value, line in zip(values, lines, strict=True)]

    def holding(self: Node, value: Any) -> Node:
        """Gives another value at the same place."""
        return replace(self, value=value)

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.source}: `{self.label}` {problem}.", self.source)

    def _of_type(self, kind: type, name: str) -> Any:
        if self.is_set and not isinstance(self.value, kind):
            self.refuse(f"must be {name}")
        return self.value

    @abc.abstractmethod
    def _child(self: Node, value: Any, label: str, line: int | None) -> Node:
        """Wraps a value that this one holds, unless it is wrapped already."""
