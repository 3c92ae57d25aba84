"""What will be started."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from doctor.facts import Container
from doctor.target import changed_variables


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One program with its arguments, and what it is given."""

    command: tuple[str, ...] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)  # changes to what it inherits; None unsets
    folder: str | None = None
    activate: str | None = None  # the script that put an environment on PATH
    container: Container | None = None  # with its mounts and limits
    prefix: tuple[str, ...] = ()  # what must be typed before the command to start it in that container
    skipped: tuple[str, ...] = ()  # other commands that were written beside it

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Gives all the variables that it will see. A container inherits none."""
        return changed_variables({} if self.container else inherited, self.env)

    def with_variables(self, changes: Mapping[str, str | None]) -> "Workload":
        return replace(self, env={**self.env, **changes})

    def in_folder(self, folder: str) -> "Workload":
        return replace(self, folder=os.path.join(self.folder or "", os.path.expanduser(folder)))

    def activated(self, script: str, inherited: Mapping[str, str]) -> "Workload":
        script = os.path.abspath(os.path.join(self.folder or "", os.path.expanduser(script)))
        path = os.path.dirname(script) + os.pathsep + self.environment(inherited).get("PATH", "")
        return replace(self, activate=script).with_variables({"PATH": path})
