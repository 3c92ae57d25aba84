"""Scans every compiled library that some deploy could load from this environment, whatever the settings."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from doctor.binaries.elf import X86_64, Elf, MalformedElf
from doctor.binaries.fatbin import gpu_code
from doctor.binaries.linkage import Loaded, Loader
from doctor.binaries.offload import hip_code
from doctor.data import table
from doctor.facts import Fact
from doctor.facts.library import GpuCode, InstructionNeed, Library
from doctor.facts.stack import Stack
from doctor.scan_cache import remembered
from doctor.small_files import text_of
from doctor.software.installed.hub_kernels import hub_kernels
from doctor.software.installed.interpreter import Interpreter
from doctor.software.installed.kernel_files import kernel_files
from doctor.target import Target

# NVIDIA's libraries choose their CPU code at run time and carry their own compilers, so only their links are read.
VENDOR_LIBRARY = re.compile(r"lib(cu(blas|dnn|dart|fft|file|rand|solver|sparse|pti)|nccl|nv[A-Za-z])")
# Of ROCm's, a server launches few, and those keep their kernels in files. RCCL is the exception, and is read whole.
ROCM_LIBRARY = re.compile(
    r"lib((roc|hip)(blas|solver|sparse|rand|fft)|hiprtc|MIOpen|amdhip|amd_comgr|hsa-runtime|magma|aotriton)"
)
FROM_PYTHON = (b"Py", b"_Py")

Globs = Mapping[str, tuple[str, ...]]  # for compiled files, by top-level module
DeviceCode = list[tuple[GpuCode, ...]]  # for CUDA, and for HIP


class Extensions(Fact, frozen=True):
    general: dict[str, tuple[str, ...]]
    kernels: dict[str, tuple[str, ...]]


class Root(NamedTuple):
    name: str
    path: str
    is_kernel_package: bool


def extension_modules() -> list[str]:
    known = table("extensions", Extensions)
    return [*known.general, *known.kernels]


def observe_libraries(stack: Stack, interpreter: Interpreter, target: Target, kernels: Globs) -> tuple[Library, ...]:
    """Scans the extensions and what they link to. `kernels` are the engines' own, beside those in the table."""
    with contextlib.closing(Loader(target)) as loader:
        loader.start(interpreter.executable, "python")
        for path in re.split("[ :]", target.env.get("LD_PRELOAD", "")):
            if os.path.isfile(target.file(path)):
                loader.load(path, os.path.basename(path), keep=True, make_global=True)
        found: dict[Loaded, Library] = {}
        preloaded = _folders_that_torch_preloads(stack, interpreter, target)
        for root in _roots(stack, interpreter, target, kernels):
            # Every other extension is imported after torch, and finds its libraries already there.
            is_torch = root.name.startswith("torch/")
            fallbacks = preloaded.for_torch if is_torch else preloaded.for_all
            loaded = loader.load(
                root.path, root.name, keep=is_torch, make_global="global_deps" in root.name, fallbacks=fallbacks
            )
            _describe_closure(loaded, root, loader, found, target)
        return tuple(found.values())


def observe_program(
    path: str, back_ends: tuple[str, ...], target: Target, own_folders: tuple[str, ...] = ()
) -> tuple[Library, ...]:
    """Scans a native server, what it links to, and the back ends that it opens at run time."""
    folders = [found for pattern in own_folders for found in target.glob(os.path.dirname(path), pattern)]
    with contextlib.closing(Loader(target, folders)) as loader:
        found: dict[Loaded, Library] = {}
        root = Root(os.path.basename(path), path, is_kernel_package=False)
        _describe_closure(loader.start(path, root.name), root, loader, found, target)
        for back_end in (Path(each) for pattern in back_ends for each in target.glob(os.path.dirname(path), pattern)):
            if not any(back_end.stem in each.name for each in found):
                root = Root(back_end.name, str(back_end), is_kernel_package=False)
                _describe_closure(loader.load(root.path, root.name), root, loader, found, target)
        return tuple(found.values())


def _roots(stack: Stack, interpreter: Interpreter, target: Target, kernels: Globs) -> Iterator[Root]:
    known = table("extensions", Extensions)
    first = {"torch": ("lib/libtorch_global_deps.so",), "bitsandbytes": _bitsandbytes_builds(stack)}
    for module, patterns in {**known.general, **known.kernels, **kernels}.items():
        if (place := stack.modules.get(module)) is None:
            continue
        if place.endswith(".so"):
            yield Root(os.path.basename(place), place, is_kernel_package=True)
        for pattern in (*first.get(module, ()), *patterns):
            for path in target.glob(place, pattern):
                if _is_for(os.path.basename(path), interpreter):
                    yield Root(f"{module}/{os.path.relpath(path, place)}", path, module not in known.general)
    yield from _loose_extensions(stack, interpreter, target)
    yield from (Root(name, path, is_kernel_package=True) for name, path in hub_kernels(stack, target))


