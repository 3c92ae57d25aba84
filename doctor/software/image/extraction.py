"""Extracts one layer, once, into a form from which any image that has it can be put together by hard links.

The folder holds the layer's list of entries, and each file under its number in that list. None of its paths is used.
"""

import contextlib
import errno
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from doctor.facts.base import MIB
from doctor.software.image.errors import BadImage
from doctor.software.image.layer import DAMAGE, ENTRY_BYTES, LayerReader

LISTING = "entries"
MAX_ENTRIES = 3_000_000
LONGEST_PATH = 4096
SPARE_DISK_BYTES = 256 * MIB
LOOK_AT_DISK_BYTES = 16 * MIB
OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)

MemberKind = Literal["folder", "symlink", "hard link", "file", "device"]


class Member(NamedTuple):
    number: int
    kind: MemberKind
    name: str
    mode: int
    link: str


class Budget:
    """Stops an image that has too many files, or that would fill the disk, before the excess is written."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries, self._unaccounted_bytes = folder, 0, 0

    def spend(self, size: int) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise BadImage(f"it holds more than {MAX_ENTRIES:,} files.")
        self._unaccounted_bytes += size + ENTRY_BYTES
        if self._unaccounted_bytes > LOOK_AT_DISK_BYTES:
            self._unaccounted_bytes = 0
            require_room(self._folder, size)


def extract(stored: IO[bytes], diff_id: str, folder: Path, budget: Budget) -> None:
    with as_bad_layer(diff_id, folder), open(folder / LISTING, "w", encoding="ascii") as listing:
        reader = LayerReader(stored, diff_id)
        for number, entry in enumerate(reader.entries()):
            if max(len(entry.name), len(entry.linkname)) > LONGEST_PATH:
                raise ValueError(f"a path is longer than {LONGEST_PATH:,} characters")
            budget.spend(entry.size)
            print(json.dumps(Member(number, _kind_of(entry), entry.name, entry.mode, entry.linkname)), file=listing)
            if entry.isreg():
                _write(entry, reader, folder / str(number))


def members_of(folder: Path) -> Iterator[Member]:
    with open(folder / LISTING, encoding="ascii") as listing:
        yield from (Member(*json.loads(line)) for line in listing)


@contextlib.contextmanager
def as_bad_layer(diff_id: str, folder: Path) -> Iterator[None]:
    """Blames the layer for whatever goes wrong, unless it is the disk's fault."""
    try:
        yield
    except BadImage:
        raise
    except (*DAMAGE, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno in OF_THE_DISK:
            raise
        reason = str(error).replace(str(folder), "")
        raise BadImage(f"the layer {diff_id[:19]} cannot be unpacked: {reason}.") from error


def missing_room(folder: Path, needed: int) -> int:
    return max(needed + SPARE_DISK_BYTES - shutil.disk_usage(folder).free, 0)


def require_room(folder: Path, needed: int) -> None:
    if missing_room(folder, needed):
        raise OSError(errno.ENOSPC, "there is too little free disk")


def _kind_of(entry: tarfile.TarInfo) -> MemberKind:
    if entry.isdir():
        return "folder"
    if entry.issym():
        return "symlink"
    if entry.islnk():
        return "hard link"
    return "file" if entry.isreg() else "device"


def _write(entry: tarfile.TarInfo, reader: LayerReader, file: Path) -> None:
    """Leaves out the owner and the setuid bits. The user may always read it, and later remove it."""
    reader.write(entry, file)
    os.chmod(file, entry.mode & 0o777 | 0o600)
    with contextlib.suppress(OverflowError, ValueError):
        os.utime(file, (entry.mtime, entry.mtime))  # by which Python trusts its compiled files
