"""The flags of an installed engine whose parser is Python's argparse, read from its source."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from doctor.engines.deploy import AnyDeploy
from doctor.scan_cache import remembered
from doctor.software.installed.help_text import if_plausible
from doctor.software.installed.python_source import Module, literal

FLAG = re.compile(r"--[\w-]+(?==|$)")

Added = tuple[str, tuple[str, ...]]  # a flag and its choices


class ParserSource:
    """The files that build a parser, each parsed once."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._modules = [Module(file) for file in files]
        texts = [module.identity for module in self._modules]
        self._names, self._added = remembered(("parser",), texts, tuple[set[str], list[Added]], self._read)

    def _read(self) -> tuple[set[str], list[Added]]:
        names: set[str] = set()
        added: list[Added] = []
        for node in (node for module in self._modules for node in module.nodes()):
            if isinstance(node, ast.Call):
                added += _arguments_added(node)
            elif isinstance(node, (ast.Constant, ast.ClassDef)):
                names.update(_flags_of(node))
        return names, added

    @property
    def flags(self) -> tuple[str, ...]:
        """Lists every string that looks like a flag, and each typed field of a class, so it errs towards too many."""
        return if_plausible({flag.replace("_", "-") for flag in self._names} | {"--config"})

    @property
    def choices(self) -> dict[str, tuple[str, ...]]:
        """Gives the choices that are written out in full, of each flag that is added only once."""
        times = Counter(flag for flag, _ in self._added)
        return {flag: choices for flag, choices in self._added if choices and times[flag] == 1}

    def words(self, name: str) -> tuple[str, ...]:
        """Gives a top-level list of words, or nothing if a part of it is computed."""
        return next(filter(None, (_words(module.constant(name)) for module in self._modules)), ())


def _arguments_added(call: ast.Call) -> Iterator[Added]:
    if getattr(call.func, "attr", None) != "add_argument":
        return
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    is_converted = "type" in keywords and ast.unparse(keywords["type"]) != "str"  # before it is compared
    choices = () if is_converted else _words(literal(keywords.get("choices")))
    yield from ((flag, choices) for flag in map(literal, call.args) if isinstance(flag, str) and FLAG.match(flag))


def _words(value: object) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value) else ()


def _flags_of(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and (flag := FLAG.match(node.value)):
        yield flag[0]
    elif isinstance(node, ast.ClassDef):
        fields = (each for each in node.body if isinstance(each, ast.AnnAssign) and not _is_hidden(each.annotation))
        yield from (f"--{name}" for field in fields if (name := ast.unparse(field.target))[0].islower())


def _is_hidden(annotation: ast.expr) -> bool:
    """Tells whether a field is no flag. Counting it would make a true abbreviation look ambiguous."""
    return any(
        isinstance(node, ast.keyword) and node.arg == "no_cli" and literal(node.value) for node in ast.walk(annotation)
    )


def unread_flags(deploy: AnyDeploy) -> Iterator[str]:
    if deploy.request.launch and deploy.is_installed and not deploy.installed.flags:
        yield f"The installed {deploy.request.engine}'s source did not show its flags, so none was looked up in it."
