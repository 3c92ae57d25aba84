"""Hardware that is only named, with --gpu and --driver."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from doctor.data import table
from doctor.errors import UsageError
from doctor.facts.base import MajorMinor
from doctor.facts.machine import UNNAMED_CARD, Cpu, Gpu, Machine, NvidiaDriver, Ram, numbered
from doctor.machines.cards import Card, Cards, Choice, card_named

MAX_GPUS = 64
MAX_CHARACTERS = 500
BETWEEN_KINDS = re.compile(r",|\+(?!me\b|gfx\b)")  # those two end MIG profiles
# The x of RTX and of gfx is no sign of multiplication.
COUNTED = re.compile(
    r"(?:(?P<before>\d{1,3})\s*[x\u00d7*])?(?P<name>.*?)(?:(?:(?<![tf])[x\u00d7]|[*:])\s*(?P<after>\d{1,3}))?",
    re.I | re.S,
)
SEVERAL_MACHINES = re.compile(r"\s*(?P<count>\d{1,6})\s*[x\u00d7*]\s*(?P<gpus>\d{1,3}\s*[x\u00d7*].+)", re.I | re.S)


def what_if_machine(gpus: str, driver: str | None) -> Machine:
    """Reads `2xA10G`, `A10G x2`, `h100:8` or `A10G,T4`. What is not stated is unknown, and is not judged."""
    if len(gpus) > MAX_CHARACTERS:
        raise UsageError(f"--gpu is too long: the limit is {MAX_CHARACTERS} characters. Write alike cards as 8xH100.")
    choices = [choice for part in BETWEEN_KINDS.split(gpus) for choice in _choices(part.strip())]
    cards = [choice.card for choice in choices for _ in range(choice.card.dies)]
    shared = max((card.total_bytes for card in cards if card.unified), default=0)
    assumptions = (sentence for choice in choices for sentence in _assumptions(choice))
    _require_one_vendor(cards)
    machine = Machine(
        origin="what-if",
        os="linux",
        cpu=Cpu(arch="aarch64" if any(card.arm for card in cards) else "x86_64", name=""),
        ram=Ram(total_bytes=shared, available_bytes=shared),
        gpus=_gpus(cards),
        assumptions=tuple(dict.fromkeys(assumptions)),
    )
    return with_driver(machine, driver)


def _choices(part: str) -> list[Choice]:
    found = COUNTED.fullmatch(part)
    assert found
    if found["before"] and found["after"]:
        raise UsageError(f"--gpu: {part!r} has two counts.")
    count = int(found["before"] or found["after"] or 1)
    if not 1 <= count <= MAX_GPUS:
        raise UsageError(f"--gpu: the count must be from 1 to {MAX_GPUS}, not {count}.")
    if found["name"].strip() == UNNAMED_CARD:
        return [Choice(Card(names=UNNAMED_CARD, model="unnamed GPU", mib=0, reserve=0))] * count
    return [card_named(found["name"].strip())] * count


def _assumptions(choice: Choice) -> Iterator[str]:
    card = choice.card
    if choice.assumption:
        yield choice.assumption
    if card.dies > 1:
        yield f"Each {card.name} was taken as {card.dies} GPUs, as the system sees it."
    if card.unified:
        yield f"{card.name} shares the host's RAM, and what the system uses was not counted."


def _gpus(cards: list[Card]) -> tuple[Gpu, ...]:
    """Builds the GPUs. A process that is given MIG slices can use one of them, and no other GPU."""
    gpus = [
        Gpu(
            index=index,
            name=card.model,
            vendor="amd" if card.gfx_target else "nvidia",
            capability=card.capability,
            gfx_target=card.gfx_target,
            total_bytes=card.total_bytes,
            free_bytes=card.total_bytes,
            unified=card.unified,
            mig="instance" if card.is_slice else None,
        )
        for index, card in enumerate(cards)
    ]
    return numbered(gpus, [gpu for gpu in gpus if gpu.mig][:1] or gpus)


def _require_one_vendor(cards: list[Card]) -> None:
    if len({bool(card.gfx_target) for card in cards}) > 1:
        raise UsageError("--gpu: one server cannot use both NVIDIA's cards and AMD's. Name those that it will use.")


def with_driver(machine: Machine, version: str | None) -> Machine:
    """Gives the machine a working driver from its GPUs' vendor."""
    if {gpu.vendor for gpu in machine.gpus} != {"amd"}:
        cuda = _cuda_of(version) if version else None
        return replace(machine, nvidia=NvidiaDriver(version=version, cuda=cuda, has_libcuda=True))
    if version and not re.fullmatch(r"\d{1,2}(\.\d+)+", version):
        raise UsageError(f"--driver: {version!r} does not go with AMD's cards, whose drivers are like 6.4 or 30.20.")
    return replace(machine, amd=replace(machine.amd, version=version, is_loaded=True))


def _cuda_of(driver: str) -> MajorMinor:
    branch = re.fullmatch(r"[rR]?(\d{3})(\.\d+)*", driver.strip())
    if not branch:
        raise UsageError(f"--driver: {driver!r} is not a driver's version, such as 535 or 570.133.20.")
    branches = table("gpus", Cards).cuda_of_driver
    return max((cuda for first, cuda in branches.items() if first <= int(branch[1])), default=(10, 2))
