"""A Compose file's values: their types, their two syntaxes, and the folder that their paths start from."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from doctor.facts.source import Source
from doctor.workloads.compose.variables import Interpolator, Variables
from doctor.workloads.declared import text_of
from doctor.workloads.located import Located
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
    lines: list[str]
    folder: Folder
    variables: Variables
    fill: Interpolator


@dataclass(frozen=True)
class Value(Located):
    """A value in a Compose file, with its variables filled in. It is false only if it is absent or null."""

    origin: Origin
    span: range = range(0)  # the indexes of the lines that hold its content
    tag: str = ""
    is_text: bool = True  # rather than a number or a truth value

    def __bool__(self) -> bool:
        return self.is_set

    def one_or_more(self) -> list["Value"]:
        return [self] if isinstance(self.value, str) else self.items()

    def text(self) -> str:
        return self._of_type(str, "a single value") or ""

    def field(self, key: str) -> "Value":
        """Gives a field of the long syntax, or the value itself, which the short syntax has in that field's place."""
        return self[key] if isinstance(self.value, dict) else self

    def is_true(self) -> bool:
        return self.text().lower() in ("true", "yes", "y", "on")

    def path(self) -> str:
        """Gives it as a whole path on the host."""
        return str(self.origin.folder.file(self.text())[0]) if is_known(self.text()) else self.text()

    def written(self) -> Iterator[tuple[Source, str]]:
        for index, line in enumerate(self.origin.lines[self.span.start : self.span.stop], self.span.start):
            yield Source(self.file, index + 1), line

    def _child(self, value: "Value | None", label: str, line: int | None) -> "Value":
        return Value(None, label, self.file, self.line, self.origin) if value is None else value


def documents_in(content: bytes, name: str, folder: Folder, variables: Variables) -> list[Value]:
    from doctor.yaml_files import yaml_nodes  # PyYAML is slow to import

    origin = Origin(text_of(content).split("\n"), folder, variables, Interpolator(variables))
    return [_value(node, Value(None, "the file", name, _line_of(node), origin)) for node in yaml_nodes(content, name)]


def _line_of(node: "yaml.Node") -> int:
    return node.start_mark.line + 1


def _value(node: "yaml.Node", place: Value) -> Value:
    """Gives a node's value, under the key and on the line of `place`."""
    start, end, origin = node.start_mark, node.end_mark, place.origin
    ends_before_line = (
        end.line > start.line and not "".join(origin.lines[end.line : end.line + 1])[: end.column].strip()
    )
    value = replace(place, span=range(start.line, end.line + (not ends_before_line)), tag=node.tag)
    if node.id == "sequence":  # type: ignore[attr-defined]
        return value.holding([_value(item, replace(place, line=_line_of(item))) for item in node.value])
    if node.id == "mapping":  # type: ignore[attr-defined]
        return value.holding(_fields(node, place))
    if node.tag.endswith(":null"):
        return value
    if not node.tag.endswith(":str") and not node.style and NOT_TEXT.fullmatch(node.value):  # type: ignore[attr-defined]
        return replace(value, value=node.value.lower(), is_text=False)
    if "\0" in node.value:
        value.refuse("holds a null character")
    return value.holding(origin.fill(node.value, value.source))


def _fields(node: "yaml.Node", place: Value) -> dict[str, Value]:
    own: dict[str, Value] = {}
    for key, child in node.value:
        field = _value(child, replace(place, label=str(key.value) if key.id == "scalar" else "?", line=_line_of(key)))
        if field.label in own:
            field.refuse(f"is already set on line {own[field.label].line}, which Compose refuses")
        own[field.label] = field
    if (merged := own.pop("<<", None)) is not None:
        for shared in merged.value if isinstance(merged.value, list) else [merged]:
            own = shared.entries() | own
    return own
