"""How checks and engines speak of memory that other processes hold."""

from doctor.facts.base import MIB, size
from doctor.facts.finding import Fix
from doctor.facts.machine import Holder

NOTABLE_BYTES = 256 * MIB
MAKE_ROOM = Fix("Stop what holds the memory. If this deploy replaces it, pass --assume-idle.", topic="make-room")


def in_use(occupied: int, holders: tuple[Holder, ...]) -> str:
    named = ", ".join(map(_holder, holders)) or "processes that cannot be seen from here"
    return f"{size(occupied)} is in use, by {named}."


def _holder(holder: Holder) -> str:
    if holder.is_planned:
        return f"{holder.name}, which starts with it"
    held = f", {size(holder.bytes)}" if holder.bytes else ""
    return f"{holder.name or 'a process'} (pid {holder.pid}{held})"
