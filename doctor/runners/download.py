"""Gets the weights onto this machine for the warm-up."""

import contextlib
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from doctor.diagnosis.exceptions import from_chain
from doctor.facts import Fix
from doctor.facts.model import Checkpoint, Download
from doctor.facts.runs import Failure
from doctor.process import Child
from doctor.progress import Progress

STALL_SECONDS = 120.0
MIN_BYTES_PER_SECOND = 1024  # less is the chatter of a connection that carries nothing
DOING = "downloading the weights"
RETRY = Fix("Check the network, then run again. What has arrived stays in the cache.")


def fetch(part: Checkpoint, env: Mapping[str, str], timeout: float | None, progress: Progress) -> Checkpoint | Failure:
    """Downloads a checkpoint. The time limit is for a stall, so it may take any time while bytes arrive."""
    download, stall_seconds = part.download, timeout or STALL_SECONDS
    if download is None or part.folder is None:
        return part
    progress.step(f"downloading {download.repo}")
    job = {"repo": download.repo, "revision": download.revision, "files": download.files}
    snapshot = Path(part.folder)
    abandoned = set(_partial_files(snapshot))
    arrived, counted, last_change = 0, 0, time.monotonic()
    with Child.of_module("doctor.models.download", job, env) as child:
        for event in child.ticks(math.inf):
            if "paths" in event:
                # The branch may have moved since its headers were read.
                folder = event["paths"][0].removesuffix(download.files[0]).rstrip("/\\")
                return replace(part, download=None, folder=folder)
            if "chain" in event:
                failure = from_chain(event["chain"], DOING, "model.access")
                return failure if failure.cause == "memory.disk" else _interrupted(failure.summary, *failure.evidence)
            # Bytes may wait in memory for minutes before they reach a file.
            arrived, written = event.get("arrived", arrived), _bytes_written(download, snapshot, abandoned)
            if abs(arrived + written - counted) > MIN_BYTES_PER_SECOND * stall_seconds:
                counted, last_change = arrived + written, time.monotonic()
            elif time.monotonic() - last_change > stall_seconds:
                return _interrupted(f"Nothing arrived for {stall_seconds:g} s.")
            progress.transferred(min(max(arrived, written), download.bytes), download.bytes)
    return _interrupted(f"The download ended with status {child.returncode}.", *list(child.log)[-2:])


def _interrupted(*evidence: str) -> Failure:
    summary = "The weights could not be downloaded"
    return Failure(cause="model.access", summary=summary, evidence=evidence, fix=RETRY, inconclusive=True)


def _partial_files(snapshot: Path) -> Iterable[tuple[int, int]]:
    return _sized(snapshot.parent.parent.glob("blobs/*.incomplete"))


def _sized(paths: Iterable[Path]) -> Iterable[tuple[int, int]]:
    """Yields inodes and sizes, since a partial file has two names."""
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            yield status.st_ino, status.st_size


def _bytes_written(download: Download, snapshot: Path, abandoned: set[tuple[int, int]]) -> int:
    """Counts the bytes in the cache, because each huggingface-hub release reports progress in its own way."""
    files = {*_sized(snapshot / name for name in download.files), *_partial_files(snapshot)}
    return sum(length for _, length in files - abandoned)
