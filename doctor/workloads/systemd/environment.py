"""The variables that a unit gives its commands. See systemd.exec(5)."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from doctor.facts.source import Source
from doctor.workloads.allowed_paths import is_withheld
from doctor.workloads.command.wrappers import ASSIGNMENT
from doctor.workloads.declared import Variable, content_of, text_of
from doctor.workloads.placeholders import placeholder, revealed
from doctor.workloads.systemd.unit import Setting, Unit
from doctor.workloads.systemd.words import split

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
OF_THE_MANAGER = re.compile(r"HOME|USER|LOGNAME|SHELL|LANG|INVOCATION_ID|XDG_RUNTIME_DIR|\w+_DIRECTORY")
QUOTED = r"""'(?P<single>[^']*)'[ \t]*|"(?P<double>(?:\\.|[^"\\])*)"[ \t]*"""
# There is no `export`, no expansion, and no comment after a value.
FILE_LINE = re.compile(
    rf"^[ \t]*(?P<name>[^#;=\s][^=\n]*)=[ \t]*(?P<quoted>(?:{QUOTED})*)(?P<bare>(?:\\.|[^\n\\])*)", re.M | re.S
)


class Environment:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.variables: dict[str, Variable] = {}
        self.missing_files: list[str] = []
        self.withheld_files: list[str] = []
        self._missing_optional_files: list[str] = []
        for setting in unit.all("Service", "Environment"):
            self.variables |= assignments(setting, unit)
        for setting in unit.all("Service", "EnvironmentFile"):  # which win, wherever they stand
            self._read_files(unit.with_specifiers(setting.value))
        for word in self._words("UnsetEnvironment"):
            name, has_value, value = word.partition("=")
            if name in self.variables and (not has_value or self.variables[name].value == value):
                del self.variables[name]

    def value_of(self, name: str) -> str:
        """Gives a variable's value. One that nothing sets is empty, unless something out of sight may set it."""
        if name in self.variables:
            return self.variables[name].value
        if known := {"PATH": USUAL_PATH, "HOME": self._unit.home}.get(name):
            return known
        if missing := [*self.missing_files, *self.withheld_files, *self._missing_optional_files]:
            return placeholder(f"${name}", f"uses ${name}, which {missing[0]} may set, and that file is not here")
        if OF_THE_MANAGER.fullmatch(name) or name in self._words("PassEnvironment"):
            return placeholder(f"${name}", f"uses ${name}, which systemd sets when it starts the unit")
        return ""

    def _words(self, key: str) -> list[str]:
        return [word for each in self._unit.all("Service", key) for word in split(each.value, each.source)]

    def _read_files(self, written: str) -> None:
        pattern = written.removeprefix("-")
        if not pattern.startswith("/") and revealed(pattern) == pattern:  # systemd ignores the line
            return
        for name in sorted(glob.glob(pattern)) or [pattern]:
            if is_withheld((found := self._unit.find(name)) or name):  # even its name is not told
                self.withheld_files.append(pattern)
            elif found and (content := content_of(Path(found), found)) is not None:
                self.variables.update(_variables_in(text_of(content), found))
            elif written == pattern:
                self.missing_files.append(revealed(name))
            else:
                self._missing_optional_files.append(revealed(name))
                self._unit.notes.add(f"The optional file {revealed(name)} is not here, and was not read.")


def assignments(setting: Setting, unit: Unit) -> dict[str, Variable]:
    variables = {}
    for word in split(setting.value, setting.source):
        if found := ASSIGNMENT.fullmatch(unit.with_specifiers(word)):
            source = next((source for source, line in setting.lines if f"{found[1]}=" in line), setting.source)
            variables[found[1]] = Variable(found[2], source)
    return variables


def _variables_in(text: str, file: str) -> Iterator[tuple[str, Variable]]:
    line, position = 1, 0
    for found in FILE_LINE.finditer(text):
        line, position = line + text.count("\n", position, found.start()), found.start()
        parts = re.finditer(QUOTED, found["quoted"], re.S)
        quoted = "".join(part["single"] or re.sub(r'\\(?:\n|(["\\`$]))', r"\1", part["double"] or "") for part in parts)
        bare = re.sub(r"\\(?:\n|(.))", r"\1", found["bare"].rstrip())
        if re.fullmatch(r"[A-Za-z_]\w*", name := found["name"].strip()):
            yield name, Variable(quoted + bare, Source(file, line))
