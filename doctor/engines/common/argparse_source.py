"""The flags of an installed engine whose parser is Python's argparse, read from its source."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from doctor.engines.deploy import AnyDeploy
from doctor.observe.help_text import if_plausible
from doctor.observe.python_source import Module, attributes

FLAG = re.compile(r"--[\w-]+(?==|$)")


def flags_in(files: Iterable[Path]) -> tuple[str, ...]:
    """Errs towards too many: any string that looks like a flag counts, and so does each field of a class."""
    found = {name for file in files for node in Module(file).nodes() for name in _flags_of(node)}
    return if_plausible({flag.replace("_", "-") for flag in found} | {"--config"})


def _flags_of(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and (flag := FLAG.match(node.value)):
        yield flag[0]
    elif isinstance(node, ast.ClassDef):
        yield from (f"--{name}" for name, _ in attributes(node) if name[0].islower())


def unread_flags(deploy: AnyDeploy) -> Iterator[str]:
    if deploy.request.launch and deploy.is_installed and not deploy.installed.flags:
        yield f"The installed {deploy.request.engine}'s source did not show its flags, so none was looked up in it."
