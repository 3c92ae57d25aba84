"""What the readers of Compose files and of systemd units share: both declare a command, beside files of variables."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.facts.source import Source
from doctor.workloads.allowed_paths import OUTSIDE, is_withheld, require_allowed
from doctor.workloads.command.scripts import SHEBANG, SHELLS
from doctor.workloads.command.servers import IsServer, servers_in
from doctor.workloads.command.wrappers import unwrapped
from doctor.workloads.placeholders import without_placeholders
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

LIMIT_BYTES = 1_000_000
FLAG_OR_VARIABLE = re.compile(r"(?<![\w$}-])(?P<flag>--?[A-Za-z][\w.-]*)|\$\{?(?P<variable>\w+)")
UNSEEN_SCRIPT = (
    "It seems to start a server, by a script or a program that llmdoctor cannot read here."
    " Give that script with --file, or write the server's own command in this file."
)


class Variable(NamedTuple):
    value: str
    source: Source | None = None  # None where no file sets it


def decoded(content: bytes, errors: str = "replace") -> str:
    """Decodes a file as an editor may have saved it: as UTF-8, or as UTF-16 with a byte order mark."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def text_of(content: bytes, errors: str = "replace") -> str:
    """Decodes a file, and ends each of its lines with a line feed."""
    return decoded(content, errors).replace("\r\n", "\n").replace("\r", "\n")


def content_of(path: Path, name: str) -> bytes | None:
    """Reads a file that a deploy file names. Gives None for what is missing or closed, or is a device or a pipe.

    `name` is what the error calls one that may not be read.
    """
    require_allowed(path, name)
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            content = file.read(LIMIT_BYTES + 1)
    except OSError:
        return None
    if len(content) > LIMIT_BYTES:
        raise UsageError(f"{path} is too large: the limit is {LIMIT_BYTES:,} bytes.")
    return content


class ScriptFile(NamedTuple):
    name: str
    text: str

    def lines(self) -> list[tuple[Source, str]]:
        return [(Source(self.name, number), line) for number, line in enumerate(self.text.split("\n"), 1)]


def with_script_opened(workload: Workload, find: Callable[[str], str | None]) -> tuple[Workload, ScriptFile | None]:
    """Puts a shell script's text in the place of its path. `find` gives the file that a whole path stands for."""
    inner = unwrapped(workload, {})
    by_shell = os.path.basename("".join(inner.command[:1])) in SHELLS
    path, *arguments = inner.command[by_shell:] or ("-",)
    name = None if path.startswith("-") or isinstance(whole := inner.absolute(path), Unknown) else find(whole)
    if name and is_withheld(name):  # most are the engine's own program, or its interpreter
        is_script = by_shell or names_script(path)
        return replace(workload, unreadable=OUTSIDE.format(path)) if is_script else workload, None
    if not name or not os.path.isfile(name) or os.path.getsize(name) > LIMIT_BYTES:
        return workload, None
    text = text_of(content_of(Path(name), name) or b"")
    if not (by_shell or SHEBANG.match(text)):
        return workload, None
    return replace(inner, command=("bash", "-c", text, path, *arguments)), ScriptFile(name, text)


def names_script(command: str) -> bool:
    return bool(re.search(r"\.(ba)?sh\b", command))


def servers_of(workload: Workload, is_server: IsServer) -> list[Workload]:
    """Finds the servers in a workload that inherits no variables, and may hold placeholders."""
    try:
        return [without_placeholders(server) for server in servers_in(workload, {}, is_server)]
    except UsageError as error:
        return [without_placeholders(Workload().failed_with(error))]


def flag_sources(lines: Iterable[tuple[Source, str]], variables: Mapping[str, Variable]) -> dict[str, Source]:
    """Finds each flag in the lines of a command. One that a variable holds or gives a value is where that is set."""
    flags: dict[str, Source] = {}
    text, sources = "", []
    for source, line in lines:
        text += re.sub(r"(^|\s)#.*", "", line) + "\n"
        sources.append(source)
    last = None
    for found in FLAG_OR_VARIABLE.finditer(text):
        if found["flag"]:
            flags[found["flag"]] = sources[text.count("\n", 0, found.start())]
        elif (variable := variables.get(found["variable"])) and variable.source:
            held = [each["flag"] for each in FLAG_OR_VARIABLE.finditer(variable.value) if each["flag"]]
            is_value = last and last["flag"] and not re.search(r"\w", text[last.end() : found.start()])
            flags |= dict.fromkeys(held or ([last["flag"]] if last and is_value else []), variable.source)
        last = found
    return flags
