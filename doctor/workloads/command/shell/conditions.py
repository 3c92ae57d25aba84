"""The outcome of `test`, `[` and `[[`, where their operands are known. None is an outcome that is not."""

import operator
import re
from collections.abc import Callable, Sequence

from tree_sitter import Node

from doctor.workloads.command.shell.expansion import Expansion
from doctor.workloads.command.shell.patterns import is_supported, matches
from doctor.workloads.command.shell.scope import Scope
from doctor.workloads.command.shell.syntax import source_of
from doctor.workloads.unknown import Unknown, as_run, parts_of

NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
# A regular expression of the script's is tried only if it cannot take long: no group is repeated.
QUICK_REGEX = re.compile(r"(?!.*\)[*+{])(?!(.*[*+{]){4})[^\"']{1,100}")
LONGEST_MATCHED = 200


def operands_of(test: Node, scope: Scope) -> list[str]:
    """Gives the words between the brackets. The parser's grouping is not bash's, so only their order is kept."""
    expansion, words = Expansion(scope), [""]
    leaves = [leaf for child in test.children[1:-1] for leaf in _leaves(child)]
    for place, leaf in enumerate(leaves):
        if place and leaves[place - 1].end_byte == leaf.start_byte and leaf.is_named and leaves[place - 1].is_named:
            return [Unknown("", "")]
        if not leaf.is_named or leaf.type == "test_operator":
            words.append(source_of(leaf))
        elif words[-1] == "=~":
            words.append(Unknown("", "") if re.search(r"\$[\w{(]", source_of(leaf)) else source_of(leaf))
        elif words[-1] in ("=", "==", "!=") and test.children[0].type == "[[":
            words.append(expansion.pattern(source_of(leaf)))
        else:
            words.append(expansion.value(leaf))
    return words[1:]


def _leaves(node: Node) -> list[Node]:
    return [leaf for child in node.children for leaf in _leaves(child)] if node.type in EXPRESSIONS else [node]


class Test:
    def __init__(self, scope: Scope, has_patterns: bool, is_seen: Callable[[str], bool]) -> None:
        self._scope, self._has_patterns, self._is_seen = scope, has_patterns, is_seen

    def outcome(self, words: Sequence[str]) -> bool | None:
        for signs, decisive in (("||", "-o"), True), (("&&", "-a"), False):
            if (place := _place_of(signs, words)) is not None:
                sides = self.outcome(words[:place]), self.outcome(words[place + 1 :])
                if decisive in sides:
                    return decisive
                return None if None in sides else not decisive
        match words:
            case ["!", *rest] if rest:
                return None if (inner := self.outcome(rest)) is None else not inner
            case ["(", *inner_words, ")"]:
                return self.outcome(inner_words)
            case [word] | ["-n", word]:
                return _has_text(word)
            case ["-z", word]:
                return self.outcome(["!", "-n", word])
            case ["-v", name] if name.isidentifier():
                return None if isinstance(self._scope.variables.get(name), Unknown) else name in self._scope.variables
            case ["-f" | "-e" | "-r", path]:  # what is missing here may be there where the script runs
                return self._is_seen(path) or None
            case [left, sign, right]:
                return self._compared(as_run(left), sign, as_run(right))
        return None

    def _compared(self, left: str | None, sign: str, right: str | None) -> bool | None:
        if left is None or right is None:
            return None
        if sign in NUMERIC:
            are_numbers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", each) for each in (left, right))
            return NUMERIC[sign](int(left), int(right)) if are_numbers else None
        if sign in ("=", "==", "!=") and (is_supported(right) or not self._has_patterns):
            return (matches(left, right) if self._has_patterns else left == right) == (sign != "!=")
        if sign == "=~" and QUICK_REGEX.fullmatch(right) and "[:" not in right and len(left) <= LONGEST_MATCHED:
            try:
                return bool(re.search(right, left))
            except re.error:
                return None
        return None


def _has_text(word: str) -> bool | None:
    if any(part and not isinstance(part, Unknown) for part in parts_of(word)):
        return True
    return None if as_run(word) is None else False


def _place_of(signs: tuple[str, str], words: Sequence[str]) -> int | None:
    depth = 0
    for place, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if word in signs and not depth and 0 < place < len(words) - 1:
            return place
    return None
