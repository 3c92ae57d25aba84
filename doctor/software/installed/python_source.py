"""Reads a package's Python source with `ast`, and never imports it."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doctor.scan_cache import remembered, text_identity
from doctor.small_files import text_of

STATEMENT_START = re.compile(r"^(?=[A-Za-z_@])", re.M)
MAX_FALSE_ENDS = 50


class Module:
    """One source file, which may be absent. Only the statements that are asked for are parsed, for speed."""

    def __init__(self, path: Path) -> None:
        self.text = text_of(path)

    @functools.cached_property
    def identity(self) -> str:
        return text_identity(self.text)

    def statements(self, opening: str) -> Iterator[ast.stmt]:
        """Yields each top-level statement whose first line starts with that pattern."""
        for start in re.finditer(rf"^(?:{opening})", self.text, re.M):
            ends = (found.start() for found in STATEMENT_START.finditer(self.text, start.end()))
            # A line within a string can look like the next statement.
            for end in itertools.islice(itertools.chain(ends, [len(self.text)]), MAX_FALSE_ENDS):
                if parsed := _parsed(self.text[start.start() : end]):
                    yield parsed[0]
                    break

    def values(self, name: str) -> Iterator[ast.expr]:
        """Yields what is assigned to each top-level name that matches the pattern."""
        for statement in self.statements(rf"(?:{name})\b"):
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                yield statement.value

    def constant(self, name: str) -> Any:
        """Gives the literal that is assigned to a top-level name, or None."""
        return next(map(literal, self.values(name)), None)

    def keys(self, name: str) -> tuple[str, ...]:
        """Gives the strings that a table is keyed by, or that a list or a Literal holds, in order of name."""
        keys = (key for value in self.values(name) for key, _ in entries(value))
        return remembered(("keys", name), [self.identity], tuple[str, ...], lambda: tuple(sorted(set(keys))))

    def classes(self, name: str = r"\w+") -> Iterator[ast.ClassDef]:
        return (each for each in self.statements(rf"class (?:{name})\b") if isinstance(each, ast.ClassDef))

    def methods(self, name: str) -> Iterator[tuple[str, list[str], ast.FunctionDef | None]]:
        """Yields each class's name, its bases and that method, and parses nothing else."""
        for text in re.split(r"^class ", self.text, flags=re.M)[1:]:
            title, *bases = re.findall(r"[\w.]+", text.partition(":")[0]) or [""]
            method = re.search(rf"^    def {name}\(.*\n(?:(?:     .*|    \).*|)\n)*", text, re.M)
            parsed = _parsed(f"if True:\n{method[0]}") if method else []
            functions = (node for each in parsed for node in ast.walk(each) if isinstance(node, ast.FunctionDef))
            yield title, bases, next(functions, None)

    def nodes(self) -> Iterator[ast.AST]:
        """Yields every node of the file, which is slow for a large one."""
        return (node for statement in _parsed(self.text) for node in ast.walk(statement))


def _parsed(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def literal(node: ast.expr | None) -> Any:
    """Gives None for anything that would have to be run."""
    try:
        return ast.literal_eval(node) if node else None
    except (ValueError, TypeError):
        return None


def entries(node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yields a table's keys and values, whether it is a dict, a list of pairs or a call. A list's items are both."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        yield from ((name, value) for key, value in pairs if isinstance(name := literal(key), str))
    elif isinstance(node, ast.Call):
        yield from ((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)
        yield from (entry for argument in node.args for entry in entries(argument))
    elif isinstance(node, ast.Subscript):
        yield from entries(node.slice)
    elif isinstance(node, ast.List | ast.Tuple | ast.Set):
        yield from (entry for item in node.elts for entry in _item(item))
    else:
        yield from _item(node)


def _item(node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    key, value = (node.elts[0], node.elts[-1]) if isinstance(node, ast.Tuple) and node.elts else (node, node)
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        yield key.value, value


def attributes(definition: ast.ClassDef) -> Iterator[tuple[str, ast.expr | None]]:
    """Yields the names that a class's body sets or declares, with their values."""
    for statement in definition.body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            yield statement.target.id, statement.value
        elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            yield statement.targets[0].id, statement.value
