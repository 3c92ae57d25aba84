"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
# Whether it exists is for its reader to say, in the same words as for a Python caller.
FILE = click.Path(path_type=Path, readable=False, allow_dash=True)


def report_options(command: Command) -> Command:
    outputs = "Also write the report, as .txt, .json, .md or .xml. Repeatable."
    for option in (
        click.option("-o", "--output", metavar="FILE", type=FILE, multiple=True, help=outputs),
        click.option("--json", is_flag=True, help="The same as --format json."),
        click.option("--format", metavar="KIND", help="text, json, markdown or junit."),
    ):
        command = option(command)
    return command
