"""The words that a shell would make of a piece of its syntax tree."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from doctor.errors import UsageError
from doctor.workloads.command.shell import patterns
from doctor.workloads.command.shell.arithmetic import calculate
from doctor.workloads.command.shell.printing import MAX_NUMBERS, output_of
from doctor.workloads.command.shell.scope import Scope
from doctor.workloads.command.shell.syntax import (
    Pipeline,
    descendants,
    parse,
    pipelines_in,
    redirected,
    source_of,
    words_in,
)
from doctor.workloads.command.shell.values import STAND_IN, Array, elements_of
from doctor.workloads.command.wrappers import ASSIGNMENT
from doctor.workloads.limits import require_length
from doctor.workloads.unknown import Unknown, Unset, as_run, first_unknown, joined, parts_of

ESCAPE = re.compile(r"\\(?:\n|(.))", re.S)
ESCAPE_IN_QUOTES = re.compile(r'\\(?:\n|([$`"\\]))')
VARIABLES = ("simple_expansion", "expansion")
PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?$!-])(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-+?=]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)(?P<word>.*)",
    re.S,
)
QUOTED_OR_NOT = re.compile(r"""'([^']*)'|"([^"]*)"|([^'"]+)""")
SET_BY_BASH = re.compile(r"[?$!-]|S?RANDOM|SECONDS|E?UID|PPID|BASH\w+|HOSTNAME|OSTYPE|LINENO|PIPESTATUS|EPOCH\w+")
RUNS = "runs a command or a computation to get a value. Put the value there"


class _Piece(NamedTuple):
    text: str
    splits: bool = False  # at white space, as an unquoted variable does
    starts_word: bool = False  # as each element of "$@" but the first does


