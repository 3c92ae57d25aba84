"""What the target interpreter has installed, read from its files."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from packaging.utils import canonicalize_name

from doctor.binaries.linkage import read_loader_cache
from doctor.facts.base import release
from doctor.facts.stack import Stack, Toolchain, TorchBuild
from doctor.machines.local.amd import HSA_VARIABLES
from doctor.small_files import text_of
from doctor.software.installed import transformers_source
from doctor.software.installed.hub_kernels import kernel_cache
from doctor.software.installed.interpreter import Interpreter, ask_interpreter
from doctor.software.installed.libraries import Globs, extension_modules, observe_libraries
from doctor.software.installed.python_layout import read_interpreter
from doctor.software.installed.python_source import Module
from doctor.target import Target

# Distributions that are also recognised by their module, for installs that leave no metadata.
MODULES = {
    "torch": "torch",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "flash-attn": "flash_attn",
    "flash-attn-3": "flash_attn_interface",
    "triton": "triton",
    "peft": "peft",
    "optimum": "optimum",
    "gptqmodel": "gptqmodel",
    "autoawq": "awq",
}
# With the engines' own and the GPU masks, these are the only variables whose values reach a report.
VARIABLES = (
    "BNB_CUDA_VERSION",
    "BNB_ROCM_VERSION",
    "HF_HUB_OFFLINE",
    *HSA_VARIABLES,
    "NCCL_SHM_DISABLE",
    "NCCL_P2P_DISABLE",
    "NVIDIA_REQUIRE_CUDA",
    "NVIDIA_DISABLE_REQUIRE",
    "TRANSFORMERS_OFFLINE",
    "TRITON_LIBCUDA_PATH",
)


class Interests(NamedTuple):
    """What the engines want looked for, beside what any deploy needs."""

    modules: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    kernels: Globs = {}


def allowed_variables(env: Mapping[str, str], interests: Interests) -> dict[str, str]:
    return {name: env[name] for name in (*VARIABLES, *interests.variables) if name in env}


def observe_stack(python: str, interests: Interests, target: Target) -> Stack:
    modules = [*MODULES.values(), *interests.modules, *extension_modules(), *interests.kernels]
    inspect = ask_interpreter if target.is_host else read_interpreter
    interpreter = inspect(python, modules, target) if python else None
    if interpreter is None:
        return Stack(env=allowed_variables(target.env, interests))
    return read_stack(python, interpreter, interests, target)


def read_stack(python: str, interpreter: Interpreter, interests: Interests, target: Target) -> Stack:
    """Reads an interpreter's packages from the target's files, and runs nothing."""
    folders = {module: target.file(place) for module, place in interpreter.modules.items()}
    packages = _packages(interpreter, target)
    transformers, is_linux = folders.get("transformers"), target.platform.os == "linux"
    bitsandbytes = folders["bitsandbytes"].glob("libbitsandbytes*") if "bitsandbytes" in folders else ()
    stack = Stack(
        python=python,
        python_version=interpreter.version,
        packages=packages,
        modules=interpreter.modules,
        torch=torch_build(folders["torch"]) if "torch" in folders else None,
        transformers_requires=transformers_source.requirements(transformers) if transformers else (),
        transformers_quantizers=transformers_source.quantizers(transformers) if transformers else (),
        transformers_imports_flash_attn=bool(transformers and transformers_source.imports_flash_attn(transformers)),
        kernel_cache=kernel_cache(target) if "kernels" in packages else None,
        bitsandbytes_libraries=tuple(sorted(path.name for path in bitsandbytes)),
        env=allowed_variables(target.env, interests),
        toolchain=_toolchain(interpreter, target) if is_linux else None,
    )
    if not is_linux:
        return stack
    return replace(stack, libraries=observe_libraries(stack, interpreter, target, interests.kernels))


def _packages(interpreter: Interpreter, target: Target) -> dict[str, str]:
    versions = dict.fromkeys(MODULES, "")
    for folder in reversed(interpreter.path):  # so that the first folder on the path wins, as it does for an import
        versions.update(_distributions(target.file(folder)))
    gone = {name for name, module in MODULES.items() if module not in interpreter.modules}
    return {name: version for name, version in sorted(versions.items()) if name not in gone}


def _toolchain(interpreter: Interpreter, target: Target) -> Toolchain:
    env = target.env
    named = env.get("CC", "").split()
    toolkit = env.get("CUDA_HOME") or env.get("CUDA_PATH") or "/usr/local/cuda"
    return Toolchain(
        compiler=target.which(named[0]) if named else target.which("gcc") or target.which("clang"),
        named_compiler=env.get("CC") or None,
        python_headers=interpreter.has_headers,
        nvcc=bool(target.which("nvcc") or target.which(f"{toolkit}/bin/nvcc")),
        # A container that is given a GPU is given the driver's libraries too, and they are entered in its cache.
        libcuda_in_ld_cache=not target.is_host
        or any(name.startswith("libcuda.so") for name in read_loader_cache(target)),
    )


def _distributions(folder: Path) -> Iterator[tuple[str, str]]:
    """Reads the metadata folders' names, which is a hundred times quicker than parsing what they hold."""
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        stem, suffix = os.path.splitext(entry)
        if suffix in (".dist-info", ".egg-info", ".egg") and not stem.startswith("~"):
            name, version, *_ = [*stem.split("-"), ""]
            if not version[:1].isdigit():
                stated = re.search(r"^Version: (\S+)", text_of(folder / entry / "PKG-INFO"), re.M)
                version = stated[1] if stated else ""
            yield canonicalize_name(name), version


def torch_build(package: Path) -> TorchBuild | None:
    """Reads torch's build from version.py, since the metadata omits the CUDA version."""
    source = Module(package / "version.py")
    version, cuda = source.constant("__version__"), release(source.constant("cuda"))
    if not isinstance(version, str):
        return None
    compiles = (package / "_native/ops/bmm_outer_product").is_dir()
    return TorchBuild(version, (cuda[0], cuda[1]) if len(cuda) > 1 else None, source.constant("hip"), compiles)
