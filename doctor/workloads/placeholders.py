"""Unknown values inside a text that is still to be split into words, or read by a shell.

An `Unknown` is a whole word. A placeholder is plain letters and digits, so it survives any quoting and splitting, and
only the words that it ends up in become unknown.
"""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from msgspec import structs

from doctor.errors import UsageError
from doctor.facts.request import Container
from doctor.facts.source import Source
from doctor.workloads.command.docker import long_name, run_options
from doctor.workloads.unknown import Unknown, derived, first_unknown
from doctor.workloads.workload import Workload

PLACEHOLDER = re.compile(r"zzunknown((?:[0-9a-f]{2})+)x((?:[0-9a-f]{2})+)(?:x((?:[0-9a-f]{2})+)x(\d{1,9}))?zz")
# A container's other options either change no verdict, or matter only where they reach the server.
DECISIVE = ("--device", "--gpus", "--ipc", "--memory", "--privileged", "--runtime", "--shm-size", "--tmpfs")


def placeholder(written: str, problem: str, at: Source | None = None) -> str:
    place = f"x{at.file.encode().hex()}x{at.line}" if at else ""
    return f"zzunknown{written.encode().hex()}x{problem.encode().hex()}{place}zz"


def is_known(text: str) -> bool:
    return not PLACEHOLDER.search(text)


def first_placeholder(text: str) -> str:
    return next((found[0] for found in PLACEHOLDER.finditer(text)), "")


def revealed(text: str) -> str:
    """Gives the text as it was written, which is an `Unknown` if it holds a placeholder."""
    if not (first := PLACEHOLDER.search(text)):
        return text
    at = Source(_decoded(first[3]), int(first[4])) if first[3] else None
    return Unknown(PLACEHOLDER.sub(lambda found: _decoded(found[1]), text), _decoded(first[2]), source=at)


def _decoded(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="replace")


def unknown_among(*texts: str) -> UsageError | None:
    """Gives the error for the first placeholder in some texts, if they hold one."""
    unknown = first_unknown(map(revealed, texts))
    return UsageError(f"It {unknown.problem}.", unknown.source) if unknown else None


def without_placeholders(workload: Workload) -> Workload:
    container = workload.container
    decisive = [*_decisive_settings(container), workload.unreadable or ""]
    workload = workload.failed_with(unknown_among(*decisive))
    return replace(
        workload,
        command=tuple(revealed(_in_unknown_volume(word, container)) for word in workload.command),
        env={name: value and revealed(value) for name, value in workload.env.items() if is_known(name)},
        folder=workload.folder and revealed(workload.folder),
        activate=workload.activate and revealed(workload.activate),
        container=container and _known_part(container),
        prefix=tuple(str(revealed(word)) for word in workload.prefix),
        skipped=tuple(str(revealed(name)) for name in workload.skipped),
    )


def _decisive_settings(container: Container | None) -> list[str]:
    if not container:
        return []
    options, _ = run_options(container.options)
    return [container.image, container.gpus or "", *(each.value for each in options if long_name(each) in DECISIVE)]


def _in_unknown_volume(word: str, container: Container | None) -> str:
    """Makes a path unknown if the volume that holds it is."""
    path = PurePosixPath(word.partition("=")[2] if word.startswith("-") else word)
    volumes = container.volumes if container else {}
    holder = max((inside for inside in volumes if path.is_relative_to(inside)), key=len, default=None)
    outside = revealed(volumes[holder]) if holder else None
    return derived(word, outside)


def _known_part(container: Container) -> Container:
    options, _ = run_options(container.options)
    return structs.replace(
        container,
        image=str(revealed(container.image)),
        gpus=container.gpus and str(revealed(container.gpus)),
        options=tuple(word for option in options if is_known(option.value) for word in option.words),
        volumes={inside: outside for inside, outside in container.volumes.items() if is_known(inside + outside)},
    )
