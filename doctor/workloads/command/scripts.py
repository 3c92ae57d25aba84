"""The scripts that a command hands to a shell other than with -c: in a file, or on its standard input."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from doctor.workloads.allowed_paths import is_withheld
from doctor.workloads.command.docker import on_host
from doctor.workloads.command.options import leading_options
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
SHELL_OPTIONS_WITH_VALUES = ("-o", "-O", "--rcfile", "--init-file")
SOURCES = ("source", ".")
# Like a shell, they run the commands that they are fed.
RUN_THEIR_INPUT = ("at", "batch", "parallel", "sbatch", "ssh", "su")
SHEBANG = re.compile(rf"#![^\n]*\b({'|'.join(SHELLS)})\b")
READ_BYTES = 1_000_000


class Feed(NamedTuple):
    """What a command's standard input may be made of."""

    texts: tuple[str, ...] = ()  # here-documents, and what is printed into its pipe
    files: tuple[str, ...] = ()

    def __add__(self, other: "Feed") -> "Feed":  # type: ignore[override]
        return Feed(*(tuple(dict.fromkeys(mine + theirs)) for mine, theirs in zip(self, other, strict=True)))


class Script(NamedTuple):
    name: str  # completes "The command runs ..."
    text: str
    arguments: tuple[str, ...] = ()
    is_file: bool = False  # so its name and its lines are where its commands stand


def printed_by(command: Sequence[str], fed: Feed) -> Feed:
    """Gives what a command passes on. Any but those that print is taken for a filter that changes nothing."""
    name, operands = os.path.basename(command[0]), leading_options(command[1:], lambda _: False)[1]
    if name == "echo":
        return Feed(texts=(" ".join(operands).replace("\\n", "\n"),))
    if name == "printf":
        return Feed(texts=tuple(word.replace("\\n", "\n") for word in operands))
    return fed + Feed(files=operands) if name == "cat" else fed


def scripts_of(workload: Workload, fed: Feed, written: Mapping[str, Feed], env: Mapping[str, str]) -> Iterator[Script]:
    """Yields the scripts in sight that a command runs. `written` is what the same line has put into files."""

    def texts_in(file: str) -> Iterator[str]:
        made = written.get(workload.absolute(file), Feed(files=(file,)))
        yield from made.texts
        yield from filter(None, (read_text(each, workload) for each in made.files))

    program, *arguments = workload.command
    name = os.path.basename(program)
    if name in (*SHELLS, *SOURCES, *RUN_THEIR_INPUT):
        yield from _run_by_shell(name, arguments, fed, texts_in)
        return
    # The program may be a script itself, or start one, as srun and tmux do.
    files = [_on_path(program, workload, env), *(word for word in arguments if word.endswith(".sh"))]
    for file in files:
        texts = (text for text in texts_in(file) if file.endswith(".sh") or SHEBANG.match(text))
        yield from (Script(file, text, tuple(arguments) if file == files[0] else ()) for text in texts)


def _run_by_shell(
    name: str, arguments: list[str], fed: Feed, texts_in: Callable[[str], Iterator[str]]
) -> Iterator[Script]:
    options, operands = leading_options(arguments, SHELL_OPTIONS_WITH_VALUES.__contains__)
    switches = {option.name for option in options}
    if name in SHELLS and "-n" in switches:  # it only checks the syntax
        return
    names_file = operands and operands[0] not in ("-", "/dev/stdin") and "-s" not in switches
    if names_file and name not in RUN_THEIR_INPUT:
        yield from (Script(operands[0], text, operands[1:]) for text in texts_in(operands[0]))
    else:
        texts = (*fed.texts, *(text for file in fed.files for text in texts_in(file)))
        yield from (Script(f"what is fed to `{name}`", text) for text in texts)


def _on_path(program: str, workload: Workload, env: Mapping[str, str]) -> str:
    if "/" in program or workload.container:
        return program
    return shutil.which(program, path=workload.environment(env).get("PATH", os.defpath)) or program


def read_text(file: str, workload: Workload) -> str | None:
    """Reads a file that a workload names. Gives None for what is not a text file, or is out of sight."""
    whole = workload.absolute(file)
    path = on_host(whole, workload.container) if workload.container else whole
    if isinstance(whole, Unknown) or not path or not os.path.isfile(path) or is_withheld(path):
        return None
    try:
        with open(path, "rb") as stream:
            content = stream.read(READ_BYTES)
    except OSError:
        return None
    return None if b"\0" in content else content.decode("utf-8-sig", errors="replace")
