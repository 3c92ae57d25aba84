"""llmdoctor cache."""

import os
from pathlib import Path
from typing import Annotated

import typer

from doctor.errors import UsageError


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all of it that no running check is using.")] = False,
) -> None:
    """Show what is kept on disk, and its size."""
    from doctor.cache import cache_folder
    from doctor.cli import cache_listing
    from doctor.cli.output import prepare_stdout
    from doctor.report.formats.wording import printable
    from doctor.report.redaction.identities import without_homes

    env = dict(os.environ)
    folder = Path(os.path.realpath(cache_folder(env)))
    try:
        lines = [*(cache_listing.clear(folder, env) if clear else ()), *cache_listing.listing(folder, env)]
    except OSError as error:
        problem = "cleared" if clear else "read"
        raise UsageError(f"{error.filename or folder} cannot be {problem}: {error.strerror}.") from error
    prepare_stdout(for_people=True)
    for line in (*lines, "", "Weights lie in the Hub's cache, which the engines share. It is left alone."):
        print(printable(without_homes(line)))
