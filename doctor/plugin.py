"""How a check is declared. The built-in checks use nothing that a third party's cannot."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from doctor.facts import Facts, Finding
from doctor.facts.base import Depth
from doctor.target import Target

__all__ = ["Check", "CheckFunction", "Target", "check"]

CheckFunction = Callable[[Facts], Iterable[Finding]]


@dataclass(frozen=True)
class Check:
    id: str
    depth: Depth
    explained_by: tuple[str, ...]
    description: str
    run: CheckFunction
    plugin: str | None = None  # the entry point that it was loaded from, unless it is built in

    @property
    def question(self) -> str:
        return self.description.partition("\n")[0]


def check(id: str, *, depth: Depth = "static", explained_by: Iterable[str] = ()) -> Callable[[CheckFunction], Check]:
    """Declare a check. Its docstring is its documentation, and opens with the question that it answers.

    `explained_by` lists the ids whose failure makes a failure of this check a consequence.
    """

    def declare(function: CheckFunction) -> Check:
        return Check(id, depth, tuple(explained_by), inspect.getdoc(function) or "", function)

    return declare
