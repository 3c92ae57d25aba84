"""llmdoctor explain."""

import sys
from pathlib import Path

import click

from doctor.cli.options import FILE, report_options
from doctor.errors import UsageError


@click.command()
@click.argument("log", type=FILE)
@report_options
def explain(log: Path, format: str | None, json: bool, output: tuple[Path, ...]) -> None:
    """Find the first real cause in a crash log.

    LOG is a log or a pasted bug report, or - for standard input.

    Exit status: 1 a cause or a symptom, 0 a healthy start, 3 it cannot tell.
    """
    from doctor.cli.output import Output
    from doctor.pipeline import explaining

    destination, is_piped = Output.choose(format, json, output, inputs=[log]), str(log) == "-"
    try:
        with open(sys.stdin.fileno() if is_piped else log, "rb") as stream:
            report = explaining.explain(stream, "standard input" if is_piped else str(log))
    except OSError as error:
        raise UsageError(f"{log} cannot be read: {error.strerror}.") from error
    destination.deliver(report)
    sys.exit(report.exit_code)