class Expansion:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._variables = scope, scope.variables
        self._setting: str | None = None  # the variable whose value is being expanded

    def words(self, nodes: Sequence[Node]) -> list[str]:
        """Expands nodes that touch each other. A word that cannot be known is an Unknown."""
        if (listed := _listed_in_braces(nodes)) is not None:
            return listed
        setting = ASSIGNMENT.match(source_of(nodes[0]))
        self._setting = setting[1] if setting else None
        pieces = [piece for node in nodes for piece in self._pieces(node)]
        require_length([piece.text for piece in pieces], "A word of the command")
        return _split_into_words(pieces)

    def value(self, node: Node | None, setting: str | None = None) -> str:
        """Expands the right side of an assignment, which is never split."""
        self._setting = setting or ""
        pieces = list(self._pieces(node)) if node else []
        require_length([piece.text for piece in pieces], "A value in the command")
        return joined([part for piece in pieces for part in (" " * piece.starts_word, piece.text)])

    def text(self, written: str) -> str:
        """Expands text that the parser has left whole, as if it stood in double quotes."""
        if not re.search(r"""[$`"]""", written):
            return joined(self._with_stand_ins(written))
        try:
            assignment = parse(f'text="{written}"').children[0]
        except UsageError:
            return Unknown(written, RUNS)
        is_whole = assignment.type == "variable_assignment"
        return Expansion(self._scope).value(assignment.children[-1]) if is_whole else Unknown(written, RUNS)

    def pattern(self, written: str) -> str:
        """Expands a pattern, whose quoted parts stand for themselves."""
        parts = []
        for found in QUOTED_OR_NOT.finditer(written):
            text = as_run(found[1] if found[1] is not None else self.text(found[2] or found[3] or ""))
            if text is None:
                return Unknown(written, RUNS)
            parts.append(text if found[3] else patterns.escaped(text))
        return "".join(parts)

    def calculated(self, written: str) -> tuple[int, dict[str, str]] | None:
        text = self.text(written)
        return None if isinstance(text, Unknown) else calculate(text, self._variables)

    def _pieces(self, node: Node) -> Iterator[_Piece]:
        text = source_of(node)
        if node.type in ("concatenation", "command_name"):
            yield from (piece for child in node.children for piece in self._pieces(child))
        elif node.type == "string":
            yield from self._quoted(node)
        elif node.type == "raw_string":
            yield from map(_Piece, self._with_stand_ins(text[1:-1]))
        elif node.type == "ansi_c_string":
            yield _Piece(codecs.decode(text[2:-1].encode("latin-1", "backslashreplace"), "unicode_escape", "replace"))
        elif node.type in VARIABLES:
            yield from self._variable(node)
        elif node.type == "arithmetic_expansion" or re.fullmatch(r"(?s)\s*\$\(\(.*\)\)", text):
            yield _Piece(self._arithmetic(text.strip()))
        elif node.type == "command_substitution":
            yield _Piece(self.printed_by(node), splits=True)
        elif node.type in ("process_substitution", "brace_expression", "array"):
            yield _Piece(Unknown(text, RUNS))
        else:
            yield from map(_Piece, self._with_stand_ins(ESCAPE.sub(r"\1", self._with_home(node, text))))

    def _with_stand_ins(self, text: str) -> list[str]:
        return [
            self._variables.get(each, each) if place % 2 else each for place, each in enumerate(STAND_IN.split(text))
        ]

    def _arithmetic(self, text: str) -> str:
        inner = text[3:-2] if text.startswith("$((") else text[2:-1]
        if (result := self.calculated(inner)) and not result[1]:
            return str(result[0])
        operands = (self._held(name) or self._missing(name, text) for name in re.findall(r"\b[A-Za-z_]\w*", inner))
        return Unknown(text, next((each.problem for each in operands if isinstance(each, Unknown)), RUNS))

    def printed_by(self, substitution: Node) -> str:
        """Answers `$(dirname "$0")`, `$(cd .. && pwd)` and their like without running them."""
        text, scope, printed = source_of(substitution).strip(), self._scope, ""
        statements = (each for each in substitution.named_children if each.type != "comment")
        for pipeline in (pipeline for each in statements for pipeline in pipelines_in(each)):
            output, scope = _output_of(pipeline, scope)
            if output is None:
                return Unknown(text, RUNS)
            if isinstance(output, Unknown):
                return Unknown(text, output.problem)
            printed += output
        return printed.rstrip("\n")

    def _with_home(self, node: Node, text: str) -> str:
        is_first = node.parent is None or node.parent.type != "concatenation" or node.prev_sibling is None
        is_home = is_first and text.partition("/")[0] == "~" and "HOME" in self._variables
        return self._variables["HOME"] + text[1:] if is_home else text

    def _quoted(self, node: Node) -> Iterator[_Piece]:
        """Takes the plain text from between the children, since the parser leaves its line ends out of them."""
        content, position = node.text or b"", 1
        children = [each for each in node.named_children if each.type != "string_content"]
        for child in children:
            start = child.start_byte - node.start_byte
            start += len(child.text or b"") - len((child.text or b"").lstrip())
            yield from self._literal(content[position:start])
            yield from (piece._replace(splits=False) for piece in self._pieces(child))
            position = child.end_byte - node.start_byte
        yield from self._literal(content[position:-1])
        if not any(re.match(r"\$\{?@|\$\{!?\w+\[@\]", source_of(child)) for child in children):
            yield _Piece("")  # "$@" alone can be no word at all

    def _literal(self, content: bytes) -> list[_Piece]:
        text = ESCAPE_IN_QUOTES.sub(r"\1", content.decode(errors="surrogateescape"))
        return [_Piece(part) for part in self._with_stand_ins(text) if part]

    def _variable(self, node: Node) -> Iterator[_Piece]:
        text = source_of(node).lstrip()
        if text[1:2].isspace():  # a dollar sign by itself, which the parser joins to the next word
            yield _Piece(text)
            return
        form = PARAMETER.fullmatch(text[2:-1] if text.startswith("${") else text[1:])
        values = self._parameter(form, text) if form else [_not_expanded(text)]
        if values is None:
            yield from self._alternative(node)
            return
        if form and "*" in (form["name"], form["index"]):
            values = [joined([part for each in values for part in (self._variables.get("IFS", " ")[:1], each)][1:])]
        yield from (_Piece(value, splits=True, starts_word=place > 0) for place, value in enumerate(values))

    def _parameter(self, form: re.Match[str], text: str) -> list[str] | None:
        """Gives a parameter's values with its operator applied, or None where the operator's word replaces them."""
        values = self._selected(form, text)
        if form["operator"].lstrip(":") in ("-", "+", "?", "="):
            return self._if_set(values, form, text)
        if not values and not _is_list(form):
            return [self._missing(form["name"], text)]
        if form["operator"] == ":":
            return self._sliced(values, form, text)
        return self._changed(values, form, text) if form["operator"] else values

    def _if_set(self, values: list[str], form: re.Match[str], text: str) -> list[str] | None:
        """Applies ${NAME:-word} and its kin. Gives None where the word is taken."""
        sign, known = form["operator"][-1], [as_run(value) for value in values]
        if any(known) or (values and not form["operator"].startswith(":")):
            return None if sign == "+" else values
        if None in known:
            return [Unknown(text, next(each.problem for each in values if isinstance(each, Unknown)))]
        if self._scope.lacks_input and sign == "-" and form["word"] in ("", '""'):
            return [_unset(form["name"], text)]
        if sign == "?":
            return [Unknown(text, _unset(form["name"], text).problem)]
        return [] if sign == "+" else None

    def _held(self, name: str) -> str | None:
        if name not in self._variables and SET_BY_BASH.fullmatch(name):
            return Unknown(f"${name}", f"uses ${name}, which is known only when it runs")
        return str(len(self._scope.positions)) if name == "#" else self._variables.get(name)

    def _selected(self, form: re.Match[str], text: str) -> list[str]:
        """Gives the value, or each element that is asked for, or nothing if it is not set."""
        name, index, held = form["name"], form["index"], self._held(form["name"])
        if name in "@*":
            values = [self._variables[position] for position in self._scope.positions]
        elif isinstance(held, Unknown) and (index is not None or form["prefix"]):
            return [Unknown(text, held.problem)]
        elif index in ("@", "*"):
            values = list(elements_of(held) if form["prefix"] == "!" else elements_of(held).values())
        elif isinstance(key := self.key(index or "0", held), Unknown):
            return [Unknown(text, key.problem)]
        else:
            values = [elements_of(held)[key]] if key in elements_of(held) else []
        return self._prefixed(values, form, text)

    def _prefixed(self, values: list[str], form: re.Match[str], text: str) -> list[str]:
        """Applies ${#NAME}, which counts, and ${!NAME}, which names another variable."""
        is_indirect = form["prefix"] == "!" and not _is_list(form)
        if form["prefix"] != "#" and not is_indirect:
            return values
        if (unknown := first_unknown(values)) is not None:
            return [Unknown(text, unknown.problem)]
        if not is_indirect:
            return [str(len(values) if _is_list(form) else len("".join(values)))]
        target = self._held("".join(values))
        return [] if target is None else [elements_of(target).get("0", "")]

    def key(self, index: str, array: str | None) -> str:
        if isinstance(array, Array) and array.is_associative:
            return self.text(index.strip("'"))
        if index == "0":
            return index
        if not (result := self.calculated(index)):
            return Unknown(index, "uses an element of an array whose index is not known. Put the value there")
        return str(result[0] if result[0] >= 0 else len(elements_of(array)) + result[0])

    def _missing(self, name: str, text: str) -> str:
        """Gives the value of a variable that is not set. It is mostly unknown, since the caller may give it."""
        # But a setting such as `-e TOKEN=$TOKEN` is often passed on whether it is set or not.
        if self._setting is not None and not self._scope.is_file:
            return ""
        is_list = re.search(r"(LIBRARY_|PYTHON|^C|^)PATH$|_(ARGS|FLAGS|OPTS)$|PRELOAD$|(?i:no_proxy)", name)
        return "" if is_list and name == self._setting else _unset(name, text)

    def _sliced(self, values: list[str], form: re.Match[str], text: str) -> list[str]:
        """Applies ${NAME:offset:length}, to the elements of a list or to the characters of a text."""
        bounds = [self.calculated(each) for each in form["word"].split(":")]
        if None in bounds:
            return [_not_expanded(text)]
        offset, *others = (each[0] for each in bounds if each)
        length = others[0] if others else None
        if _is_list(form):
            values = [self._variables.get("0", ""), *values] if form["name"] in "@*" else values
            return values[patterns.span(len(values), offset, length)]
        return _unchangeable(values, text) or [each[patterns.span(len(each), offset, length)] for each in values]

    def _changed(self, values: list[str], form: re.Match[str], text: str) -> list[str]:
        """Applies an operator that trims, replaces or changes case."""
        operator, word = form["operator"], form["word"]
        written, _, replacement = re.sub(r"\\/", "\0", word).partition("/") if operator[0] == "/" else (word, "", "")
        pattern = self.pattern(written.replace("\0", "/"))
        replacement = self.text(replacement.replace("\0", "/").strip("'"))
        if unknown := _unchangeable(values, text, pattern, replacement):
            return unknown
        if operator[0] in "^,":
            return [_not_expanded(text)] if word else [patterns.recased(each, operator) for each in values]
        if operator[0] == "/":
            return [patterns.replaced(each, operator, pattern, replacement) for each in values]
        return [patterns.trimmed(each, operator, pattern) for each in values]

    def _alternative(self, node: Node) -> Iterator[_Piece]:
        """Expands the word in ${NAME:-word}. The parser leaves the spaces between its parts out of them."""
        children = node.named_children[1:]
        parts = [part for child in children for part in (child.children if child.type == "concatenation" else [child])]
        for place, part in enumerate(parts):
            if place and parts[place - 1].end_byte < part.start_byte:
                yield _Piece(" ", splits=True)
            yield from (each._replace(splits=each.splits or part.type == "word") for each in self._pieces(part))

    def defaults_in(self, node: Node) -> Iterator[tuple[str, str]]:
        """Yields the name and the value of each ${NAME:=word}."""
        for each in descendants(node) if b"=" in (node.text or b"") else ():
            if each.type == "expansion" and (found := re.match(r"\s*\$\{(\w+):?=", source_of(each))):
                yield found[1], self.value(each)


