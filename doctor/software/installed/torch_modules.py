"""What the torch modules of a source file are made of, read from their `__init__`."""

import ast
import re
from collections.abc import Iterator

from doctor.software.installed.python_source import Module

Members = dict[str, bool]  # whether each holds weights under every config

WITH_WEIGHTS = ("nn.Linear", "nn.Parameter", "nn.Embedding", "nn.Conv1d", "Conv1D")
NORMS = ("nn.LayerNorm", "nn.RMSNorm")


def members_by_class(source: Module) -> dict[str, Members]:
    """Goes over the classes twice, since one may be built from another that is defined below it."""
    classes: dict[str, Members] = {}
    for name, bases, constructor in 2 * list(source.methods("__init__")):
        inherited = [member for base in bases for member in classes.get(base, ())]
        classes[name] = dict.fromkeys(inherited, False) | (_members(constructor, classes) if constructor else {})
        if "nn.Linear" in bases:
            classes[name] |= {"weight": True, "bias": False}
    return classes


def _members(constructor: ast.FunctionDef, classes: dict[str, Members]) -> Members:
    members: Members = {}
    may_have_returned = False
    for statement in constructor.body:
        members |= dict.fromkeys(_names_set_in(statement), False)
        may_have_returned |= any(isinstance(node, ast.Return) for node in ast.walk(statement))
        if isinstance(statement, ast.Assign) and not may_have_returned and _has_weights(statement.value, classes):
            members |= dict.fromkeys(_names_set_in(statement), True)
    return members


def _names_set_in(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store() | ast.Del()):
                yield node.attr
            case ast.Call(func=ast.Attribute(attr=method), args=[ast.Constant(value=str(name)), *_]):
                if re.fullmatch("register_(buffer|parameter)|add_module", method):
                    yield name


def _has_weights(value: ast.expr, classes: dict[str, Members]) -> bool:
    if not isinstance(value, ast.Call):
        return False
    maker = ast.unparse(value.func)
    if maker in NORMS:
        return all(keyword.arg != "elementwise_affine" for keyword in value.keywords)
    return maker in WITH_WEIGHTS or any(classes.get(maker, {}).values())
