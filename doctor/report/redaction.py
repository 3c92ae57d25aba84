"""Takes secrets out of a report, wherever they came from."""

import re
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

HIDDEN = "[redacted]"
SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)")


def redacted(value: T, request: object = None) -> T:
    return msgspec.convert(_scrub(msgspec.to_builtins(value)), type(value))


def _scrub(value: Any) -> Any:
    if isinstance(value, str):
        return SECRETS.sub(HIDDEN, value.encode(errors="replace").decode())
    if isinstance(value, dict):
        return {_scrub(key): _scrub(item) for key, item in value.items()}
    return [_scrub(item) for item in value] if isinstance(value, list | tuple) else value
