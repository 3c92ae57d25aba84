"""llmdoctor checks."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from doctor.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from doctor.plugin import Check


def checks(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A check's id.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole reference as Markdown.")] = False,
) -> None:
    """List the checks, or describe one."""
    from doctor.pipeline.plugins import load_checks

    installed = load_checks()
    if not installed:
        print("llmdoctor: no checks are installed. Reinstall llmdoctor.", file=sys.stderr)
        sys.exit(3)
    if markdown:
        _print_reference(installed)
    elif id is None:
        for check in installed:
            print(f"{check.id:<20} {check.depth:<7} {check.question}")
    else:
        _describe(id, installed)


def _print_reference(installed: "list[Check]") -> None:
    print("# Checks\n\nIn root-cause order. `make docs` writes this page from the checks' own descriptions.")
    for check in installed:
        print(f"\n## {check.id} ({check.depth})\n\n{check.description}")
        if causes := ", ".join(f"`{cause}`" for cause in check.explained_by):
            print(f"\nA failure folds under {causes}.")


def _describe(id: str, installed: "list[Check]") -> None:
    matching = [check for check in installed if check.id == id]
    if not matching:
        raise UsageError(f"There is no check called {id!r}.{did_you_mean(id, (check.id for check in installed))}")
    for check in matching:
        explained = f"\nA failure folds under: {', '.join(check.explained_by)}\n" if check.explained_by else ""
        print(f"{check.id} (depth {check.depth})\n\n{check.description}\n{explained}")
