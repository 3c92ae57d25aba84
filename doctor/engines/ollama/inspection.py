"""What the installed program and the libraries beside it show. Nothing is run."""

import contextlib
import mmap
import os
import re

from msgspec.structs import replace

from doctor.binaries.linkage import Loader
from doctor.engines.common.ggml import IN_EVERY_BUILD, contents_of, has_string
from doctor.facts.model import Implementation
from doctor.facts.stack import InstalledEngine
from doctor.software.installed.programs import is_script
from doctor.target import Target

# Go writes its strings with nothing between them, so only a name's start is sure.
VARIABLE = re.compile(rb"OLLAMA_(?:(?!OLLAMA_)[A-Z0-9_])+")
OWN_PACKAGE = re.compile(rb"ollama/model/models/([a-z0-9]+)\.init")
BACK_END = re.compile(r"ggml-(cuda|hip|vulkan)\b")
TABLE = re.compile(rb"\0llama\0[\0\w.-]{0,200}\0gptneox(?=\0)[\0\w.-]{0,8000}\(unknown\)")  # llama.cpp's architectures


def inspect_program(asked: InstalledEngine, target: Target) -> InstalledEngine:
    program = target.real_path(asked.program or "")
    if is_script(program, target):  # the variables that it sets are not those that Ollama reads
        return asked
    with contents_of(target.file(program)) as content:
        variables = sorted({name.decode() for name in VARIABLE.findall(content)})
    if not any(name.startswith("OLLAMA_NUM_PARALLEL") for name in variables):  # a wrapper, such as snap's
        return asked
    folder = _library_folder(program, target)
    files = (
        os.path.relpath(path, folder) for pattern in ("*ggml-*", "*/*ggml-*") for path in target.glob(folder, pattern)
    )
    back_ends = tuple(file for file in files if BACK_END.search(file))
    return replace(
        asked, read_variables=tuple(variables), back_ends=back_ends, foreign_libraries=_foreign(folder, target)
    )


def _foreign(folder: str, target: Target) -> tuple[str, ...]:
    """Lists what one of its CPU back ends would load from elsewhere, though the same name lies beside it."""
    back_ends = target.glob(folder, "libggml-cpu*.so")
    if not back_ends:
        return ()
    with contextlib.closing(Loader(target, [folder])) as loader:
        needs = loader.load(back_ends[0], os.path.basename(back_ends[0])).needs
    taken = {target.real_path(f"{folder}/{name}"): target.real_path(library.path) for name, library in needs.items()}
    return tuple(path for own, path in taken.items() if own != path and os.path.exists(target.file(own)))


def _library_folder(program: str, target: Target) -> str:
    """Finds the folder of its libraries, as ml/path.go does."""
    own = os.path.dirname(program)
    places = (os.path.join(above, "lib", "ollama") for above in (os.path.dirname(own), own, f"{own}/build"))
    return next((place for place in places if os.path.isdir(target.file(place))), own)


def implementation(architecture: str, program: str, target: Target) -> Implementation | None:
    """Looks an architecture up in the program, up to 0.24, or in the llama-server beside it, from 0.30."""
    program = target.real_path(program)
    with contents_of(target.file(program)) as content:
        if content.find(IN_EVERY_BUILD) >= 0:
            return Implementation(known=_in_llama_cpp(architecture, content) or _in_own_code(architecture, content))
    folder = _library_folder(program, target)
    for path in (*target.glob(folder, "*llama.*"), *target.glob(folder, "llama-server*")):
        with contents_of(target.file(path)) as content:
            if content.find(IN_EVERY_BUILD) >= 0:
                return Implementation(known=has_string(content, architecture))
    return None


def _in_llama_cpp(architecture: str, content: mmap.mmap | bytes) -> bool:
    """Searches llama.cpp's table, since the program holds other names too. The linker moves a few out of it."""
    table = TABLE.search(content)
    if table is None:  # another compiler has laid them out
        return has_string(content, architecture)
    return has_string(table[0], f"\0{architecture}") or has_string(content, f"llm_build_{architecture}")


def _in_own_code(architecture: str, content: mmap.mmap | bytes) -> bool:
    """Searches the Go packages. A registered name starts with one, as qwen35 does with qwen3 and llama3 with none."""
    packages = (name if name[-1:].isdigit() else name + rb"(?!\d)" for name in OWN_PACKAGE.findall(content))
    plain = re.sub("[-_]", "", architecture).encode()
    return any(re.match(package, plain) for package in packages) and content.find(architecture.encode()) >= 0
