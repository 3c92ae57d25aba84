"""A Compose file as a tree of values, each of which remembers where it was written."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from doctor.errors import UsageError
from doctor.facts.source import Source
from doctor.workloads.compose.variables import Filling, Variables
from doctor.workloads.declared import text_of
from doctor.workloads.placeholders import is_known

if TYPE_CHECKING:
    import yaml

# Compose reads YAML 1.2, in which `yes` and `22:22` are text.
NOT_TEXT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|true|True|TRUE|false|False|FALSE")


@dataclass(frozen=True)
class Folder:
    """What relative paths start from."""

    path: Path
    name: str  # as the user would write it

    def file(self, relative: str) -> tuple[Path, str]:
        """Gives a file's whole path, and its name for messages."""
        relative = os.path.expanduser(relative)
        return Path(os.path.abspath(self.path / relative)), os.path.normpath(os.path.join(self.name, relative))

    def around(self, relative: str) -> "Folder":
        path, name = self.file(relative)
        return Folder(path.parent, os.path.dirname(name))


@dataclass(frozen=True)
class Origin:
    name: str
    lines: list[str]
    folder: Folder
    variables: Variables
    fill: Filling


@dataclass(frozen=True)
class Value:
    """It is false if the file leaves it out, or gives null. Asking for the wrong type is an error with its line."""

    content: "str | list[Value] | dict[str, Value] | None"
    origin: Origin
    key: str
    line: int
    span: range = range(0)  # the indexes of the lines that hold its content
    tag: str = ""
    is_text: bool = True  # rather than a number or a truth value

    def __bool__(self) -> bool:
        return self.content is not None

    def __getitem__(self, key: str) -> "Value":
        return self.mapping().get(key, Value(None, self.origin, key, self.line))

    @property
    def source(self) -> Source:
        return Source(self.origin.name, self.line)

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.source}: `{self.key}` {problem}.")

    def holding(self, content: "str | list[Value] | dict[str, Value] | None") -> "Value":
        return replace(self, content=content)

    def mapping(self) -> dict[str, "Value"]:
        if isinstance(self.content, str | list):
            self.refuse("must be a mapping")
        return self.content or {}

    def items(self) -> list["Value"]:
        if isinstance(self.content, str | dict):
            self.refuse("must be a list")
        return self.content or []

    def one_or_more(self) -> list["Value"]:
        return [self] if isinstance(self.content, str) else self.items()

    def text(self) -> str:
        if isinstance(self.content, list | dict):
            self.refuse("must be a single value")
        return self.content or ""

    def field(self, key: str) -> "Value":
        """Gives a field of the long syntax, or the value itself, which the short syntax has in that field's place."""
        return self[key] if isinstance(self.content, dict) else self

    def is_true(self) -> bool:
        return self.text().lower() in ("true", "yes", "y", "on")

    def path(self) -> str:
        """Gives it as a whole path on the host."""
        return str(self.origin.folder.file(self.text())[0]) if is_known(self.text()) else self.text()

    def written(self) -> Iterator[tuple[Source, str]]:
        for index, line in enumerate(self.origin.lines[self.span.start : self.span.stop], self.span.start):
            yield Source(self.origin.name, index + 1), line


def documents_in(content: bytes, name: str, folder: Folder, variables: Variables) -> list[Value]:
    from doctor.yaml_files import yaml_nodes  # PyYAML is slow to import

    origin = Origin(name, text_of(content).split("\n"), folder, variables, Filling(variables))
    return [_value(node, origin, "the file", node.start_mark.line + 1) for node in yaml_nodes(content, name)]


def _value(node: "yaml.Node", origin: Origin, key: str, line: int) -> Value:
    start, end = node.start_mark, node.end_mark
    ends_before_line = (
        end.line > start.line and not "".join(origin.lines[end.line : end.line + 1])[: end.column].strip()
    )
    value = Value(None, origin, key, line, range(start.line, end.line + (not ends_before_line)), node.tag)
    if node.id == "sequence":  # type: ignore[attr-defined]
        return value.holding([_value(item, origin, key, item.start_mark.line + 1) for item in node.value])
    if node.id == "mapping":  # type: ignore[attr-defined]
        return value.holding(_fields(node, origin))
    if node.tag.endswith(":null"):
        return value
    if not node.tag.endswith(":str") and not node.style and NOT_TEXT.fullmatch(node.value):  # type: ignore[attr-defined]
        return replace(value, content=node.value.lower(), is_text=False)
    if "\0" in node.value:
        value.refuse("holds a null character")
    return value.holding(origin.fill(node.value, value.source))


def _fields(node: "yaml.Node", origin: Origin) -> dict[str, Value]:
    own: dict[str, Value] = {}
    for key, child in node.value:
        field = _value(child, origin, str(key.value) if key.id == "scalar" else "?", key.start_mark.line + 1)
        if field.key in own:
            field.refuse(f"is already set on line {own[field.key].line}, which Compose refuses")
        own[field.key] = field
    if (merged := own.pop("<<", None)) is not None:
        for shared in merged.content if isinstance(merged.content, list) else [merged]:
            own = shared.mapping() | own
    return own
