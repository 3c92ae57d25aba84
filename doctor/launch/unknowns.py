"""In a deploy file, an unknown value matters only if it reaches the server's settings."""

import re
from dataclasses import replace
from typing import Any

from doctor.errors import UsageError
from doctor.launch.command_line import CommandLine, Use
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

MASKS = re.compile(r"\w+_VISIBLE_DEVICES")
# A flag that is not modelled has no known number of values. One that is named like this takes the next word.
TAKES_A_VALUE = re.compile(
    r"key|token|name|host|port|addr(ess)?|dir|path|file|level|seed|template|url|endpoint|timeout|interval|alias|origins"
)


class UnknownSetting(UsageError):
    """The error for a server that cannot be judged, since one of its settings is not in the files."""


def without_unknowns(workload: Workload, program_length: int, line: CommandLine[Any]) -> tuple[Workload, list[str]]:
    """Leaves out what is unknown and changes no verdict, and names it."""
    words, left_out = list(workload.command[:program_length]), []
    for use in line.uses(workload.command[program_length:]):
        unknown = [word for word in use.words if isinstance(word, Unknown)]
        if not unknown:
            words += use.words
        elif _is_irrelevant(use, line):
            left_out.append(use.flag)
        else:
            raise _unknown_setting(use.flag if len(use.words) < 3 else "", unknown[-1])
    env = {}
    for name, value in workload.env.items():
        if value is None and workload.container and _is_a_setting(name, line) and not MASKS.fullmatch(name):
            raise UnknownSetting(f"The container takes ${name} from whoever starts it, and it is not set")
        if not isinstance(value, Unknown):
            env[name] = value
        elif _is_a_setting(name, line):
            raise _unknown_setting(name, value)
        else:
            left_out.append(name)
    return replace(workload, command=tuple(words), env=env), left_out


def _is_irrelevant(use: Use, line: CommandLine[Any]) -> bool:
    if use.name:
        return use.name in ("host", "port")
    if not use.flag or line.memory_group(use.flag) or len(use.values) != 1:
        return False
    return len(use.words) == 1 or bool(TAKES_A_VALUE.fullmatch(use.flag.rpartition("-")[2]))


def _is_a_setting(variable: str, line: CommandLine[Any]) -> bool:
    of_flags = (flag.variable for name, flag in line.flags.items() if name not in ("host", "port"))
    declared = (*of_flags, *(each.name for each in line.variables.values()))
    return variable in declared or bool(MASKS.fullmatch(variable))


def _unknown_setting(setting: str, value: Unknown) -> UnknownSetting:
    what = f"The value of {setting}" if setting else "One of the server's arguments"
    return UnknownSetting(f"{what} is not known: it {value.problem}", value.source)
