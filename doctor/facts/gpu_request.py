"""The value of Docker's --gpus, read as docker/cli's opts/gpus.go reads it: as one line of CSV."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

KEYS = ("count", "device", "capabilities", "driver", "options")
FIELD = r'(?:"(?:[^"]|"")*"|[^",]*)'
EVERY_GPU = -1


class GpuRequest(NamedTuple):
    how_many: int = 0
    devices: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    refusal: str | None = None  # why Docker's client does not take it


def gpu_request(value: str) -> GpuRequest:
    if not value or not re.fullmatch(f"{FIELD}(?:,{FIELD})*", value):
        return _refused("it is not a line of CSV")
    given: dict[str, str] = {}
    for field in next(csv.reader([value.replace("\n", " ").replace("\r", " ")])):
        key, has_value, text = field.partition("=")
        if has_value and key not in KEYS:
            return _refused(f"it has no key {key!r}")
        if has_value and key in given:
            return _refused(f"it gives {key!r} twice")
        key, text = (key, text) if has_value else ("count", field)
        if key == "count" and not re.fullmatch(r"all|[+-]?[0-9]{1,18}", text):
            return _refused(f"it reads {text!r} as a count")
        given[key] = text
    count = given.get("count", "0" if "device" in given else "1")
    return GpuRequest(
        how_many=EVERY_GPU if count == "all" else max(int(count), EVERY_GPU),
        devices=tuple(given["device"].split(",")) if "device" in given else (),
        capabilities=tuple(given["capabilities"].split(",")) if "capabilities" in given else (),
    )


def last_value(name: str, options: Sequence[str]) -> str | None:
    """Finds what a long option is given among a container's options."""
    values = (
        following if word == name else word.removeprefix(f"{name}=")
        for word, following in zip(options, (*options[1:], ""), strict=False)
        if word.partition("=")[0] == name
    )
    return [None, *values][-1]


def _refused(reason: str) -> GpuRequest:
    return GpuRequest(how_many=EVERY_GPU, refusal=reason)
