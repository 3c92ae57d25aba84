"""The user's own prices, in any one unit. The doctor has none of its own."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from doctor.errors import UsageError
from doctor.sizing.hardware import Hardware, read_named

LIMIT_BYTES = 100_000


class Prices:
    """A price is of one card or, where its name has a count, of that whole machine. A later one overrides."""

    def __init__(self, entries: Iterable[tuple[str, object]]) -> None:
        self._stated: dict[Hardware, float] = {}
        self.assumptions: list[str] = []
        for name, amount in entries:
            try:
                card, count, assumption, machines = read_named(str(name))
            except UsageError as error:
                raise UsageError(f"--price{str(error).removeprefix('--gpu')}") from error
            self._stated[Hardware(card, count or 1, machines)] = _amount(name, amount)
            self.assumptions += [assumption] if assumption else []

    def of(self, hardware: Hardware) -> float | None:
        if hardware in self._stated:
            return self._stated[hardware]
        machine = self._stated.get(Hardware(hardware.card, hardware.cards // hardware.machines))
        if machine is not None:
            return round(machine * hardware.machines, 10)
        each = self._stated.get(Hardware(hardware.card, 1))
        return None if each is None else round(each * hardware.cards, 10)


def _amount(name: str, stated: object) -> float:
    try:
        amount = float(str(stated))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < 1e15:
        raise UsageError(f"--price: {stated!r}, for {name}, is not a price. Write a plain number, such as 0.8.")
    return amount


def typed_prices(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        name, _, amount = word.partition("=")
        if not (name and amount):
            raise UsageError(f"--price: write {word!r} as a card and a number, such as L4=0.8.")
        yield name, amount


def prices_in(file: str | os.PathLike[str]) -> Iterable[tuple[str, object]]:
    """Reads one flat table, in TOML or in JSON."""
    try:
        with Path(file).expanduser().open("rb") as stream:
            content = stream.read(LIMIT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--prices: {file} cannot be read: {error.strerror}.") from error
    if len(content) > LIMIT_BYTES:
        raise UsageError(f"--prices: {file} is too large: the limit is {LIMIT_BYTES:,} bytes.")
    try:
        text = content.decode("utf-8-sig")
        if text.lstrip().startswith("{"):
            return msgspec.json.decode(text, type=dict[str, Any]).items()
        return msgspec.toml.decode(text, type=dict[str, Any]).items()
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"--prices: {file} must hold lines such as `L4 = 0.8`, or a JSON object: {error}.") from error