def _split_into_words(pieces: list[_Piece]) -> list[str]:
    words: list[list[str]] = [[]]  # empty until something is added, so that "" stays a word
    for piece in pieces:
        words += [[]] if piece.starts_word else []
        for part in parts_of(piece.text):
            splits = piece.splits and not isinstance(part, Unknown)
            first, *others = re.split(r"[ \t\n]+", part) if splits else [part]
            words[-1] += [first] if first or not splits else []
            words += [[other] if other else [] for other in others]
    return [joined(parts) for parts in words if parts]


def _output_of(pipeline: Pipeline, scope: Scope) -> tuple[str | None, Scope]:
    """Gives what a pipeline prints, or None if only running it would tell, and the scope after it."""
    fed: str | None = None
    for stage in pipeline.stages:
        if stage.node.type != "command" or pipeline.operator == "||":
            return None, scope
        words = [word for parts in words_in(stage) for word in Expansion(scope).words(parts)]
        if cause := first_unknown(words):
            return cause, scope
        if words[:1] == ["cd"] and words[1:] and words[-1] != "-":
            scope, fed = scope.in_folder(words[-1]), ""
        elif redirected(stage, ">", ">>", "&>") or (fed := output_of(words, fed, scope)) is None:
            return None, scope
    return "" if fed is None else fed, scope