def _loose_extensions(stack: Stack, interpreter: Interpreter, target: Target) -> Iterator[Root]:
    folders = [folder for folder in interpreter.path if not folder.endswith("lib-dynload")]
    for path in (found for folder in folders for found in target.glob(folder, "*.so")):
        name = os.path.basename(path)
        module = name.partition(".")[0]
        if module not in stack.modules and _is_for(name, interpreter) and "__mypyc" not in module:
            yield Root(name, path, is_kernel_package=True)


def _is_for(name: str, interpreter: Interpreter) -> bool:
    """Tells whether this interpreter would load a file, which another Python version may have left behind."""
    return "." + name.partition(".")[2] in interpreter.extension_suffixes


def _bitsandbytes_builds(stack: Stack) -> tuple[str, ...]:
    """Lists the builds that it could choose: it never leaves torch's major version unless it is told to."""
    torch = stack.torch
    if torch and torch.hip:
        platform, tags = "rocm", [torch.hip[:1] + "*", glob.escape(stack.env.get("BNB_ROCM_VERSION", ""))]
    elif torch and torch.cuda:
        platform, tags = "cuda", [f"{torch.cuda[0]}*", glob.escape(stack.env.get("BNB_CUDA_VERSION", ""))]
    else:
        return ()
    return tuple(f"libbitsandbytes_{platform}{tag}.so" for tag in tags if tag)


class _Preloaded(NamedTuple):
    for_torch: list[str]
    for_all: list[str]


def _folders_that_torch_preloads(stack: Stack, interpreter: Interpreter, target: Target) -> _Preloaded:
    """Lists the folders of wheels that torch opens by hand.

    It opens NVIDIA's when the loader cannot find them, or always in newer releases. ROCm's it always opens.
    """
    if stack.torch and stack.torch.hip:
        folders = [found for entry in interpreter.path for found in target.glob(entry, "_rocm_sdk_*/lib")]
        return _Preloaded(folders, folders)
    if not (stack.torch and stack.torch.cuda and "torch" in stack.modules):
        return _Preloaded([], [])
    folders = [found for entry in interpreter.path for found in target.glob(entry, "nvidia/*/lib")]
    always = "_preload_cuda_deps(required=False)" in text_of(target.file(f"{stack.modules['torch']}/__init__.py"))
    return _Preloaded(folders, folders if always else [])


def _describe_closure(loaded: Loaded, root: Root, loader: Loader, found: dict[Loaded, Library], target: Target) -> None:
    for library in loaded.closure():
        if library not in found and _is_of_interest(library):
            found[library] = _describe(library, loaded, root, loader, target)


def _is_of_interest(library: Loaded) -> bool:
    """Tells whether a library is the deploy's own. Debian and Fedora put ROCm among the system's."""
    return not library.from_system or bool(ROCM_LIBRARY.match(library.name))


def _describe(library: Loaded, loaded: Loaded, root: Root, loader: Loader, target: Target) -> Library:
    elf, unreadable = library.elf, library.unreadable
    values: dict[str, Any] = {}
    # torch's libraries were linked against each other, and looking up their 12,000 C++ symbols is slow.
    trusted = (*FROM_PYTHON, b"_Z") if root.name.startswith("torch/") else FROM_PYTHON
    try:
        values["link_problems"] = tuple(loader.problems(library, loaded, trusted))
        if elf:
            values["kernel_files"] = kernel_files(library.name, library.path, elf, target)
        if elf and not (VENDOR_LIBRARY.match(library.name) or ROCM_LIBRARY.match(library.name)):
            values["gpu_code"], values["hip_code"] = _device_code(elf)
            if elf.machine == X86_64 and elf.function_count:
                values["instructions"] = _instructions(elf, root.is_kernel_package and library is loaded)
            elif elf.machine == X86_64:
                values["unscanned"] = root.is_kernel_package
    except (MalformedElf, OSError) as error:
        unreadable = str(error)
    return Library(
        name=library.name,
        path=os.path.normpath(library.path),
        is_root=library is loaded,
        needs=tuple(need.name for need in library.needs.values() if _is_of_interest(need)),
        needs_driver=library.needs_driver,
        unreadable=unreadable,
        defect=library.defect,
        **values,
    )


def _device_code(elf: Elf) -> DeviceCode:
    return remembered(("device code",), [elf.identity], DeviceCode, lambda: [gpu_code(elf), hip_code(elf)])


def _instructions(elf: Elf, is_kernel_package: bool) -> tuple[InstructionNeed, ...]:
    def scan() -> tuple[InstructionNeed, ...]:
        from doctor.binaries.instructions import required_instructions  # its decoder is slow to load

        return required_instructions(elf, is_kernel_package)

    question = ("instructions", os.path.basename(elf.path), is_kernel_package)  # the name gives its entry point
    return remembered(question, [elf.identity], tuple[InstructionNeed, ...], scan)
