"""The commands with which a shell changes its own variables and folder."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tree_sitter import Node

from doctor.workloads.command.conda import activated_by, in_environment
from doctor.workloads.command.options import leading_options
from doctor.workloads.command.shell.expansion import Expansion
from doctor.workloads.command.shell.scope import EVERY_NAME, Export, Scope
from doctor.workloads.command.shell.syntax import source_of, words_among
from doctor.workloads.command.shell.values import Array, elements_of
from doctor.workloads.limits import require_size
from doctor.workloads.unknown import Unknown, derived, first_unknown, joined


def name_of(assignment: Node) -> str:
    """Gives the variable that an assignment sets. An element of an array goes by the array's name."""
    return source_of(assignment.children[0]).partition("[")[0]


def after_assignment(scope: Scope, assignment: Node, exports: bool = False) -> Scope:
    name, expansion = name_of(assignment), Expansion(scope)
    node, earlier = assignment.child_by_field_name("value"), scope.variables.get(name)
    appends = any(child.type == "+=" for child in assignment.children)
    if node and node.type == "array":
        return scope.assigned(name, _array(node, earlier, appends, expansion))
    value = expansion.value(node, name)
    if assignment.children[0].type == "subscript" or isinstance(earlier, Array):
        index = source_of(assignment.children[0]).partition("[")[2][:-1] or "0"
        key = expansion.key(index, earlier)
        value = joined([elements_of(earlier).get(key, ""), value]) if appends else value
        return scope.assigned(name, _with_element(earlier, key, value))
    return scope.assigned(name, joined([earlier or "", value]) if appends else value, exports)


def _array(node: Node, earlier: str | None, appends: bool, expansion: Expansion) -> str:
    is_associative = isinstance(earlier, Array) and earlier.is_associative
    array: str = Array(elements_of(earlier) if appends else {}, is_associative)
    for parts in words_among([child for child in node.named_children if child.type != "comment"]):
        if keyed := re.fullmatch(r"(?s)\[(.*?)\]=(.*)", "".join(map(source_of, parts))):
            value = (
                keyed[2][1:-1] if keyed[2].startswith("'") else expansion.text(re.sub(r'(?s)^"(.*)"$', r"\1", keyed[2]))
            )
            array = _with_element(array, expansion.key(keyed[1], array), value)
        elif isinstance(array, Array) and not is_associative:
            first = max(map(int, array.elements), default=-1) + 1
            added = {str(index): word for index, word in enumerate(expansion.words(parts), start=first)}
            array = Array({**array.elements, **added})
            require_size(list(array.elements.values()), "An array of the script")
    return array


def _with_element(array: str | None, key: str, value: str) -> str:
    if unknown := first_unknown((key, array)):
        return Unknown(unknown, unknown.problem)
    return Array({**elements_of(array), key: value}, isinstance(array, Array) and array.is_associative)


def after_declaration(scope: Scope, node: Node) -> Scope:
    """Applies `export`, `declare` or `local`, whose words are all expanded before any is assigned."""
    keywords = {source_of(child) for child in node.children}
    exports, before = bool(keywords & {"export", "-x"}), scope
    for child in node.named_children:
        if keywords & {"-A", "-gA", "-Ag", "-rA", "-Ar"} and child.type in ("variable_assignment", "variable_name"):
            name, empty = re.split(r"\W", source_of(child))[0], Array({}, is_associative=True)
            scope, before = scope.assigned(name, empty), before.assigned(name, empty)
        if child.type == "variable_assignment":
            name = name_of(child)
            scope = scope.assigned(name, after_assignment(before, child).variables[name], exports)
        elif exports:
            for word in Expansion(before).words([child]):
                scope = _exported(scope, word, undoes="-n" in keywords)
    return scope


def _exported(scope: Scope, word: str, undoes: bool) -> Scope:
    name, has_value, value = word.partition("=")
    if isinstance(word, Unknown) and not name.isidentifier():  # as in `export $(cat .env)`
        return replace(scope, workload=scope.workload.without_following("export $(...)"))
    if has_value and name.isidentifier():
        return scope.assigned(name, derived(value, word), exports=True)
    if name not in scope.variables:
        return scope.marked(name, Export.NO if undoes else Export.YES)
    return (scope.without([name]) if undoes else scope).assigned(name, scope.variables[name], exports=not undoes)


def after_builtin(scope: Scope, words: Sequence[str]) -> Scope | None:
    """Applies a command that changes the shell's own state. Gives None for any other."""
    if words[0] in ("source", ".") and words[-1].endswith("bin/activate"):
        return replace(scope, workload=scope.workload.activated(words[-1], scope.inherited))
    if (name := activated_by(words)) is not None:
        return replace(scope, workload=in_environment(scope.workload, name, scope.inherited, " ".join(words[:2])))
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


def after_read(scope: Scope, words: Sequence[str], line: str | None) -> Scope:
    """Applies `read`, `mapfile` or `getopts`. `line` is the here-string, if there is one."""
    valued = tuple("adinNptu" if words[0] == "read" else "adinNpu")
    options, names = leading_options(words[1:], lambda option: option[1:] in valued)
    arrays = [option.value for option in options if option.name == "-a"]
    is_plain = words[0] == "read" and {option.name for option in options} <= {"-a", "-r"}
    if arrays and is_plain and (fields := _fields_of(line, scope.variables.get("IFS", ""))) is not None:
        return scope.assigned(arrays[0], Array.of(fields))
    for name in (*arrays, *((*names[1:2], "OPTARG") if words[0] == "getopts" else names)):
        scope = scope.assigned(name, Unknown(f"${name}", f"reads ${name} from its input. Put the value there"))
    return scope


def _fields_of(line: str | None, separator: str) -> list[str] | None:
    """Splits a line as `read -a` does, or gives None if the line is unknown or there are several separators."""
    if line is None or isinstance(line, Unknown) or len(separator) > 1:
        return None
    return line.partition("\n")[0].removesuffix(separator).split(separator.strip() or None) if line else []


BUILTINS: dict[str, Callable[[Scope, list[str]], Scope]] = {
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "set": _set,
    "shift": _shift,
}
