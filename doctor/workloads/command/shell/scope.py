"""What a shell remembers between commands, and what is left of that where two branches meet."""

import enum
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from tree_sitter import Node

from doctor.workloads.command.shell.syntax import Text
from doctor.workloads.command.shell.values import Array, either
from doctor.workloads.command.source_map import SourceMap
from doctor.workloads.limits import require_length, require_size
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

T = TypeVar("T")

EVERY_NAME = "*"  # what `set -a` marks
IN_A_BRANCH = "{} in a branch or a loop whose condition llmdoctor cannot tell. Put the value there"


class Export(enum.IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2


class Function(NamedTuple):
    body: Node
    text: Text


@dataclass(frozen=True)
class Scope:
    inherited: Mapping[str, str]
    workload: Workload  # what a command would be given now
    unexported: Mapping[str, str] = field(default_factory=dict)
    marks: Mapping[str, Export] = field(default_factory=dict)  # where the environment does not tell
    functions: Mapping[str, tuple[Function, ...]] = field(default_factory=dict)  # each body that the name may have
    pushed: tuple[str, ...] = ()  # the folders that popd returns to
    after: frozenset[int] = frozenset()  # the commands that may have been started on the way here
    source_map: SourceMap = field(default=SourceMap(), compare=False)
    is_file: bool = False  # a whole script is being read, rather than a launch command
    lacks_input: bool = False  # it would stop for want of a variable, so ${NAME:-} may stand for that one

    @functools.cached_property
    def exported(self) -> dict[str, str]:
        return self.workload.environment(self.inherited)

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        return {**self.exported, "PWD": self.workload.absolute(), **self.unexported}

    def export_of(self, name: str) -> Export:
        return self.marks.get(name, Export.YES if name in self.exported else Export.NO)

    def marked(self, name: str, export: Export) -> "Scope":
        return replace(self, marks={**self.marks, name: export})

    def assigned(self, name: str, value: str, exports: bool = False) -> "Scope":
        require_length([value], f"The value of ${name}")
        if isinstance(value, Array):  # no program is given one
            require_size(list(value.elements.values()), f"The array ${name}")
            return replace(self, unexported={**self.unexported, name: value})
        export = Export.YES if exports else max(self.export_of(name), self.export_of(EVERY_NAME))
        if export is Export.YES:
            return replace(self.without([name]), workload=self.workload.with_variables({name: value}))
        scope = replace(self, unexported={**self.unexported, name: value})
        if export is Export.NO:
            return scope
        unknown = Unknown(f"${name}", IN_A_BRANCH.format(f"exports ${name}"))
        return replace(scope.marked(name, export), workload=self.workload.with_variables({name: unknown}))

    def without(self, names: list[str]) -> "Scope":
        return replace(
            self,
            unexported={name: value for name, value in self.unexported.items() if name not in names},
            marks={name: export for name, export in self.marks.items() if name not in names},
            workload=self.workload.with_variables(dict.fromkeys(name for name in names if name in self.exported)),
        )

    def restored(self, names: list[str], earlier: "Scope") -> "Scope":
        scope = self.without(names)
        return replace(
            scope,
            unexported={**scope.unexported, **_among(earlier.unexported, names)},
            marks={**scope.marks, **_among(earlier.marks, names)},
            workload=scope.workload.with_variables(_among(earlier.exported, names)),
        )

    @property
    def positions(self) -> list[str]:
        """Names the variables that hold $1 and the arguments after it."""
        return sorted((name for name in self.unexported if name.isdigit() and name != "0"), key=int)

    def with_arguments(self, arguments: Iterable[str]) -> "Scope":
        numbered = {str(number): word for number, word in enumerate(arguments, start=1)}
        return replace(self, unexported={**self.without(self.positions).unexported, **numbered})

    def in_folder(self, folder: str) -> "Scope":
        unexported = {**self.unexported, "OLDPWD": self.workload.absolute()}
        return replace(self, workload=self.workload.in_folder(folder), unexported=unexported)


def _among(values: Mapping[str, T], names: list[str]) -> dict[str, T]:
    return {name: values[name] for name in names if name in values}


def merged(*scopes: Scope | None) -> Scope | None:
    """Joins the ways of reaching one point. None is a way that nothing takes."""
    reached = [scope for scope in scopes if scope]
    return functools.reduce(_merged, reached) if reached else None


def _merged(one: Scope, other: Scope) -> Scope:
    if one is other:
        return one
    env = {
        name: _either(one.exported.get(name), other.exported.get(name), f"sets ${name}")
        for name in {**one.workload.env, **other.workload.env}
    }
    unexported = {
        name: value
        for name in {**one.unexported, **other.unexported}
        if (value := _either(one.variables.get(name), other.variables.get(name), f"sets ${name}")) is not None
    }
    skipped = tuple(dict.fromkeys(one.workload.skipped + other.workload.skipped))
    marks = {
        name: one.export_of(name) if one.export_of(name) is other.export_of(name) else Export.MAYBE
        for name in {**one.marks, **other.marks, **env}
    }
    functions = {
        name: tuple(dict.fromkeys((*one.functions.get(name, ()), *other.functions.get(name, ()))))
        for name in {**one.functions, **other.functions}
    }
    lost = (Unknown(".", IN_A_BRANCH.format("changes folder")),) * max(len(one.pushed), len(other.pushed))
    return replace(
        one,
        workload=replace(one.workload, env=env, skipped=skipped, folder=_folder(one.workload, other.workload)),
        unexported=unexported,
        marks=marks,
        functions=functions,
        pushed=one.pushed if one.pushed == other.pushed else lost,
        after=one.after | other.after,
        source_map=one.source_map if one.source_map is other.source_map else one.source_map.joined(other.source_map),
    )


def _either(one: str | None, other: str | None, action: str) -> str | None:
    return one if one is other else either(one, other, IN_A_BRANCH.format(action))


def _folder(one: Workload, other: Workload) -> str | None:
    folders = [each.folder if isinstance(each.folder, Unknown) else each.absolute() for each in (one, other)]
    if folders[0] == folders[1] and not any(isinstance(each, Unknown) and each.candidates for each in folders):
        return other.folder if isinstance(other.folder, Unknown) else one.folder
    candidates = {path for each in folders for path in (each.candidates if isinstance(each, Unknown) else (each,))}
    return Unknown(".", IN_A_BRANCH.format("changes folder"), tuple(sorted(candidates)))
