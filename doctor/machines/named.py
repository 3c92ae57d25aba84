"""Tells one named machine from a fleet. A request is for one machine, so a fleet is kept beside it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from doctor.config.settings import PLACES
from doctor.config.values import Fields, listed
from doctor.machines.what_if import SEVERAL_MACHINES
from doctor.report.documents import LIMIT_BYTES

if TYPE_CHECKING:
    from doctor.machines.host import Host


def with_fleet_apart(given: Mapping[str, Any], usual: Mapping[str, Any]) -> tuple["list[Host]", Fields, Fields]:
    """Gives the fleet, which is empty for one machine, and both sets of settings with only its first in them."""
    is_given = any(given.get(name) is not None for name in PLACES)
    chosen = given if is_given else usual
    gpus, paths = ([*dict.fromkeys(map(_text, listed(chosen.get(name))))] for name in ("gpu", "machine"))
    fleet: list[Host] = []
    if len(gpus) > 1 or any(map(SEVERAL_MACHINES.fullmatch, gpus)):
        from doctor.machines.fleets import what_if_hosts

        driver = given.get("driver") or chosen.get("driver")
        fleet = what_if_hosts(gpus, str(driver) if driver else None)
    elif len(paths) > 1 or any(map(_may_hold_several, paths)):
        from doctor.machines.fleets import described_hosts

        fleet = described_hosts(paths)
    return fleet, _with_the_first(given), _with_the_first(usual)


def _text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _may_hold_several(path: str) -> bool:
    """Tells a fleet or a list of nodes from a snapshot. A pipe can be read only once, so it is not looked into."""
    file = Path(path).expanduser()
    if not file.is_file() or not os.access(file, os.R_OK):
        return bool(path.strip()) and (path == "-" or file.is_dir() or file.is_fifo())
    with file.open("rb") as opened:
        return b"apiVersion" in opened.read(LIMIT_BYTES).replace(b"\0", b"")


def _with_the_first(settings: Mapping[str, Any]) -> Fields:
    firsts = {
        name: next(iter(listed(settings[name])), "") for name in ("gpu", "machine") if settings.get(name) is not None
    }
    return {**settings, **firsts}
