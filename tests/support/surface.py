"""What a program can see of the public modules. Run it in a release's environment to record that release."""

import dataclasses
import functools
import importlib
import inspect
import json
import typing

import msgspec

MODULES = {"doctor": None, "doctor.facts": None, "doctor.plugin": ["Check", "CheckFunction", "check"]}


def describe(value):
    if inspect.isfunction(value):
        return {"parameters": parameters(value)}
    if inspect.isclass(value) and (issubclass(value, msgspec.Struct) or dataclasses.is_dataclass(value)):
        members = {name for name in dir(value) if not name.startswith("_")}
        return {"parameters": parameters(value), "members": sorted(members - set(inspect.signature(value).parameters))}
    if typing.get_origin(value) is typing.Literal:
        return {"members": list(typing.get_args(value))}
    if isinstance(value, tuple):
        return {"members": list(value)}
    return {"value": value} if isinstance(value, int) else {}


def parameters(function):
    """Each as it is written in a signature. Those that go by position come in order, before the *."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([shown_simply(each) for each in bare]))[1:-1].split(", ")


def shown_simply(parameter):
    is_struct = isinstance(parameter.default, msgspec.Struct)
    return parameter.replace(default=type(parameter.default).__name__) if is_struct else parameter


@functools.cache
def surface():
    found = {}
    for name, names in MODULES.items():
        module = importlib.import_module(name)
        found |= {f"{name}.{each}": describe(getattr(module, each)) for each in names or module.__all__}
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(seen)}" for name, seen in surface().items()) + "\n}")
