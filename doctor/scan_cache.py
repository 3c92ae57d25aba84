"""Keeps what was worked out from binaries and source files, for as long as they and the doctor are unchanged.

Nothing depends on it: an entry that cannot be read or written is worked out again.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from doctor.cache import SCANS, cache_folder
from doctor.process import is_node_agent

T = TypeVar("T")

SWITCH = "LLMDOCTOR_NO_CACHE"
SECOND = 10**9
SETTLING_NS = 3 * SECOND  # longer than any file system's tick, within which a second change would not show
MAX_ENTRIES, LARGEST_ENTRY_BYTES, WRITES_BETWEEN_TRIMS = 2048, 1 << 16, 256
DIGEST_BYTES = 20
ENTRY_NAME = re.compile(f"[0-9a-f]{{{2 * DIGEST_BYTES}}}")
OWN_CODE = Path(__file__).parent
LOADED_NS = time.time_ns()

_writes = itertools.count()


def file_identity(status: os.stat_result, now_ns: int) -> str | None:
    """Changes whenever the file does, or is None where that is not certain. Take it before the file is read.

    A program can set the mtime back, but not the ctime. One in whole seconds may be made up, as in squashfs.
    """
    if status.st_ctime_ns % SECOND == 0 or status.st_ctime_ns > now_ns - SETTLING_NS:
        return None
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def text_identity(text: str) -> str:
    return _digest(text.encode(errors="surrogatepass")).hex()


def remembered(question: tuple[object, ...], inputs: Sequence[str | None], schema: type[T], work: Callable[[], T]) -> T:
    """Caches `work`, which must depend only on `question` and on the files or texts whose identities are `inputs`."""
    key = _key(question, inputs)
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        if key:
            return msgspec.msgpack.decode(_read(key), type=schema)
    answer = work()
    keep(question, inputs, answer)
    return answer


def keep(question: tuple[object, ...], inputs: Sequence[str | None], answer: object) -> None:
    """Replaces what is remembered, for an answer that grows."""
    if key := _key(question, inputs):
        with contextlib.suppress(OSError, ValueError, OverflowError):  # not every name or number can be encoded
            _write(key, msgspec.msgpack.encode(answer))


def _key(question: tuple[object, ...], inputs: Sequence[str | None]) -> bytes | None:
    if os.environ.get(SWITCH) or sys.platform == "win32" or None in inputs or not (code := _code_identity()):
        return None
    return _digest(repr((code, question, *inputs)).encode())


@functools.cache
def _code_identity() -> str | None:
    """Covers the doctor, its decoder and Python's parser. Code that changed after it was loaded has none."""
    decoder = importlib.util.find_spec("iced_x86")
    if is_node_agent() or not (decoder and decoder.origin):
        return None
    try:
        files = [file_identity(os.stat(file), LOADED_NS) for file in (decoder.origin, *sorted(_own_files()))]
    except OSError:
        return None
    return None if None in files else text_identity(repr((sys.version, files)))


def _own_files() -> Iterator[str]:
    for folder, folders, names in os.walk(OWN_CODE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (f"{folder}/{name}" for name in names)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


def _read(key: bytes) -> bytes:
    with _private_folder() as folder, open(_entry(folder, key, os.O_RDONLY), "rb") as entry:
        seal, answer = entry.read(DIGEST_BYTES), entry.read(LARGEST_ENTRY_BYTES)
        with contextlib.suppress(OSError):
            os.utime(entry.fileno())  # so that the least recently used is trimmed first
    if seal != _digest(key + answer):
        raise ValueError("it is damaged, or another run is writing it")
    return answer


def _write(key: bytes, answer: bytes) -> None:
    if len(answer) > LARGEST_ENTRY_BYTES:
        return
    with _private_folder(makes=True) as folder:
        if next(_writes) % WRITES_BETWEEN_TRIMS == 0:
            _trim(folder)
        with open(_entry(folder, key, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as entry:
            entry.write(_digest(key + answer) + answer)


def _entry(folder: int, key: bytes, flags: int) -> int:
    return os.open(key.hex(), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _trim(folder: int) -> None:
    names = list(filter(ENTRY_NAME.fullmatch, os.listdir(folder)))
    if len(names) > MAX_ENTRIES:
        names.sort(key=lambda name: os.lstat(name, dir_fd=folder).st_mtime_ns)
        for name in names[: -MAX_ENTRIES // 2]:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)


@contextlib.contextmanager
def _private_folder(makes: bool = False) -> Iterator[int]:
    """Opens the folder, unless someone else could have put a verdict there."""
    path = os.path.join(cache_folder(os.environ), SCANS.name)
    if not os.path.isabs(path):
        raise FileNotFoundError("there is no home")
    if makes and not os.path.exists(path):
        # Under sudo, a folder made in the user's home would be closed to the user.
        if next(filter(Path.exists, Path(path).parents)).stat().st_uid != os.geteuid():
            raise PermissionError("the home is another user's")
        os.makedirs(path, mode=0o700, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("others can write to it")
        yield folder
    finally:
        os.close(folder)
