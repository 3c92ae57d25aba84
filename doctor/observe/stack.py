"""What the target interpreter has installed, read from its files."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from doctor.binaries.linkage import read_loader_cache
from doctor.errors import UsageError
from doctor.facts import Stack, Toolchain, TorchBuild
from doctor.observe import transformers_source
from doctor.observe.engines import python_engines
from doctor.observe.files import text_of
from doctor.observe.libraries import Interpreter, extension_modules, observe_libraries
from doctor.process import Child, Event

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
# The only variables whose values reach a report, beside the GPU masks.
ENVIRONMENT = (
    *("BNB_CUDA_VERSION", "BNB_ROCM_VERSION", "NCCL_SHM_DISABLE", "NCCL_P2P_DISABLE", "NVIDIA_REQUIRE_CUDA"),
    *("NVIDIA_DISABLE_REQUIRE", "VLLM_USE_V1", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "VLLM_MLA_DISABLE"),
    *("VLLM_FLASH_ATTN_VERSION", "ATTENTION", "USE_FLASH_ATTENTION", "DISABLE_EXLLAMA", "PREFILL_CHUNKING"),
    *("TGI_WIGGLE_ROOM", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"),
    *("SGL_DISABLE_TP_MEMORY_INBALANCE_CHECK", "TRITON_LIBCUDA_PATH"),
)
ENGINE_MODULES = ("vllm", "sglang", "text_generation_server")
START_SECONDS = 60.0


def allowed_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in ENVIRONMENT if name in env}


def observe_stack(python: str, env: Mapping[str, str]) -> Stack:
    interpreter = _ask_interpreter(python, env)
    modules: dict[str, str] = interpreter["modules"]
    packages = {name: "" for name, module in MODULES.items() if module in modules}
    # Reversed, so that the first folder on the path wins, as it does for an import.
    for folder in reversed(interpreter["path"]):
        packages.update(_distributions(Path(folder)))
    packages = {name: version for name, version in packages.items() if MODULES.get(name, "") in ("", *modules)}
    transformers = Path(modules["transformers"]) if "transformers" in modules else None
    bitsandbytes = Path(modules["bitsandbytes"]).glob("libbitsandbytes*") if "bitsandbytes" in modules else ()
    stack = Stack(
        python=python,
        python_version=interpreter["version"],
        packages=dict(sorted(packages.items())),
        modules=modules,
        torch=_torch_build(Path(modules["torch"])) if "torch" in modules else None,
        transformers_requires=transformers_source.requirements(transformers) if transformers else (),
        transformers_quantizers=transformers_source.quantizers(transformers) if transformers else (),
        bitsandbytes_libraries=tuple(sorted(path.name for path in bitsandbytes)),
        transformers_imports_flash_attn=transformers is not None
        and transformers_source.imports_flash_attn(transformers),
        env=allowed_variables(env),
        engines=python_engines(modules, packages),
        toolchain=_toolchain(interpreter["has_headers"], env) if sys.platform == "linux" else None,
    )
    if sys.platform != "linux":
        return stack
    target = Interpreter(interpreter["executable"], interpreter["path"], interpreter["extension_suffixes"])
    return replace(stack, libraries=observe_libraries(stack, target, env))


def _toolchain(has_headers: bool, env: Mapping[str, str]) -> Toolchain:
    def found(*names: str) -> str | None:
        return next(filter(None, (shutil.which(name, path=env.get("PATH", os.defpath)) for name in names)), None)

    toolkit = env.get("CUDA_HOME") or env.get("CUDA_PATH") or "/usr/local/cuda"
    return Toolchain(
        compiler=found(env["CC"].split()[0]) if env.get("CC", "").strip() else found("gcc", "clang"),
        named_compiler=env.get("CC") or None,
        python_headers=has_headers,
        nvcc=bool(found("nvcc", f"{toolkit}/bin/nvcc")),
        libcuda_in_ld_cache=any(name.startswith("libcuda.so") for name in read_loader_cache()),
    )


def _ask_interpreter(python: str, env: Mapping[str, str]) -> Event:
    try:
        child = Child.in_target(
            python, {"job": "interpreter", "modules": [*MODULES.values(), *ENGINE_MODULES, *extension_modules()]}, env
        )
    except OSError as error:
        raise UsageError(f"--python: {python} cannot be run: {error.strerror}.") from error
    with child:
        for event in child.events(START_SECONDS):
            if event["event"] == "interpreter":
                return event
    said = f" It said: {child.log[-1]}" if child.log else ""
    raise UsageError(f"--python: {python} did not answer as Python 3.9 or newer would.{said}")


def _distributions(folder: Path) -> Iterator[tuple[str, str]]:
    """From the metadata folders' names, which is a hundred times quicker than parsing what they hold."""
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        stem, suffix = os.path.splitext(entry)
        if suffix in (".dist-info", ".egg-info", ".egg") and not stem.startswith("~"):
            name, version, *_ = [*stem.split("-"), ""]
            if not version[:1].isdigit():
                stated = re.search(r"^Version: (\S+)", text_of(folder / entry / "PKG-INFO"), re.M)
                version = stated[1] if stated else ""
            yield re.sub(r"[-_.]+", "-", name).lower(), version


def _torch_build(package: Path) -> TorchBuild | None:
    """The metadata omits the CUDA version, and version.py holds it."""
    values = dict(re.findall(r"""^(\w+)(?::.*?)? = ['"](.+)['"]""", text_of(package / "version.py"), re.M))
    if "__version__" not in values:
        return None
    cuda = re.match(r"(\d+)\.(\d+)", values.get("cuda", ""))
    return TorchBuild(values["__version__"], (int(cuda[1]), int(cuda[2])) if cuda else None, values.get("hip"))
