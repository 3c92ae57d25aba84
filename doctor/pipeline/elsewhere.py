"""Machines other than this one as it stands: hardware that is only named, and the inside of a container."""

import re

from msgspec.structs import replace

from doctor.data import table
from doctor.errors import UsageError, did_you_mean
from doctor.facts import MIB, Container, Cpu, Fact, Gpu, Level, Machine, NvidiaDriver, Ram, Space, masked, numbered

DRIVER_RESERVE_BYTES = 480 * MIB
# The newest CUDA that each driver branch supports, from NVIDIA's release notes.
CUDA_OF_DRIVER = {
    450: (11, 0),
    455: (11, 1),
    460: (11, 2),
    465: (11, 3),
    470: (11, 4),
    495: (11, 5),
    510: (11, 6),
    515: (11, 7),
    520: (11, 8),
    525: (12, 0),
    530: (12, 1),
    535: (12, 2),
    545: (12, 3),
    550: (12, 4),
    555: (12, 5),
    560: (12, 6),
    565: (12, 7),
    570: (12, 8),
    575: (12, 9),
    580: (13, 0),
    590: (13, 1),
    595: (13, 2),
    610: (13, 3),
    620: (13, 5),
}
MOST_GPUS = 64


class _Card(Fact, frozen=True):
    names: str
    model: str
    mib: int
    capability: Level


class _Cards(Fact, frozen=True):
    gpu: tuple[_Card, ...]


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


def imagined(gpus: str, driver: str | None) -> Machine:
    """`2xA10G`, `A10G x2`, `h100:8` or `A10G,T4`. What it does not state is unknown, and is not judged."""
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
    return max((cuda for first, cuda in CUDA_OF_DRIVER.items() if first <= int(branch[1])), default=(10, 2))


def as_in_container(host: Machine, container: Container, mask: str | None) -> Machine:
    """The host's own masks do not reach a container, and `mask` is the one that it is given."""
    usable = [gpu for gpu in host.gpus if not gpu.error and gpu.mig != "unpartitioned"]
    wanted = container.gpus or "0"
    given = usable if wanted == "all" else usable[: int(wanted)] if wanted.isdigit() else []
    if wanted.startswith("device="):
        names = wanted.removeprefix("device=").split(",")
        given = [gpu for gpu in usable if str(gpu.index) in names or gpu.uuid in names or "all" in names]
    visible = masked(given, mask)
    ram, limit = host.ram, container.memory_bytes
    if limit and (limit < ram.total_bytes or not ram.total_bytes):
        ram = Ram(total_bytes=limit, available_bytes=min(limit, ram.available_bytes or limit), limited_by="--memory")
    shm = container.shm_bytes
    return replace(
        host,
        container=container.runtime,
        gpus=numbered(given, visible),
        nvidia=host.nvidia if container.gpus else NvidiaDriver(pci_gpus=len(usable) or host.nvidia.pci_gpus),
        masks={} if mask is None else {"CUDA_VISIBLE_DEVICES": mask},
        ram=ram,
        shm=Space("/dev/shm", shm, shm) if shm else host.shm,
        disk=None,
    )
