"""The commands with which a shell changes its own variables and folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tree_sitter import Node

from doctor.workloads.expansion import Expansion
from doctor.workloads.options import leading_options
from doctor.workloads.scope import EVERY_NAME, Export, Scope
from doctor.workloads.syntax import source_of
from doctor.workloads.unknown import Unknown, derived


def name_of(assignment: Node) -> str:
    """An element of an array goes by the array's name."""
    return source_of(assignment.children[0]).partition("[")[0]


def after_assignment(scope: Scope, assignment: Node, exports: bool = False) -> Scope:
    name, value = name_of(assignment), Expansion(scope.variables).value(assignment.child_by_field_name("value"))
    if assignment.children[0].type == "subscript":
        value = Unknown(value or name, f"uses the array ${name}, which llmdoctor does not expand. Put the value there")
    elif any(child.type == "+=" for child in assignment.children):
        earlier = scope.variables.get(name, "")
        value = derived(earlier + value, earlier, value)
    return scope.assigned(name, value, exports)


def after_declaration(scope: Scope, node: Node) -> Scope:
    """Its words are all expanded before any is assigned."""
    keywords = {source_of(child) for child in node.children}
    exports, before = bool(keywords & {"export", "-x"}), scope
    for child in node.named_children:
        if child.type == "variable_assignment":
            name = name_of(child)
            scope = scope.assigned(name, after_assignment(before, child).variables[name], exports)
        elif exports:
            for word in Expansion(before.variables).words([child]):
                scope = _exported(scope, word, undoes="-n" in keywords)
    return scope


def _exported(scope: Scope, word: str, undoes: bool) -> Scope:
    name, has_value, value = word.partition("=")
    if has_value and name.isidentifier():
        return scope.assigned(name, derived(value, word), exports=True)
    if name not in scope.variables:
        return scope.marked(name, Export.NO if undoes else Export.YES)
    return (scope.without([name]) if undoes else scope).assigned(name, scope.variables[name], exports=not undoes)


def after_builtin(scope: Scope, words: Sequence[str]) -> Scope | None:
    """Gives None for any other command."""
    if words[0] in ("source", ".") and words[-1].endswith("bin/activate"):
        return replace(scope, workload=scope.workload.activated(words[-1], scope.inherited))
    return BUILTINS[words[0]](scope, list(words[1:])) if words[0] in BUILTINS else None


def _cd(scope: Scope, arguments: list[str]) -> Scope:
    folders = [word for word in arguments if word == "-" or not word.startswith("-")]
    if folders and folders[0] != "-":
        return scope.in_folder(folders[0])
    name = "OLDPWD" if folders else "HOME"
    return scope.in_folder(scope.variables.get(name) or Unknown(".", f"changes to ${name}, which is not set"))


def _pushd(scope: Scope, arguments: list[str]) -> Scope:
    return replace(_cd(scope, arguments or ["-"]), pushed=(*scope.pushed, scope.workload.absolute()))


def _popd(scope: Scope, arguments: list[str]) -> Scope:
    return replace(scope.in_folder(scope.pushed[-1]), pushed=scope.pushed[:-1]) if scope.pushed else scope


def _set(scope: Scope, arguments: list[str]) -> Scope:
    rest = list(arguments)
    while rest and rest[0].startswith(("-", "+")) and rest[0] != "--":
        switch = rest.pop(0)
        named = rest.pop(0) if switch.endswith("o") and rest else ""
        if "a" in switch or named == "allexport":
            scope = scope.marked(EVERY_NAME, Export.YES if switch.startswith("-") else Export.NO)
    return scope.with_arguments(rest[1:] if rest[0] == "--" else rest) if rest else scope


def _shift(scope: Scope, arguments: list[str]) -> Scope:
    count = int(arguments[0]) if arguments and arguments[0].isdecimal() else 1
    return scope.with_arguments(scope.unexported[name] for name in scope.positions[count:])


def _read(scope: Scope, arguments: list[str]) -> Scope:
    for name in leading_options(arguments, lambda option: option[1:] in tuple("dinNptu"))[1]:
        scope = scope.assigned(name, Unknown(f"${name}", f"reads ${name} from its input. Put the value there"))
    return scope


BUILTINS: dict[str, Callable[[Scope, list[str]], Scope]] = {
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "set": _set,
    "shift": _shift,
    "read": _read,
}
