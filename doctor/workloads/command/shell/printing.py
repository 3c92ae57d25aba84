"""What the few programs print whose output follows from their arguments and their input."""

import os
import re
from collections.abc import Sequence

from doctor.workloads.command.shell.scope import Scope
from doctor.workloads.unknown import Unknown

MAX_NUMBERS = 1000


def output_of(words: Sequence[str], fed: str | None, scope: Scope) -> str | None:
    """Gives what a command prints, or None if that cannot be told. `fed` is its input, where that is known."""
    operands = [word for word in words if word != "--"]
    match operands:
        case ["pwd" | "dirname" | "basename" | "realpath" | "readlink", *_]:
            return _path_printed(operands, scope)
        case ["id", "-u" | "-g" as which]:
            return f"{os.getuid() if which == '-u' else os.getgid()}\n"
        case ["echo", *rest] if not re.fullmatch(r"-[neE]+", "".join(words[1:2])) and len(rest) == len(words) - 1:
            return " ".join(rest) + "\n"
        case ["seq", "-s", separator, *bounds]:
            return _sequence(bounds, separator)
        case ["seq", first, *bounds]:
            return _sequence(bounds, first[2:]) if first.startswith("-s") else _sequence([first, *bounds], "\n")
        case ["nvidia-smi", "-L" | "--list-gpus"]:
            count = scope.workload.allocation and scope.workload.allocation.gpus
            return _Lines("\n" * count, "lists the GPUs. Put the value there") if count else None
    return None if fed is None else _filtered(operands, fed)


def _path_printed(words: list[str], scope: Scope) -> str | None:
    match words:
        case ["pwd"] | ["pwd", "-P" | "-L"]:
            folder = scope.variables["PWD"]
            return folder if isinstance(folder, Unknown) else folder + "\n"
        case ["dirname", path]:
            return (os.path.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")) + "\n"
        case ["basename", path, *suffix] if len(suffix) < 2 and not path.startswith("-"):
            return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix)) + "\n"
        case ["realpath", path] | ["readlink", "-f", path] if not scope.workload.container:
            whole = scope.workload.absolute(path)
            return whole if isinstance(whole, Unknown) else os.path.realpath(whole) + "\n"
    return None


class _Lines(Unknown):
    """Output of which only the number of lines is known."""


def _filtered(words: list[str], fed: str) -> str | None:
    if words == ["wc", "-l"] and (isinstance(fed, _Lines) or not isinstance(fed, Unknown)):
        return str(fed.count("\n")) + "\n"
    if isinstance(fed, Unknown):
        return None
    match words:
        case ["wc", "-w"]:
            return f"{len(fed.split())}\n"
        case ["tr", old, new] if len(old) == 1 and (len(new) == 1 or new == "\\n"):
            return fed.replace(old, new.replace("\\n", "\n"))
        case ["awk", *options, "{print NF}"] if "".join(options) == "-F,":
            return "".join(f"{line.count(',') + bool(line)}\n" for line in fed.splitlines())
    return None


def _sequence(bounds: list[str], separator: str) -> str | None:
    if not 1 <= len(bounds) <= 3 or not all(re.fullmatch(r"\d{1,9}", each) for each in bounds):
        return None
    numbers = list(map(int, bounds))
    first, step = numbers[0] if len(numbers) > 1 else 1, numbers[1] if len(numbers) == 3 else 1
    if not step or len(counted := range(first, numbers[-1] + 1, step)) > MAX_NUMBERS:
        return None
    return separator.join(map(str, counted)) + "\n"
