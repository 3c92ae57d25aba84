"""A file that is read in byte ranges."""

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from doctor.models.headers import is_web_page
from doctor.web import NoReply, Reply

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

FIRST_READ_BYTES = 256 << 10
LARGEST_READ_BYTES = 8 << 20

# From a start and a length to the bytes there, and the size of the whole file.
Fetch = Callable[[int, int], tuple[bytes, int]]


def asking_for(start: int, length: int) -> tuple[dict[str, str], int]:
    """Gives the headers of a request for a range, and the most bytes to take of its reply."""
    headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    # A mirror that ignores the range sends the file from its start, and would go on to send all the weights.
    return headers, length + (start if start <= LARGEST_READ_BYTES else 0)


def range_of(reply: Reply, start: int, length: int, listed_size: int | None) -> tuple[bytes, int]:
    """Gives the bytes that were asked for, and the file's size. Raises NoReply if something else came in their place.

    Otherwise a proxy's login page, or a reply that it cut short, would pass for a damaged file.
    """
    if reply.status == 416:
        data, size = b"", start if listed_size is None else listed_size
    elif ranged := re.fullmatch(r"(?:bytes[ =])?(\d+)-\d+/(\d+)", reply.headers.get("Content-Range", "").strip()):
        if int(ranged[1]) != start:
            raise NoReply(reply.url, f"it sent a file from byte {int(ranged[1]):,}, when asked for byte {start:,}")
        data, size = reply.body[:length], int(ranged[2])
    elif start > LARGEST_READ_BYTES:
        raise NoReply(reply.url, "it does not serve byte ranges")
    else:
        data, size = reply.body[start:], _stated_size(reply) or listed_size or len(reply.body)
    _require_the_file(reply, len(data), min(length, max(size - start, 0)), size, listed_size)
    return data, size


def _stated_size(reply: Reply) -> int | None:
    stated = reply.headers.get("Content-Length", "")
    is_of_the_file = stated.isdecimal() and reply.headers.get("Content-Encoding", "identity") == "identity"
    return int(stated) if is_of_the_file else None


def _require_the_file(reply: Reply, received: int, expected: int, size: int, listed_size: int | None) -> None:
    is_whole = received == expected and listed_size in (None, size)
    if is_web_page(reply.body) and (listed_size is None or not is_whole):
        raise NoReply(reply.url, "it sent a web page in the place of a file, as a proxy that wants a login does")
    if listed_size not in (None, size):
        raise NoReply(reply.url, f"it sent a file of {size:,} bytes for one that is listed with {listed_size:,}")
    if not is_whole:
        raise NoReply(reply.url, f"it sent {received:,} bytes of a file, when {expected:,} were due")


class RemoteFile(io.RawIOBase):
    """Reads ahead in growing steps, so that a long header takes few round trips."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch, self._step = fetch, FIRST_READ_BYTES
        self._window, self._size = fetch(0, self._step)
        self._start = self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        if self._position >= self._size:
            return 0
        if not self._start <= self._position < self._start + len(self._window):
            if self._position == self._start + len(self._window):
                self._step = min(self._step * 4, LARGEST_READ_BYTES)
            self._window, _ = self._fetch(self._position, max(self._step, len(view)))
            self._start = self._position
        piece = self._window[self._position - self._start :][: len(view)]
        view[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
