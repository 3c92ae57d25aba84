"""The kernels that ROCm's libraries keep in files beside them. Only the files' names are read."""

import os
import re
from collections.abc import Iterable

import msgspec

from doctor.binaries.elf import Elf
from doctor.binaries.offload import kernel_pack_reference
from doctor.facts import Fact
from doctor.facts.library import KernelFiles
from doctor.target import Target

TENSILE_USER = re.compile(r"lib(rocblas|hipblaslt)[.-]")
TARGET = re.compile(r"gfx\d+(?:-\d)?-generic|gfx[\da-f]+X?")
ANY_TARGET = "@GFXARCH@"


class PackReference(Fact, frozen=True):
    kpack_search_paths: tuple[str, ...] = ()  # relative to the library


def kernel_files(name: str, path: str, elf: Elf, target: Target) -> tuple[KernelFiles, ...]:
    user, reference = TENSILE_USER.match(name), kernel_pack_reference(elf)
    if not user and reference is None:
        return ()
    homes = [os.path.dirname(each) for each in (path, target.real_path(path))]
    found = (user and _tensile(user[1], homes, target), reference is not None and _packs(reference, homes[-1], target))
    return tuple(files for files in found if files)


def _tensile(library: str, homes: list[str], target: Target) -> KernelFiles | None:
    """Gives nothing where the folder is not found, since a build may have another compiled in."""
    named = target.env.get(f"{library.upper()}_TENSILE_LIBPATH")
    layouts = (f"{library}/library", f"{library}/*/library")  # Debian's has the version in between
    usual = (folder for home in homes for layout in layouts for folder in target.glob(home, layout))
    folder = named or next(usual, None)
    if folder is None:
        return None
    names = [os.path.basename(file) for file in target.glob(folder, "*")]
    # Where each target has an index, other files that name a target are of no use without it.
    indexes = [name for name in names if name.startswith(("TensileLibrary_lazy_gfx", "gfx"))]
    targets = _targets_in(indexes or names)
    return KernelFiles("tensile", folder, targets) if targets or not names else None


def _packs(reference: bytes, home: str, target: Target) -> KernelFiles:
    """Gives no folder where the reference is not understood."""
    try:
        paths = msgspec.msgpack.decode(reference.rstrip(b"\0"), type=PackReference).kpack_search_paths
    except (msgspec.DecodeError, UnicodeDecodeError):
        paths = ()
    patterns = [os.path.join(home, path.replace(ANY_TARGET, "*")) for path in paths if ANY_TARGET in path]
    places = [os.path.split(os.path.normpath(pattern)) for pattern in patterns]
    names = [os.path.basename(file) for place in places for file in target.glob(*place)]
    return KernelFiles("kpack", places[0][0] if places else "", _targets_in(names))


def _targets_in(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({found for name in names for found in TARGET.findall(name)}))
