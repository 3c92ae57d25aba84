"""llmdoctor cache."""

import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from doctor.errors import UsageError

if TYPE_CHECKING:
    from doctor.cache import Kind


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all of it that no running check is using.")] = False,
) -> None:
    """Show what is kept on disk, and its size."""
    from doctor.cache import KINDS, cache_folder
    from doctor.cli.output import prepare_stdout
    from doctor.report.formats.wording import printable
    from doctor.report.redaction.identities import without_homes

    env = dict(os.environ)
    folder = Path(os.path.realpath(cache_folder(env)))
    try:
        lines = [*(_cleared(folder, env) if clear else ()), str(folder)]
        lines += [line for kind in KINDS for line in _of_kind(kind, env)]
        lines += [*_of_the_rest(folder), *_of_docker(env)]
    except OSError as error:
        problem = "cleared" if clear else "read"
        raise UsageError(f"{error.filename or folder} cannot be {problem}: {error.strerror}.") from error
    prepare_stdout(for_people=True)
    for line in (*lines, "", "Weights lie in the Hub's cache, which the engines share. It is left alone."):
        print(printable(without_homes(line)))


def _cleared(folder: Path, env: Mapping[str, str]) -> Iterator[str]:
    from doctor.cache import IMAGES, KINDS, Store
    from doctor.facts.base import size
    from doctor.software.image.docker_copies import drop_orphans

    before = _total(folder)
    for path in _parts(folder):
        Store(path).clear()
    if docker := shutil.which("docker"):
        drop_orphans(docker, IMAGES.folder(env), env)
    is_in_use = any(Store(kind.folder(env)).entries() for kind in KINDS)
    yield f"Freed {size(max(before - _total(folder), 0))}." + (" A running check uses the rest." if is_in_use else "")
    yield ""


def _of_kind(kind: "Kind", env: Mapping[str, str]) -> Iterator[str]:
    from doctor.cache import Store
    from doctor.facts.base import size

    folder, limit = kind.folder(env), kind.limit_bytes(env)
    yield _row(kind.name, _contents_bytes(folder), kind.holds)
    if limit < math.inf:
        yield f"{'':25}at most {size(int(limit))} ({kind.limit_variable})"
    entries = {entry.name: entry for entry in Store(folder).entries()}
    for entry in reversed(entries.values()):
        if entry.record.label:
            parts = [entry, *(entries[name] for name in entry.record.needs if name in entries)]
            day = time.strftime("%Y-%m-%d", time.localtime(entry.used_ns / 1e9))
            yield _row("", sum(part.record.bytes for part in parts), f"used {day}: {entry.record.label}")


def _of_the_rest(folder: Path) -> Iterator[str]:
    from doctor.cache import KINDS

    for path in _parts(folder):
        if path.name not in (kind.name for kind in KINDS):
            yield _row(path.name, _contents_bytes(path), "not known to this release")
    yield _row("total", _total(folder), "with what is shared counted once")


def _of_docker(env: Mapping[str, str]) -> Iterator[str]:
    from doctor.software.image.docker_copies import REPOSITORY, copies

    docker = shutil.which("docker")
    if found := copies(docker, env) if docker else {}:
        yield from ("", f"In Docker's store, as {REPOSITORY}")
        yield from (f"  {tag[:19]}  {its_size}" for tag, its_size in found.items())


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.exists() else []


def _total(folder: Path) -> int:
    return sum(map(_contents_bytes, _parts(folder)))


def _contents_bytes(path: Path) -> int:
    """Leaves out the folders that stay when all is cleared."""
    from doctor.cache import disk_usage

    if not path.is_dir():
        return disk_usage([path])
    return disk_usage(each for each in path.iterdir() if not each.is_dir() or any(each.iterdir()))


def _row(name: str, amount: int, text: str) -> str:
    from doctor.facts.base import size

    return f"  {name:<9} {size(amount):>11}  {text}"
