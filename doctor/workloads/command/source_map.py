"""Where in a script's files a command, its flags and its variables were written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from doctor.facts.source import Source

NOWHERE = Source("-", 1)  # a launch command has no file
FLAG = re.compile(r"""(?<![\w:{$/-])(--?[A-Za-z][\w.-]*)(?:[="'\\ \t]+\$[{( ]*([A-Za-z_]\w*))?""")


@dataclass(frozen=True)
class SourceMap:
    source: Source = NOWHERE
    flags: Mapping[str, Source] = field(default_factory=dict)
    variables: Mapping[str, Source] = field(default_factory=dict)

    def with_flags_in(self, text: str, start: Source) -> "SourceMap":
        """Records where each flag in a text is written. One whose value is a variable is where that is set."""
        flags = {
            found[1]: self.variables.get(found[2]) or Source(start.file, start.line + row)
            for row, line in enumerate(text.split("\n"))
            for found in FLAG.finditer(line.partition("`#")[0])
        }
        return replace(self, flags={**self.flags, **flags}) if flags else self

    def with_variable(self, name: str, source: Source) -> "SourceMap":
        return replace(self, variables={**self.variables, name: source})

    def joined(self, other: "SourceMap") -> "SourceMap":
        return SourceMap(self.source, {**self.flags, **other.flags}, {**self.variables, **other.variables})
