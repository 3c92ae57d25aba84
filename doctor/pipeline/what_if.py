"""Hardware that is only named, with --gpu and --driver."""

import re

from doctor.data import table
from doctor.errors import UsageError, did_you_mean
from doctor.facts import MIB, Cpu, Fact, Gpu, Level, Machine, NvidiaDriver, Ram

DRIVER_RESERVE_BYTES = 480 * MIB
MOST_GPUS = 64


class _Card(Fact, frozen=True):
    names: str
    model: str
    mib: int
    capability: Level


class _Cards(Fact, frozen=True):
    gpu: tuple[_Card, ...]
    cuda_of_driver: dict[int, Level]


def known_gpus() -> dict[str, _Card]:
    return {card.names.split()[0]: card for card in table("gpus", _Cards).gpu}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|[rg]tx|(?<=\d)gi?b|[\W_]", "", name.lower())


def _card(name: str) -> _Card:
    for plain in (_plain(name), _plain(name).removesuffix("g")):  # A10G is a name, and A100-80G a size
        for card in known_gpus().values():
            spellings = [*card.names.split(), card.model]
            sizes = ("", *range(card.mib // 1024, int(card.mib / 900) + 1))
            if any(plain == _plain(f"{each} {size}") for each in spellings for size in sizes):
                return card
    known = list(known_gpus())
    raise UsageError(f"--gpu: {name!r} is not known.{did_you_mean(name.upper(), known)} Known: {', '.join(known)}.")


def what_if_machine(gpus: str, driver: str | None) -> Machine:
    """Reads `2xA10G`, `A10G x2`, `h100:8` or `A10G,T4`. What is not stated is unknown, and is not judged."""
    cards: list[_Card] = []
    for part in re.split("[,+]", gpus):
        found = re.fullmatch(
            r"\s*(?:(\d+)\s*[x\u00d7*]\s*)?(.*?)(?:(?:(?<!t)[x\u00d7]|[*:])\s*(\d{1,3}))?\s*", part, re.I | re.S
        )
        assert found
        count = int(found[1] or found[3] or 1)
        if not 1 <= count <= MOST_GPUS:
            raise UsageError(f"--gpu: the count must be from 1 to {MOST_GPUS}, not {count}.")
        cards += [_card(found[2])] * count
    return Machine(
        origin="what-if",
        os="linux",
        cpu=Cpu(arch="x86_64", name=""),
        ram=Ram(total_bytes=0, available_bytes=0),
        gpus=tuple(_gpu(index, card) for index, card in enumerate(cards)),
        nvidia=driver_named(driver),
    )


def _gpu(index: int, card: _Card) -> Gpu:
    total = card.mib * MIB - DRIVER_RESERVE_BYTES
    return Gpu(
        index=index, ordinal=index, name=card.model, capability=card.capability, total_bytes=total, free_bytes=total
    )


def driver_named(version: str | None) -> NvidiaDriver:
    return NvidiaDriver(version=version, cuda=_cuda_of(version) if version else None, has_libcuda=True)


def _cuda_of(driver: str) -> Level:
    branch = re.fullmatch(r"[rR]?(\d{3})(\.\d+)*", driver.strip())
    if not branch:
        raise UsageError(f"--driver: {driver!r} is not a driver's version, such as 535 or 570.133.20.")
    branches = table("gpus", _Cards).cuda_of_driver
    return max((cuda for first, cuda in branches.items() if first <= int(branch[1])), default=(10, 2))
