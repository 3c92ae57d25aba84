"""The entries of one layer, read in a single pass, with limits on what they may cost."""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from doctor.facts.base import GIB, MIB, size
from doctor.software.image.documents import Verifier
from doctor.software.image.errors import BadImage
from doctor.zstd import zstd

CHUNK_BYTES = MIB
LONGEST_HEADER_BYTES = 256 << 10
# Real layers grow about threefold. The allowance is for small ones that hold a file of zeros, such as lastlog.
MAX_GROWTH, ALLOWANCE_BYTES = 50, GIB
ENTRY_BYTES = 4096  # what a file takes on a disk, however small it is
DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError, RecursionError)


class _Stream:
    """Lets tarfile read forwards, and no more than it was allowed. It would read a header of any length into memory."""

    def __init__(self, plain: IO[bytes], verifier: Verifier) -> None:
        self._plain, self._verifier, self._position = plain, verifier, 0
        self.end = LONGEST_HEADER_BYTES

    def read(self, count: int) -> bytes:
        if count < 0 or self._position + count > self.end:
            raise tarfile.ReadError("a header is too long, or too much follows the last file")
        chunk = self._plain.read(count)
        self._verifier.update(chunk)
        self._position += len(chunk)
        return chunk

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a header leads backwards")
        while self._position < position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass


class LayerReader:
    """A reader of one layer. Its methods raise one of DAMAGE for a layer that is not whole."""

    def __init__(self, stored: IO[bytes], diff_id: str) -> None:
        self._name, self._stored_bytes = diff_id[:19], stored.seek(0, 2)
        self._verifier = Verifier(diff_id)
        self._stream = _Stream(_decompressed(stored), self._verifier)
        self._tar: tarfile.TarFile

    def entries(self) -> Iterator[tarfile.TarInfo]:
        """Yields the entries. Each is judged by the size that its header states, before any of it is read."""
        room = ALLOWANCE_BYTES + MAX_GROWTH * self._stored_bytes
        if self._stored_bytes:
            self._tar = tarfile.TarFile(fileobj=cast(IO[bytes], self._stream))
        while self._stored_bytes and (entry := self._tar.next()):
            room -= max(entry.size, ENTRY_BYTES)
            if room < 0:
                raise BadImage(
                    f"the layer {self._name} takes {size(self._stored_bytes)}, and would unpack to over {MAX_GROWTH}"
                    " times as much. It is refused as a decompression bomb."
                )
            self._stream.end = self._stream.tell() + entry.size + LONGEST_HEADER_BYTES
            yield entry
            self._tar.members.clear()  # type: ignore[attr-defined]
            self._tar.pax_headers = {}
        self._stream.end = self._stream.tell() + 16 * CHUNK_BYTES
        while self._stream.read(CHUNK_BYTES):  # the padding counts towards the digest
            pass
        self._verifier.require_match()

    def write(self, entry: tarfile.TarInfo, path: str | Path) -> None:
        with open(path, "xb") as file:
            if entry.issparse():
                shutil.copyfileobj(cast(IO[bytes], self._tar.extractfile(entry)), file, CHUNK_BYTES)
            while left := entry.size - file.tell():
                if not file.write(self._stream.read(min(left, CHUNK_BYTES))):
                    raise EOFError("it ends in the middle of a file")


def _decompressed(stored: IO[bytes]) -> IO[bytes]:
    """Goes by the first bytes, since an archive states no media type, and registries hold wrong ones."""
    stored.seek(0)
    start = stored.read(4)
    stored.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=stored, mode="rb"))
    is_zstd = start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18"  # a frame, or one that is to be skipped
    return cast(IO[bytes], zstd.ZstdFile(stored)) if is_zstd else stored
