"""A GGUF file's metadata and tensors. The gguf package's reader needs the whole file, and builds its vocabulary."""

import math
import struct
from typing import Any, BinaryIO, NamedTuple

from doctor.models.ggml_types import FILE_TYPES, TENSOR_TYPES, TensorTypes
from doctor.models.headers import HEADER_LIMIT_BYTES, DamagedFile, Tensor

SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
LONGEST_KEPT = 1024  # longer strings and lists are templates and vocabularies
READ_AHEAD = 1 << 18
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[Tensor]
    length: int  # in bytes


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._data, self.position = file, size, bytearray(), 0

    def _reach(self, end: int) -> None:
        if end > HEADER_LIMIT_BYTES:
            raise DamagedFile("malformed", f"its header passes the limit of {HEADER_LIMIT_BYTES:,} bytes")
        if end > len(self._data):
            self._data += self._file.read(end - len(self._data) + READ_AHEAD)
        if end > len(self._data):
            raise DamagedFile("truncated", f"{self._size:,} bytes, which end inside its header")

    def take(self, length: int) -> bytearray:
        self._reach(self.position + length)
        self.position += length
        return self._data[self.position - length : self.position]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def string(self) -> str:
        return self.take(self.numbers("Q")[0]).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        position, data, unpack = self.position, self._data, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._reach(position + 8)
            position += 8 + unpack(data, position)[0]
        self.position = position

    def value(self, kind: int) -> Any:
        """Reads a metadata value. Of a long list it gives only the length."""
        if kind == STRING:
            return self.string()[:LONGEST_KEPT]
        if kind != ARRAY:
            return self.numbers(SCALARS[kind])[0]
        member, count = self.numbers("IQ")
        if member == STRING:
            self.skip_strings(count)
            return count
        data = self.take(count * struct.calcsize(SCALARS[member]))
        return count if count > LONGEST_KEPT else list(struct.unpack(f"<{count}{SCALARS[member]}", data))


def read_gguf(file: BinaryIO, size: int, types: TensorTypes = TENSOR_TYPES) -> Header:
    cursor = _Cursor(file, size)
    if cursor.take(4) != b"GGUF":
        raise DamagedFile("malformed", "it does not start as a GGUF file does")
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in (2, 3):
        raise DamagedFile("malformed", f"it is in GGUF version {version}, which llama.cpp does not read here")
    try:
        metadata = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(key_count)}
        placed = [_tensor(cursor, types) for _ in range(tensor_count)]
        alignment = int(metadata.get("general.alignment") or 32)
    except (KeyError, ValueError, TypeError) as error:
        raise DamagedFile("malformed", f"its header holds a type that is not known: {error}") from error
    start = math.ceil(cursor.position / alignment) * alignment
    end = max((start + offset + tensor.bytes for tensor, offset in placed), default=cursor.position)
    if size < end:  # llama.cpp ignores whatever follows the tensors
        raise DamagedFile("truncated", f"{size:,} bytes where its header describes {end:,}")
    return Header(metadata, [tensor for tensor, _ in placed], cursor.position)


def encoded_metadata(file: BinaryIO, size: int) -> dict[str, bytes]:
    """Gives each value of a sound file as it is stored, with its type before it."""
    cursor, found = _Cursor(file, size), {}
    *_, key_count = cursor.numbers("IIQQ")
    for _ in range(key_count):
        key, start = cursor.string(), cursor.position
        cursor.value(*cursor.numbers("I"))
        length, cursor.position = cursor.position - start, start
        found[key] = bytes(cursor.take(length))
    return found


def _tensor(cursor: _Cursor, types: TensorTypes) -> tuple[Tensor, int]:
    name, (rank,) = cursor.string(), cursor.numbers("I")
    if rank > 4:
        raise ValueError(f"{rank} dimensions")
    *shape, code, offset = cursor.numbers("Q" * rank + "IQ")
    kind = types[code]
    length = math.prod(shape) // kind.block_elements * kind.block_bytes
    return Tensor(name, kind.name, tuple(reversed(shape)), length), offset


def file_type(metadata: dict[str, Any]) -> str:
    code = metadata.get("general.file_type")
    return FILE_TYPES.get(code, "GGUF") if isinstance(code, int) else "GGUF"
