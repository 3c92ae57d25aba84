"""Forks the processes of a dry run. Each reports its own end, and none returns into its parent's code."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from kernels_probe.simulation import blame, confinement, errors, journal
from kernels_probe.simulation.journal import CannotTell, Started, progress


class Remote:
    """A function that lives in a forked process, such as a later pipeline stage. A failure there ends the run."""

    def __init__(self, prepare: Callable[[], Callable[..., Any]]) -> None:
        self._pipe, far_end = multiprocessing.Pipe()

        def serve() -> None:
            function = prepare()
            while True:
                args, kwargs = far_end.recv()
                far_end.send(function(*args, **kwargs))

        fork(serve)
        far_end.close()

    def call(self, *args: Any, **kwargs: Any) -> None:
        self._pipe.send((args, kwargs))

    def result(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise CannotTell("The process of a later pipeline stage crashed.") from None


def fork(work: Callable[[], None]) -> int:
    """Runs `work` in a child that dies with this process. If it raises, that ends the run."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    try:
        confinement.die_with_parent()
        progress.children = []
        work()
    except BaseException as error:
        finish(error)
    finally:
        os._exit(0)


def how_it_died(wait_status: int) -> str:
    return errors.how_it_ended(os.waitstatus_to_exitcode(wait_status))


def finish(error: BaseException) -> NoReturn:
    """Reports the end of the run and exits, without the engine's clean-up, which may fail or wait."""
    try:
        if isinstance(error, Started):
            journal.send("end", outcome="starts")
        else:
            if not isinstance(error, CannotTell) or error.__cause__:
                errors.log(error)
            journal.send("end", **blame.ending(error))
    except Exception as failure:
        errors.log(failure)
    finally:
        os._exit(0)
