"""What a native program says of itself when it is asked for its version and its help."""

import contextlib
import re
from collections.abc import Collection, Mapping

from doctor.facts.stack import InstalledEngine
from doctor.process import Child

ANSWER_SECONDS = 20.0
FLAG = re.compile(r"(?<![\w-])(?:--[a-z][\w.-]*\w|-[A-Za-z][A-Za-z-]*(?=[,\s]))")
ENTRY_START = re.compile(r"^(?=-)", re.M)
VARIABLE = re.compile(r"\(env: (\w+)\)")
PLAUSIBLE_FLAGS = 40


def if_plausible(flags: Collection[str]) -> tuple[str, ...]:
    """Sorts the flags, or drops a list so short that it was not read whole and a flag's absence proves nothing."""
    return tuple(sorted(flags)) if len(flags) > PLAUSIBLE_FLAGS else ()


def ask_program(program: str, version_pattern: str, env: Mapping[str, str]) -> InstalledEngine:
    with contextlib.ExitStack() as running:
        try:
            asked = [running.enter_context(Child([program, flag], {}, env)) for flag in ("--version", "--help")]
        except OSError:  # it cannot be started, and the scan of its file says why
            return InstalledEngine(program=program)
        said, manual = map(_output, asked)
    version = re.search(version_pattern, said)
    flags = if_plausible(set(FLAG.findall(manual)))
    variables = _variables(manual) if flags else {}
    return InstalledEngine(version=version[1] if version else "", program=program, flags=flags, variables=variables)


def _variables(manual: str) -> dict[str, str]:
    """Gives the first spelling of the flag under which the help names each variable."""
    entries = ((VARIABLE.search(entry), FLAG.match(entry)) for entry in ENTRY_START.split(manual))
    return {variable[1]: flag[0] for variable, flag in entries if variable and flag}


def _output(child: Child) -> str:
    for _ in child.events(ANSWER_SECONDS):
        pass
    return "\n".join(child.log)
