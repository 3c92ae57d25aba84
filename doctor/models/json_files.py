"""A checkpoint's JSON files, read as transformers reads them: a file that it would refuse must not pass here."""

import json
import re
import sys
from typing import Any, BinaryIO

import msgspec

from doctor.models.headers import DamagedFile

LIMIT_BYTES = 100_000_000
MAX_LEVELS = 64  # published files have under ten, and loaders copy a config by recursion
TOO_DEEP = f"its JSON is nested more than {MAX_LEVELS} levels deep"
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")


def parse_object(file: BinaryIO, size: int) -> dict[str, Any]:
    if size > LIMIT_BYTES:
        raise DamagedFile("malformed", f"it has {size:,} bytes, and the limit is {LIMIT_BYTES:,}")
    try:
        text = file.read().decode("utf-8")
    except UnicodeDecodeError as error:
        raise DamagedFile("malformed", "it is not UTF-8 text, the only kind that loaders read") from error
    content = _decoded(text)
    if not isinstance(content, dict):
        raise DamagedFile("malformed", "it does not hold a JSON object")
    if _is_too_deep(content):
        raise DamagedFile("malformed", TOO_DEEP)
    if ESCAPED_SURROGATE.search(text) and (lone := SURROGATE.search(json.dumps(content, ensure_ascii=False))):
        raise DamagedFile("malformed", f"it holds a lone surrogate, \\u{ord(lone[0]):x}, which is half of a character")
    return content


def _decoded(text: str) -> Any:
    if text.startswith("\ufeff"):
        raise DamagedFile("malformed", "it starts with a byte order mark (BOM), which loaders refuse")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        detail = f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        raise DamagedFile("malformed", detail) from error
    except ValueError as error:
        detail = f"it holds a number of over {sys.get_int_max_str_digits():,} digits, which Python refuses to read"
        raise DamagedFile("malformed", detail) from error
    except RecursionError as error:
        raise DamagedFile("malformed", TOO_DEEP) from error


def _is_too_deep(content: dict[str, Any]) -> bool:
    level: list[Any] = [content]
    for _ in range(MAX_LEVELS):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for values in children for child in values if isinstance(child, dict | list)]
    return bool(level)


def check_syntax(file: BinaryIO, size: int) -> None:
    """Builds nothing: a vocabulary's 150,000 entries would cost more than all the other checks."""
    try:
        msgspec.json.decode(file.read(LIMIT_BYTES), type=msgspec.Raw)
    except msgspec.DecodeError as error:
        raise DamagedFile("truncated" if "truncated" in str(error) else "malformed", str(error)) from error
    except RecursionError as error:
        raise DamagedFile("malformed", TOO_DEEP) from error
