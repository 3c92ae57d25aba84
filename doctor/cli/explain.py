"""llmdoctor explain."""

import sys
from typing import Annotated, Any

import typer

from doctor.cli.options import Json, with_options
from doctor.config.settings import SETTINGS
from doctor.errors import UsageError


@with_options([SETTINGS["format"], SETTINGS["output"]])
def explain(log: Annotated[str, typer.Argument(metavar="LOG", hidden=True)], json: Json = False, **shown: Any) -> None:
    """Find the first real cause in a crash log.

    LOG is a log or a pasted bug report, or - for standard input.

    Where no message proves the cause, it reasons from the innermost error, and says how sure it is.

    Exit status: 1 a failure, 0 a healthy start, 3 it cannot tell.
    """
    from doctor.cli.output import Output
    from doctor.pipeline import explaining

    destination, is_piped = Output.choose(shown["format"], json, shown["output"], inputs=[log]), log == "-"
    try:
        with open(sys.stdin.fileno() if is_piped else log, "rb") as stream:
            report = explaining.explain(stream, "standard input" if is_piped else log)
    except OSError as error:
        raise UsageError(f"{log} cannot be read: {error.strerror}.") from error
    destination.deliver(report)
    sys.exit(report.exit_code)
