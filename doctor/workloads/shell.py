"""The commands in a shell script, each with the variables and the folder that it would have."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from doctor.errors import UsageError
from doctor.workloads.expansion import Expansion, source_of
from doctor.workloads.unknown import Unknown
from doctor.workloads.workload import Workload

OWN_PROCESS = ("subshell", "pipeline")  # what these set is lost when they end
NOT_RUN = ("comment", "file_redirect", "heredoc_redirect", "herestring_redirect", "test_command")


def commands_in(script: str, outer: Workload, inherited: Mapping[str, str]) -> list[Workload]:
    """Lists every command that the script might run. Conditions are not evaluated, so each branch counts."""
    source = script.replace("\r\n", "\n").encode(errors="surrogateescape")
    root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
    if root.has_error:
        raise UsageError(
            f"The shell line cannot be read, at line {_first_error(root).start_point[0] + 1}:"
            " look for a quote or a bracket that is never closed."
        )
    return list(_Shell(source, inherited, replace(outer, command=())).run(root))


def _first_error(node: Node) -> Node:
    while broken := [child for child in node.children if child.has_error]:
        node = broken[0]
    return node


@dataclass
class _Shell:
    source: bytes
    inherited: Mapping[str, str]
    state: Workload  # what a command would be given now
    unexported: dict[str, str] = field(default_factory=dict)
    exports_all: bool = False

    def run(self, node: Node) -> Iterator[Workload]:
        if node.type == "command":
            yield from self._command(node)
        elif node.type == "variable_assignment":
            self._assign(node, exports=self.exports_all)
        elif node.type == "declaration_command":
            self._declare(node)
        elif node.type == "unset_command":
            self._unset([source_of(name) for name in node.named_children if name.type == "variable_name"])
        elif node.type not in NOT_RUN:
            for child in node.named_children:
                in_background = child.next_sibling is not None and child.next_sibling.type == "&"
                is_apart = in_background or node.type == "pipeline" or child.type in OWN_PROCESS
                yield from (replace(self, unexported=dict(self.unexported)) if is_apart else self).run(child)

    def _expansion(self, given: Mapping[str, str] | None = None) -> Expansion:
        return Expansion({**self.state.environment(self.inherited), **self.unexported, **(given or {})})

    def _command(self, node: Node) -> Iterator[Workload]:
        given: dict[str, str] = {}
        for assignment in (child for child in node.children if child.type == "variable_assignment"):
            given[_name_of(assignment)] = self._expansion(given).value(assignment.child_by_field_name("value"))
        parts = [
            *node.children_by_field_name("name"),
            *node.children_by_field_name("argument"),
            *_after_redirects(node),
        ]
        expansion = self._expansion()
        words = [word for touching in self._by_word(parts) for word in expansion.words(touching)]
        if words and not self._run_builtin(words):
            yield replace(self.state, command=tuple(words)).with_variables(given)

    def _by_word(self, parts: Iterable[Node]) -> list[list[Node]]:
        """Joins the parts that only a continuation of the line separates."""
        words: list[list[Node]] = []
        for part in parts:
            if words and not self.source[words[-1][-1].end_byte : part.start_byte].replace(b"\\\n", b""):
                words[-1].append(part)
            else:
                words.append([part])
        return words

    def _run_builtin(self, words: list[str]) -> bool:
        """Does what a command of the shell's own would do, and tells whether it was one."""
        name, *arguments = words
        if name == "cd" and arguments:
            self.state = self.state.in_folder(arguments[-1])
        elif name in ("source", ".") and words[-1].endswith("bin/activate"):
            self.state = self.state.activated(words[-1], self.inherited)
        elif name == "set":
            switches = [word for word in arguments if word.startswith(("-", "+")) and "a" in word]
            self.exports_all = (
                switches[-1].startswith("-") if switches else self.exports_all or "allexport" in arguments
            )
        else:
            return False
        return True

    def _assign(self, assignment: Node, exports: bool) -> None:
        name, value = _name_of(assignment), assignment.child_by_field_name("value")
        text = self._expansion().value(value)
        if any(child.type == "+=" for child in assignment.children) and not isinstance(text, Unknown):
            text = self.unexported.get(name, self.state.environment(self.inherited).get(name, "")) + text
        self.unexported[name] = text
        if exports or name in self.state.environment(self.inherited):
            self._export(name)

    def _declare(self, node: Node) -> None:
        exports = self.exports_all or any(source_of(child) in ("export", "-x") for child in node.children)
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, exports)
            elif exports:
                for word in self._expansion().words([child]):
                    name, has_value, value = word.partition("=")
                    self.unexported |= {name: word if isinstance(word, Unknown) else value} if has_value else {}
                    self._export(name)

    def _export(self, name: str) -> None:
        if name in self.unexported:
            self.state = self.state.with_variables({name: self.unexported.pop(name)})

    def _unset(self, names: list[str]) -> None:
        self.unexported = {name: value for name, value in self.unexported.items() if name not in names}
        self.state = self.state.with_variables(dict.fromkeys(names))


def _name_of(assignment: Node) -> str:
    return source_of(assignment.children[0])


def _after_redirects(command: Node) -> Iterator[Node]:
    """Finds the arguments in `program > log --port 80`, which the parser gives to the redirection."""
    statement = command
    while statement.parent and statement.parent.type in ("list", "pipeline") and statement.next_sibling is None:
        statement = statement.parent
    if statement.parent and statement.parent.type == "redirected_statement":
        for redirect in statement.parent.children_by_field_name("redirect"):
            yield from redirect.children_by_field_name("destination")[1:]
