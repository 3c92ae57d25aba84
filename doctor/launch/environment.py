"""The variables and the folder that a server is started with, as far as they bear on the verdict."""

import os
import re
from dataclasses import replace
from typing import Any

from doctor.launch.command_line import CommandLine
from doctor.launch.flag import OWN_NAME, Flag
from doctor.workloads.command.docker import on_host
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import IMAGES_FOLDER, Workload

# Read by drivers, loaders and libraries under any engine. Each engine adds its own.
JUDGED_VARIABLE = re.compile(
    r"(CUDA|NVIDIA|AMD|HIP|ROC[MR]|HSA|GPU|NCCL|(PY)?TORCH|BNB|TRITON|FLASHINFER|HF|HUGGING_?FACE|TRANSFORMERS|LLAMA"
    r"|LD|SSL|XDG|CONDA)_\w+|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|PATH|HOME|CC|CXX|VIRTUAL_ENV|(?i:\w+_proxy)"
)
HOLDS_A_PATH = re.compile(
    r"HOME|(HF|XDG_CACHE|CUDA)_HOME|(HF_HUB|HUGGINGFACE_HUB|LLAMA)_CACHE|HF_TOKEN_PATH|SSL_CERT_\w+"
)
HOLDS_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+(?<!\.gguf)(?<!\.yaml)(?<!\.yml)")


def with_known_variables(workload: Workload, line: CommandLine[Any]) -> Workload:
    """Leaves a workload with no unknown variable, and with none that depends on its folder."""
    env, left_out = {}, []
    for name, written in workload.env.items():
        value = _from_folder(name, written, workload) if written else written
        if not isinstance(value, Unknown):
            env[name] = value
        elif JUDGED_VARIABLE.fullmatch(name) or line.is_public(name):
            value.refuse(f"${name}")
        else:
            left_out.append(f"export {name}")
    program = "".join(workload.command[:1])
    if isinstance(workload.folder, Unknown) and not workload.container and re.match(r"[^/-].*/", program):
        workload.folder.refuse(program)
    return replace(workload, env=env, skipped=(*workload.skipped, *left_out))


def _from_folder(name: str, value: str, workload: Workload) -> str:
    if workload.container or not workload.folder or isinstance(value, Unknown):
        return value
    if name not in HOLDS_PATHS and not HOLDS_A_PATH.fullmatch(name):
        return value
    paths = value.split(os.pathsep) if name in HOLDS_PATHS else [value]
    whole = [path if path[:1] in ("", "/", "~", "$") else workload.absolute(path) for path in paths]
    return next((path for path in whole if isinstance(path, Unknown)), os.pathsep.join(whole) or value)


def located_model(model: str, workload: Workload, line: CommandLine[Any]) -> str:
    """Finds a model on this host. A name in the engine's own store is no path, whatever its folder holds."""
    has_own_names = line.settings.get("model_id", Flag()).takes is OWN_NAME
    return model if has_own_names and not model.startswith(("/", ".", "~")) else located(model, workload)


def located(path: str, workload: Workload) -> str:
    """Finds on this host what the server knows by this path. A name on the Hub is left as it is."""
    folder, container = workload.folder, workload.container
    if path.startswith("/") or not (folder or container) or "://" in path:
        return (container and on_host(path, container)) or path
    if not folder or isinstance(folder, Unknown):
        _require_no_folder(path, folder if isinstance(folder, Unknown) else IMAGES_FOLDER, workload)
        return path
    beside = os.path.join(folder, path)
    here = on_host(os.path.normpath(beside), container) if container else beside
    if path.startswith(".") or (here and os.path.exists(here)):
        return here or os.path.normpath(beside)
    return path


def _require_no_folder(path: str, folder: Unknown, workload: Workload) -> None:
    is_in_one = any(located(path, replace(workload, folder=each)) != path for each in folder.candidates)
    may_be_a_name = HUB_ID.fullmatch(path) or (workload.container and not path.startswith("."))
    if is_in_one or not may_be_a_name:
        folder.refuse(path)
