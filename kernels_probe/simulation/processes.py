"""Forks the processes of a dry run. Each reports its own end, and none returns into its parent's code."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from kernels_probe.simulation import blame, confinement, errors, journal
from kernels_probe.simulation.journal import CannotTell, Started


class Remote:
    """A function that lives in a forked process, such as a later pipeline stage. A failure there ends the run."""

    def __init__(self, prepare: Callable[[], Callable[..., Any]], engine: str) -> None:
        """Forks, and waits while `prepare` makes the function, so that only one process works at a time."""
        self._pipe, far_end = multiprocessing.Pipe()

        def serve() -> None:
            function = prepare()
            far_end.send(None)
            while True:
                args, kwargs = far_end.recv()
                far_end.send(function(*args, **kwargs))

        fork(serve, engine)
        far_end.close()
        self._receive()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._pipe.send((args, kwargs))
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(1)  # it has reported its own end, or else it crashed


def fork(work: Callable[[], None], engine: str | None) -> int:
    """Runs `work` in a child that dies with this process. If it raises, that ends the run."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    try:
        confinement.die_with_parent()
        work()
    except BaseException as error:
        finish(error, engine)
    finally:
        os._exit(0)


@contextlib.contextmanager
def ending_on_error(engine: str) -> Iterator[None]:
    """Ends the run at an error, before the engine can catch it and raise a vaguer one."""
    try:
        yield
    except BaseException as error:
        finish(error, engine)


def finish(error: BaseException, engine: str | None) -> NoReturn:
    """Reports the end of the run and exits, without the engine's clean-up, which may fail or wait."""
    try:
        if isinstance(error, Started):
            journal.send("end", outcome="starts")
        else:
            if not isinstance(error, CannotTell) or error.__cause__:
                errors.log(error)
            journal.send("end", **blame.ending(error, engine))
    except Exception as failure:
        errors.log(failure)
    finally:
        os._exit(0)