def _unchangeable(values: list[str], text: str, pattern: str = "", replacement: str = "") -> list[str]:
    """Gives the unknown result of an operator that cannot be applied, and nothing if it can."""
    if unknown := first_unknown((*values, pattern, replacement)):
        return [Unknown(text, unknown.problem)]
    is_supported = patterns.is_supported(pattern) and sum(map(len, values)) <= patterns.LONGEST_SEARCHED
    return [] if is_supported else [_not_expanded(text)]


def _is_list(form: re.Match[str]) -> bool:
    return bool({form["name"], form["index"]} & {"@", "*"})


def _unset(name: str, text: str) -> Unset:
    return Unset(text, f"uses ${name}, " + ("an argument that is not given" if name.isdigit() else "which is not set"))


def _not_expanded(text: str) -> Unknown:
    shown = re.sub(r"(?s)(?<=^\$\{)([#!]?\w*).*", r"\1...}", text)  # the rest may be a secret
    return Unknown(text, f"uses {shown}, which llmdoctor does not expand. Put the value there")


def _listed_in_braces(nodes: Sequence[Node]) -> list[str] | None:
    """Expands {0..3} and a{b,c}, in a word that is otherwise plain."""
    plain = r"[\w./:=-]*"
    found = re.fullmatch(rf"({plain})\{{([\w./:,-]+)\}}({plain})", "".join(map(source_of, nodes)))
    if not found:
        return None
    if bounds := re.fullmatch(r"(0|[1-9]\d{0,8})\.\.(0|[1-9]\d{0,8})", found[2]):
        numbers = range(int(bounds[1]), int(bounds[2]) + 1)
        return [f"{found[1]}{each}{found[3]}" for each in numbers] if 0 < len(numbers) <= MAX_NUMBERS else None
    return [found[1] + each + found[3] for each in found[2].split(",")] if "," in found[2] else None
