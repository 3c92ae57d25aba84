"""Progress on standard error: a live line on a terminal, and plain lines in a log."""

import contextlib
import sys
from collections.abc import Iterator

from doctor.facts.base import size
from doctor.progress import Progress
from doctor.report.formats.wording import printable
from doctor.report.redaction.redact import redacted


class LogProgress(Progress):
    def __init__(self) -> None:
        self._tenths = 0

    def step(self, text: str) -> None:
        self._tenths = 0
        print(f"llmdoctor: {printable(redacted(text))}", file=sys.stderr, flush=True)

    def transferred(self, done: int, total: int) -> None:
        if total and (tenths := done * 10 // total) > self._tenths:
            self._tenths = tenths
            print(f"llmdoctor: {size(done)} of {size(total)}", file=sys.stderr, flush=True)


class LiveProgress(Progress):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self.display = progress.Progress(
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[amount]}"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self.display.add_task("starting", total=None, amount="")

    def step(self, text: str) -> None:
        self.display.remove_task(self._task)
        self._task = self.display.add_task(printable(redacted(text)), total=None, amount="")

    def transferred(self, done: int, total: int) -> None:
        self.display.update(self._task, completed=done, total=total, amount=f"{size(done)} of {size(total)}")

    def confirms_download(self, total: int) -> bool:
        if not sys.stdin.isatty():
            return False
        from rich.prompt import Confirm

        self.display.stop()
        try:
            return Confirm.ask(
                f"The next step downloads {size(total)}. Go on?", console=self.display.console, default=False
            )
        except EOFError:
            return False
        finally:
            self.display.start()


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield LogProgress()
        return
    live = LiveProgress()
    with live.display:
        yield live
