"""Where a report goes, and in which formats. The library behind a format is loaded only for it."""

import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from doctor.cli.files import ensure_writable, write_whole
from doctor.config.settings import SETTINGS
from doctor.errors import UsageError
from doctor.facts import Fact
from doctor.facts.report import Judgement
from doctor.report.formats.annotations import annotations
from doctor.report.formats.markdown import markdown

EXTENSIONS = {".txt": "text", ".json": "json", ".md": "markdown", ".xml": "junit"}


def as_json(value: Fact) -> str:
    """With "##[" spelled another way, since a CI runner obeys it anywhere in a line."""
    return re.sub(r"#(?=#(vso)?\[)", r"\\u0023", msgspec.json.format(msgspec.json.encode(value)).decode()) + "\n"


def _as_text(report: Judgement) -> str:
    from rich.console import Console

    from doctor.report.formats.terminal import TerminalReport

    text = io.StringIO()
    TerminalReport(Console(file=text, width=100, color_system=None), verbose=True).print(report)
    return text.getvalue()


def _for_terminal(report: Judgement, verbose: bool) -> str:
    from rich.console import Console

    from doctor.report.formats.terminal import TerminalReport

    console = Console(highlight=False)
    with console.capture() as captured:
        TerminalReport(console, verbose).print(report)
    return captured.get()


def _as_junit(report: Judgement) -> str:
    from doctor.report.formats.junit import junit

    return junit(report)


RENDERERS: dict[str, Callable[[Judgement], str]] = {
    "text": _as_text,
    "json": as_json,
    "markdown": markdown,
    "junit": _as_junit,
}


@dataclass(frozen=True)
class Output:
    format: str
    files: Sequence[Path]
    verbose: bool

    @classmethod
    def choose(
        cls,
        format: str | None,
        json: bool,
        names: Sequence[str | Path] | None,
        verbose: bool = False,
        inputs: Sequence[str | Path | None] = (),
    ) -> "Output":
        format = None if format is None else SETTINGS["format"].choose(str(format))
        files = [Path(name) for name in names or ()]
        if json and format not in (None, "json"):
            raise UsageError(f"--json and --format {format} contradict each other.")
        for file in files:
            if file.suffix.lower() not in EXTENSIONS:
                raise UsageError(f"--output: {file} must end in one of {', '.join(EXTENSIONS)}.")
            ensure_writable(file, inputs)
        return cls("json" if json else format or "text", files, verbose)

    def _for_stdout(self, report: Judgement) -> str:
        return _for_terminal(report, self.verbose) if self.format == "text" else RENDERERS[self.format](report)

    def deliver(self, report: Judgement) -> None:
        prepare_stdout(for_people=self.format == "text")
        try:
            print(self._for_stdout(report), end="")
        finally:
            for file in self.files:
                write_whole(file, RENDERERS[EXTENSIONS[file.suffix.lower()]](report))
        if os.environ.get("GITHUB_ACTIONS") == "true":
            _tell_github(report)


def prepare_stdout(for_people: bool) -> None:
    if isinstance(sys.__stdout__, io.TextIOWrapper):
        sys.__stdout__.reconfigure(errors="replace", encoding=None if for_people else "utf-8")


def _tell_github(report: Judgement) -> None:
    """On standard error, which the runner reads too, so that standard output stays one document."""
    for line in annotations(report):
        print(line, file=sys.stderr)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(f"\n{markdown(report)}")
        except OSError as error:
            print(f"llmdoctor: the step summary could not be written: {error.strerror}.", file=sys.stderr)
