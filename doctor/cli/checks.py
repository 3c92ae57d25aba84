"""llmdoctor checks."""

import sys

import click

from doctor.errors import UsageError, did_you_mean


@click.command()
@click.argument("id", required=False)
@click.option("--markdown", is_flag=True, help="Print the whole reference as Markdown.")
def checks(id: str | None, markdown: bool) -> None:
    """List the checks, or describe one."""
    from doctor.pipeline.plugins import load_checks

    installed = load_checks()
    if not installed:
        click.echo("llmdoctor: no checks are installed. Reinstall llmdoctor.", err=True)
        sys.exit(3)
    if markdown:
        print("# Checks\n\nIn root-cause order. `make docs` writes this page from the checks' own descriptions.")
        for check in installed:
            causes = ", ".join(f"`{cause}`" for cause in check.explained_by)
            print(
                f"\n## {check.id} ({check.depth})\n\n{check.description}",
                f"\n\nA failure folds under {causes}." * bool(causes),
                sep="",
            )
        return
    if id is None:
        for check in installed:
            print(f"{check.id:<20} {check.depth:<7} {check.question}")
        return
    matching = [check for check in installed if check.id == id]
    if not matching:
        raise UsageError(f"There is no check called {id!r}.{did_you_mean(id, (check.id for check in installed))}")
    for check in matching:
        explained = f"\nA failure folds under: {', '.join(check.explained_by)}\n" if check.explained_by else ""
        print(f"{check.id} (depth {check.depth})\n\n{check.description}\n{explained}")
