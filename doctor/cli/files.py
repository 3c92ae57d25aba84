"""Writes a command's output files, and replaces only llmdoctor's own."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from doctor.errors import UsageError
from doctor.facts import Report
from doctor.report.documents import read_report_or_snapshot
from doctor.target import MAX_LINKS
from doctor.workloads.allowed_paths import leaves_checkout

Content = Literal["nothing", "report", "snapshot", "other"]

DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
COLOUR = re.compile(r"\x1b\[[\d;]*m")
VERDICT = "(PASS|WARN|FAIL|INCOMPLETE)"
# How each format begins. What a shell saved may have the lines of progress before it.
OWN_OPENING = re.compile(
    rf"""\s*(llmdoctor:\ .*\s+)*
    ( {VERDICT}\ \ [A-Z\d]
    | \#\#\ {VERDICT}:\ [A-Z\d]
    | <\?xml[^>]*>\s*<testsuites>\s*<testsuite\ name="llmdoctor[\ "]
    | \{{\s*"schema_version":\s*\d+,\s*"kind":\s*"(?P<kind>\w+)",\s*"tool_version":
    )""",
    re.X,
)
OPENING_BYTES = 4096


def require_writable(
    file: Path, inputs: Iterable[str | Path | None] = (), wanted: Content = "report", option: str = "--output"
) -> None:
    """Refuses, before a long run, an output that cannot be written or may not be replaced. `option` named it."""
    real = Path(os.path.realpath(file))
    if any(source and os.path.realpath(os.path.expanduser(source)) == str(real) for source in inputs):
        raise UsageError(f"{option} would overwrite {file}, which this command reads.")
    if leaves_checkout(file):
        raise UsageError(f"{option}: {file} is a link out of the checkout. To write there, name {real} itself.")
    if not os.path.isdir(file.parent):
        raise UsageError(f"{option}: the folder {file.parent} does not exist.")
    is_stream = _is_stream(file)
    if os.path.isdir(file) or not os.access(file if is_stream else real.parent, os.W_OK):
        raise UsageError(f"{option}: {file} cannot be written.")
    held = "nothing" if is_stream or not os.path.exists(file) else _held_in(file)
    if held not in ("nothing", wanted):
        what = "not a report or a snapshot of llmdoctor's" if held == "other" else f"a {held}, and not a {wanted}"
        raise UsageError(f"{option} would overwrite {file}, which is {what}. Name another file, or remove that one.")


def _held_in(file: Path) -> Content:
    try:
        with file.open("rb") as stream:
            opening = stream.read(OPENING_BYTES)
        if len(opening) < OPENING_BYTES and not opening.strip():
            return "nothing"
        if own := OWN_OPENING.match(COLOUR.sub("", opening.decode("utf-8-sig", errors="replace"))):
            return "snapshot" if own["kind"] == "snapshot" else "report"
        # Another tool may have sorted its keys.
        return "report" if isinstance(read_report_or_snapshot(file), Report) else "snapshot"
    except (OSError, ValueError):
        return "other"


def _is_stream(file: Path) -> bool:
    """Tells whether it is added to and never replaced: a pipe, a device, an open file or a CI step's summary."""
    if not os.path.exists(file):
        return False
    summary = os.environ.get("GITHUB_STEP_SUMMARY", "")
    return not os.path.isfile(file) or _names_descriptor(file) or (os.path.exists(summary) and file.samefile(summary))


def _names_descriptor(file: Path) -> bool:
    path = os.path.abspath(file)
    for _ in range(MAX_LINKS):
        if DESCRIPTOR.fullmatch(path) or not os.path.islink(path):
            break
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return bool(DESCRIPTOR.fullmatch(path))


def write_whole(file: Path, text: str) -> None:
    """Replaces a file atomically, so that a full disk leaves the old one as it was. A stream is appended to."""
    try:
        if _is_stream(file):
            with file.open("a", encoding="utf-8") as stream:
                stream.write(text)
            return
        target = Path(os.path.realpath(file))
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".llmdoctor-") as folder:
            draft = Path(folder, target.name)
            draft.write_text(text, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise UsageError(f"--output: {file} could not be written: {error.strerror}.") from error
