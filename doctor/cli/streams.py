"""Standard output and error, guarded for whatever writes to them: the commands, the parser and the libraries."""

import io
import os
import sys
from collections.abc import Callable
from typing import TextIO

from doctor.errors import UsageError


class _Guarded(io.TextIOBase):
    """A stream that writes at once, since a failure as Python exits would change the exit status."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def _send(self, text: str) -> OSError | None:
        if text == "":  # the parser tries the stream this way, and would swallow an error
            return None
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            return error
        return None


class _Output(_Guarded):
    def write(self, text: str) -> int:
        """Writes the text. A closed pipe costs neither the files nor the verdict, but a full disk is an error."""
        error = self._send(text)
        if error and not isinstance(error, BrokenPipeError):
            raise UsageError(f"Standard output could not be written: {error.strerror}.") from error
        return len(text)


class _Messages(_Guarded):
    def __init__(self, stream: TextIO, hide: Callable[[str], str]) -> None:
        super().__init__(stream)
        self._hide = hide

    def write(self, text: str) -> int:
        """Writes the text without its secrets, or drops it if it cannot be delivered."""
        self._send(self._hide(text) if isinstance(text, str) else text)  # the parser tries bytes, and expects an error
        return len(text)


def guard_streams(hide: Callable[[str], str]) -> None:
    """Guards the streams. A closed one becomes the null device, so that no other file takes its number."""
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    sys.stdout = _Output(sys.stdout or open(os.devnull, "w"))  # noqa: SIM115
    sys.stderr = _Messages(sys.stderr or open(os.devnull, "w", errors="replace"), hide)  # noqa: SIM115
