"""Leaves nothing in /dev/shm. A run is killed at its end, so the engine's own clean-up never comes."""

from __future__ import annotations

import os
import sys
import tempfile
from multiprocessing import resource_tracker, shared_memory
from typing import Any

from kernels_probe.simulation import journal
from kernels_probe.simulation.patching import nothing

FOLDER = "/dev/shm/"


def install() -> None:
    native = vars(shared_memory)["_posixshmem"]
    native.shm_open = lambda name, flags, mode=0o600: os.open(_in_scratch(name), flags, mode)
    native.shm_unlink = lambda name: os.unlink(_in_scratch(name))
    resource_tracker.register = resource_tracker.unregister = nothing
    sys.addaudithook(_note_new_file)


def _in_scratch(name: str) -> str:
    return os.path.join(tempfile.gettempdir(), name.lstrip("/"))


def _note_new_file(event: str, details: tuple[Any, ...]) -> None:
    """Tells the watcher of a file that the engine makes by its path, so that the watcher removes it."""
    is_shared = event == "open" and str(details[0]).startswith(FOLDER)
    if is_shared and details[2] & os.O_CREAT and not os.path.exists(details[0]):
        journal.send("created", path=str(details[0]))
