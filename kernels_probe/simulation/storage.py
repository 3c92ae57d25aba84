"""What is known of a tensor's storage: where the engine believes it is, and whether its values mean anything.

A meta tensor with a record claims to be on the GPU or the CPU. A tensor with no record is what it says it is.
"""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import Any

from kernels_probe.simulation.gpus import gpus
from kernels_probe.simulation.journal import progress

ATTRIBUTE = "llmdoctor_record"
NOT_READERS = ("torch.", "kernels_probe.")
_addresses = itertools.count(1 << 44, 1 << 38)


class Record:
    """The simulated state of one storage. It gives the GPU's memory back when the storage dies."""

    __slots__ = ("_address", "blank", "counted_bytes", "invented", "is_result", "place")

    def __init__(self, place: str, counted_bytes: int = 0, invented: bool = False, address: int = 0) -> None:
        self.place = place
        self.counted_bytes = counted_bytes
        self.invented = invented  # it holds values, and they are made up
        self.blank = False  # it was made empty, and nothing has written to it
        self.is_result = False  # it was made empty for a kernel to fill
        self._address = address
        if counted_bytes:
            gpus.allocate(counted_bytes)

    def __del__(self) -> None:
        gpus.allocated_bytes -= self.counted_bytes

    @property
    def address(self) -> int:
        """Gives a unique address, since engines compare them to find tied weights, and every meta tensor's is 0."""
        self._address = self._address or next(_addresses)
        return self._address


def record_of(tensor: Any) -> Record | None:
    return getattr(tensor.untyped_storage(), ATTRIBUTE, None)


def attach(tensor: Any, record: Record) -> Any:
    setattr(tensor.untyped_storage(), ATTRIBUTE, record)
    return tensor


def never_filled(model: Any) -> list[str]:
    """Returns the matrices that nothing was loaded into. Scales and the like are left out: they may be optional."""
    names = []
    for name, parameter in model.named_parameters():
        is_matrix = name.endswith(("weight", "weight_packed")) and parameter.dim() >= 2 and parameter.numel() > 0
        record = record_of(parameter)
        if is_matrix and record and record.blank:
            names.append(name)
    return names


def note_invented_value_read() -> None:
    """Remembers the function that was given a made-up value, and its caller, which may act on its result."""
    progress.has_guessed = True
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(NOT_READERS):
        frame = frame.f_back
    if frame:
        progress.readers_of_invented_values.add(frame.f_code)
    if frame and frame.f_back:
        progress.readers_of_invented_values.add(frame.f_back.f_code)
