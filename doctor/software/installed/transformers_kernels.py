"""Reads from transformers' source which repositories of the Hub hold the kernels for a model's layers."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from doctor.facts.model import HubKernel
from doctor.scan_cache import remembered
from doctor.software.installed.python_source import Module, entries, literal

PUBLISHER = "kernels-community"
GPUS = ("cuda", "rocm")
MARKED = re.compile(
    r'^@use_kernel_\w+_from_hub\w*\(\s*"(?P<layer>\w+)".*\n(?:[@ )].*\n)*(?P<kind>class|def) (?P<name>\w+)', re.M
)
ATTACHED = re.compile(r"^@use_kernelized_func\(([^)]*)\)", re.M)

Table = dict[str, tuple[HubKernel, ...]]  # by the name of the layer


def hub_kernels_of(package: Path, modeling: str) -> tuple[HubKernel, ...]:
    """Lists the kernels for a model's source. It is empty where the table is not laid out as expected."""
    if not (table := kernel_table(package)):
        return ()
    attached = re.findall(r"\w+", " ".join(ATTACHED.findall(modeling)))
    layers = [
        each["layer"] for each in MARKED.finditer(modeling) if each["kind"] == "class" or each["name"] in attached
    ]
    found = [kernel for layer in layers for kernel in table.get(layer, ())]
    if "ACT2FN[" in modeling:
        activations = _activation_layers(Module(package / "activations.py"))
        found += [replace(each, activation=name) for name, layer in activations for each in table.get(layer, ())]
    return tuple(dict.fromkeys(found))


def kernel_table(package: Path) -> Table:
    source = Module(package / "integrations/hub_kernels.py")
    return remembered(("hub kernels",), [source.identity], Table, lambda: _table_in(source))


def _activation_layers(source: Module) -> Iterator[tuple[str, str]]:
    """Yields the name that a config gives each activation, and that of its layer."""
    layers = {each["name"]: each["layer"] for each in MARKED.finditer(source.text)}
    for name, value in (entry for table in source.values("ACT2CLS") for entry in entries(table)):
        made_by = ast.unparse(value.elts[0] if isinstance(value, ast.Tuple) else value)
        if made_by in layers:
            yield name, layers[made_by]


def _table_in(source: Module) -> Table:
    """Reads the two ways in which `_build_kernel_mapping` adds a layer: in a group, or through a variable."""
    table: Table = {}
    variables: dict[str, str] = {}
    for statement in _builder_body(source):
        if isinstance(statement, ast.Expr) and (version := _version_in(statement.value)):
            kernel = HubKernel(version, _gpus_in(statement))
            table |= {layer: (kernel,) for layer in _texts_in(statement) if layer not in GPUS}
        elif isinstance(statement, ast.Assign):
            target = statement.targets[0]
            if version := _version_in(statement.value):
                variables[ast.unparse(target)] = version
            elif isinstance(target, ast.Subscript) and isinstance(statement.value, ast.Dict):
                table[literal(target.slice)] = tuple(_by_device(statement.value, variables))
    return table


def _builder_body(source: Module) -> Iterator[ast.stmt]:
    for guarded in source.statements(r"if is_kernels_available\(\)"):
        for node in ast.walk(guarded):
            if isinstance(node, ast.FunctionDef) and node.name == "_build_kernel_mapping":
                yield from node.body


def _by_device(choices: ast.Dict, variables: dict[str, str]) -> Iterator[HubKernel]:
    for key, value in zip(choices.keys, choices.values, strict=True):
        names = (node.id for node in ast.walk(value) if isinstance(node, ast.Name) and node.id in variables)
        yield from (HubKernel(variables[name], _gpus_in(key or value)) for name in names)


def _version_in(call: ast.expr) -> str | None:
    if not (isinstance(call, ast.Call) and call.args and "kernels_community" in ast.unparse(call.func)):
        return None
    version = next((literal(keyword.value) for keyword in call.keywords if keyword.arg == "version"), None)
    return None if version is None else f"{PUBLISHER}/{literal(call.args[0])}@v{version}"


def _texts_in(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _gpus_in(tree: ast.AST) -> tuple[str, ...]:
    return tuple(device for device in GPUS if device in _texts_in(tree))
