"""The shell's arithmetic, on 64-bit integers."""

import operator
import re
from collections.abc import Callable, Mapping

from doctor.workloads.unknown import as_run

TOKEN = re.compile(r"\d+#\w+|\w+|\+\+|--|\*\*|<<|>>|&&|\|\||[-+*/%<>=!]=|\S")
ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=")
MAX_TOKENS = 200


def _quotient(left: int, right: int) -> int:
    """Rounds toward zero, as C does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


# From the loosest to the tightest.
LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right & 63), ">>": lambda left, right: left >> (right & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": lambda left, right: pow(left, right, 2**64) if right >= 0 else _quotient(1, 0)},
)
BINARY = {sign: (level, apply) for level, signs in enumerate(LEVELS) for sign, apply in signs.items()}
UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def calculate(text: str, variables: Mapping[str, str]) -> tuple[int, dict[str, str]] | None:
    """Gives the value and the variables that it assigns, or None if that cannot be told."""
    calculation = _Calculation(TOKEN.findall(text), variables)
    has_conditional_effect = re.search(r"(\?|&&|\|\|).*(\+\+|--|(?<![<>=!])=(?!=))", text[: MAX_TOKENS * 10], re.S)
    if len(calculation.tokens) > MAX_TOKENS or has_conditional_effect:
        return None
    try:
        value = calculation.sequence()
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return None if calculation.tokens else (value, calculation.assigned)


class _Calculation:
    def __init__(self, tokens: list[str], variables: Mapping[str, str]) -> None:
        self.tokens, self._variables = tokens, variables
        self.assigned: dict[str, str] = {}

    def sequence(self) -> int:
        value = self._assignment()
        while self._takes(","):
            value = self._assignment()
        return value

    def _takes(self, *signs: str) -> str | None:
        return self.tokens.pop(0) if self.tokens and self.tokens[0] in signs else None

    def _assignment(self) -> int:
        if len(self.tokens) > 2 and self.tokens[1] in ASSIGNMENTS:
            name, sign, value = self.tokens.pop(0), self.tokens.pop(0), self._assignment()
            return self._set(name, value if sign == "=" else BINARY[sign[0]][1](self._get(name), value))
        value = self._binary(0)
        if self._takes("?"):
            first, _, second = self._assignment(), self._takes(":"), self._assignment()
            return first if value else second
        return value

    def _binary(self, loosest: int) -> int:
        value = self._operand()
        while self.tokens and self.tokens[0] in BINARY and BINARY[self.tokens[0]][0] >= loosest:
            level, apply = BINARY[sign := self.tokens.pop(0)]
            value = _wrapped(apply(value, self._binary(level if sign == "**" else level + 1)))
        return value

    def _operand(self) -> int:
        token = self.tokens.pop(0)
        if token in UNARY:
            return int(UNARY[token](self._operand()))
        if token in ("++", "--"):
            name = self.tokens.pop(0)
            return self._set(name, self._get(name) + int(f"{token[0]}1"))
        if token == "(":
            value, _ = self.sequence(), self._takes(")")
            return value
        if not token.isidentifier():
            return _number(token)
        value = self._get(token)
        if step := self._takes("++", "--"):
            self._set(token, value + int(f"{step[0]}1"))
        return value

    def _get(self, name: str) -> int:
        held = self.assigned.get(name, self._variables.get(name))
        if held is None or as_run(held) != held:
            raise ValueError(name)
        return _number(held.strip() or "0")

    def _set(self, name: str, value: int) -> int:
        self.assigned[name] = str(_wrapped(value))
        return _wrapped(value)


def _number(text: str) -> int:
    base, has_base, digits = text.partition("#")
    return _wrapped(int(digits, int(base)) if has_base else int(text, 8 if re.fullmatch(r"0\d+", text) else 0))


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
