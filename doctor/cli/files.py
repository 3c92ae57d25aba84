"""Writes a command's files, and loses nothing by it."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from doctor.errors import UsageError


def ensure_writable(file: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuses now what would otherwise lose the report of a long warm-up, or the file that it was made from."""
    if any(source and Path(source).expanduser().resolve() == file.resolve() for source in inputs):
        raise UsageError(f"--output would overwrite {file}, which this command reads.")
    if not os.path.isdir(file.parent):
        raise UsageError(f"--output: the folder {file.parent} does not exist.")
    if os.path.isdir(file) or not os.access(file if _is_special(file) else file.resolve().parent, os.W_OK):
        raise UsageError(f"--output: {file} cannot be written.")


def _is_special(file: Path) -> bool:
    return os.path.exists(file) and not os.path.isfile(file)


def write_whole(file: Path, text: str) -> None:
    """Through a draft, so that a full disk leaves an earlier file as it was."""
    try:
        if _is_special(file):  # a pipe or a device, which must not be replaced
            file.write_text(text, encoding="utf-8")
            return
        target = file.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".llmdoctor-") as folder:
            draft = Path(folder, target.name)
            draft.write_text(text, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise UsageError(f"--output: {file} could not be written: {error.strerror}.") from error
