"""Tables for what cannot be observed. Each file says where its rows come from."""

import functools
from pathlib import Path
from typing import TypeVar, cast

import msgspec

T = TypeVar("T")


def table(name: str, schema: type[T]) -> T:
    return cast(T, _load(name, schema))  # type: ignore[arg-type]


@functools.cache
def _load(name: str, schema: type) -> object:
    return msgspec.toml.decode((Path(__file__).parent / f"{name}.toml").read_bytes(), type=schema)
