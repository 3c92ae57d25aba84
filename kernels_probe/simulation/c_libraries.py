"""Answers calls to NVIDIA's C libraries at ctypes and in NVIDIA's bindings, which serves every wrapper of them."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from kernels_probe.simulation import cuda_driver, nvml
from kernels_probe.simulation.patching import nothing, when_imported, wrap

SUCCESS = 0
VERSION_SUFFIX = re.compile(r"_v\d$")
DOCUMENTED_RESULT = re.compile(r"^\w+ : ", re.MULTILINE)
Answer = Callable[..., Any]


class Library(NamedTuple):
    functions: str  # a pattern for their names
    answers: dict[str, Answer]  # each writes into its arguments, and returns a status or None for success
    otherwise: Answer


LIBRARIES = (
    Library(r"nvml[A-Z]\w+", nvml.ANSWERS, nvml.not_supported),
    Library(r"cu(da)?[A-Z]\w+", cuda_driver.ANSWERS, cuda_driver.not_supported),
    # A collective leaves its output as it is. The real library knows its version and its errors without a GPU.
    Library(r"nccl(?!GetVersion|GetErrorString)[A-Z]\w+", {}, nothing),
)


def install() -> None:
    wrap(ctypes.CDLL, "__getitem__", _look_up)
    for name in ("driver", "runtime"):
        when_imported(f"cuda.bindings.{name}", _patch_bindings)


def _look_up(real: Callable[..., Any], loaded: ctypes.CDLL, name: str) -> Any:
    library = next((each for each in LIBRARIES if re.fullmatch(each.functions, str(name))), None)
    if library is None:
        return real(loaded, name)
    answer = library.answers.get(VERSION_SUFFIX.sub("", name), library.otherwise)

    def call(*arguments: Any) -> Any:
        referents = [getattr(argument, "_obj", argument) for argument in arguments]  # undoes ctypes.byref
        return answer(*referents) or SUCCESS

    return call


def _patch_bindings(module: Any) -> None:
    status = getattr(module, "CUresult", None) or module.cudaError_t
    for name, function in list(vars(module).items()):
        if re.match(r"cu(da)?[A-Z]", name) and callable(function) and not isinstance(function, type):
            setattr(module, name, functools.partial(_call_binding, name, function.__doc__ or "", status))


def _call_binding(name: str, documentation: str, status: Any, *arguments: Any) -> tuple[Any, ...]:
    """Returns a status and then the results, which the C function takes as its first arguments."""
    returns = documentation.partition("Returns\n")[2].partition("See Also")[0]
    results = [SimpleNamespace(value=None) for _ in DOCUMENTED_RESULT.findall(returns)]
    otherwise: Answer = cuda_driver.not_supported if results else nothing
    answer = cuda_driver.ANSWERS.get(name, otherwise)
    if "GetError" in name:
        return status(SUCCESS), cuda_driver.UNANSWERED
    code = answer(*results, *arguments)
    return status(code or SUCCESS), *(result.value for result in results)
