"""llmdoctor explain."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from doctor.cli.options import Format, Json, Outputs
from doctor.errors import UsageError


def explain(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A log or a bug report, or - for standard input.")],
    format: Format = None,
    json: Json = False,
    output: Outputs = None,
) -> None:
    """Find the first real cause in a crash log.

    Exit status: 1 a cause or a symptom, 0 a healthy start, 3 it cannot tell.
    """
    from doctor.cli.output import Output
    from doctor.pipeline import explaining

    destination, is_piped = Output.choose(format, json, output or [], verbose=False), str(log) == "-"
    if any(file.resolve() == log.resolve() for file in destination.files):
        raise UsageError(f"--output would overwrite the log, {log}.")
    try:
        with open(sys.stdin.fileno() if is_piped else log, "rb") as stream:
            report = explaining.explain(stream, "standard input" if is_piped else str(log))
    except OSError as error:
        raise UsageError(f"{log} cannot be read: {error.strerror}.") from error
    destination.deliver(report)
    raise typer.Exit(report.exit_code)
