"""Unwraps a message that holds a chain of errors, as in "load failed: cannot open: permission denied"."""

import re

_FAILURE = r"failed|failure|error|exception|unable\ to|could\ ?n[o']t|cannot|terminated"
_WRAPPER = re.compile(
    rf"""(?:[\w./-]{{1,80}}:\ +){{0,3}}
        (?: .{{0,200}}?\berr(?:or)?="       # Go's records
          | (?:\w{{1,40}}\(){{1,4}}"        # Rust's nested variants
          | [^:.]{{0,80}}?\b(?:{_FAILURE})\b[^:]{{0,120}}:\ +
        )(?=[^\s/]\S*\ \S)""",
    re.X | re.I,
)


def reason_start(message: str) -> int:
    """Gives the place in a message at which its innermost reason starts. It is 0 where nothing wraps it."""
    start = 0
    while wrapper := _WRAPPER.match(message, start):
        start = wrapper.end()
    return start


def unwrapped(message: str) -> str:
    reason = message[reason_start(message) :]
    closes_a_quote = reason.count('"') % 2
    return re.sub(r'"\)*$', "", reason) if closes_a_quote else reason
