"""Tensor shapes from a torch.save file, without torch and without running anything that the pickle names."""

import math
import pickle
import zipfile
from typing import IO, Any, BinaryIO, NamedTuple

import msgspec

from doctor.models.headers import BITS, HEADER_LIMIT_BYTES, DamagedFile, Size, Tensor, expect_size

STORAGES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "Bool": "BOOL",
}
LEGACY_PREAMBLE_PICKLES = 3


class _Storage(NamedTuple):
    key: str
    dtype: str
    elements: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]


class _Inert(dict[Any, Any]):
    """Stands in for every class and function that the pickle asks for."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _ShapeReader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: set[_Storage] = set()

    def find_class(self, module: str, name: str) -> Any:
        if name.startswith("_rebuild_tensor"):
            return lambda storage, offset, shape, *_: _View(storage, offset, tuple(shape))
        if name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return name.removesuffix("Storage") if name.endswith("Storage") else _Inert

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, _, elements, *_ = reference
        storage = _Storage(key, STORAGES.get(kind, "U8"), elements)
        self.storages.add(storage)
        return storage


def read_pickle(file: BinaryIO, size: int) -> list[Tensor]:
    zipped = file.read(2) == b"PK"
    file.seek(0)
    try:
        state = _from_zip(file) if zipped else _from_legacy(file, size)
        # Tied weights are views of one storage, and count once.
        views = {name: view for name, view in state.items() if isinstance(view, _View)}
        first_names = {view: name for name, view in reversed(views.items())}
        return [_tensor(name, view, is_alias=first_names[view] != name) for name, view in views.items()]
    except zipfile.BadZipFile as error:
        raise DamagedFile("truncated", "the archive's directory, which ends the file, is missing or broken") from error
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, MemoryError) as error:
        raise DamagedFile("malformed", f"it is not a torch checkpoint: {error}") from error


def _tensor(name: Any, view: _View, is_alias: bool) -> Tensor:
    name, shape = msgspec.convert((name, view.shape), tuple[str, tuple[Size, ...]])
    return Tensor(name, view.storage.dtype, shape, math.prod(shape) * BITS[view.storage.dtype] // 8, is_alias)


def _from_zip(file: BinaryIO) -> Any:
    with zipfile.ZipFile(file) as archive:
        found = [entry for entry in archive.infolist() if entry.filename.endswith("data.pkl")]
        if not found or found[0].file_size > HEADER_LIMIT_BYTES:
            raise ValueError("the archive holds no data.pkl of a plausible size")
        with archive.open(found[0]) as index:
            return _ShapeReader(index).load()


def _from_legacy(file: BinaryIO, size: int) -> Any:
    for _ in range(LEGACY_PREAMBLE_PICKLES):
        _ShapeReader(file).load()
    reader = _ShapeReader(file)
    state = reader.load()
    _ShapeReader(file).load()  # the order of the storages, each of which follows with an 8-byte length
    expected = file.tell() + sum(8 + storage.elements * BITS[storage.dtype] // 8 for storage in reader.storages)
    expect_size(min(size, expected), expected)  # torch ignores what follows
    return state
