"""Threads that can be abandoned. concurrent.futures joins its own at exit, so one stuck call would hang the doctor."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def _submit(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[Future[R]]:
    futures: list[Future[R]] = [Future() for _ in items]
    pending: queue.SimpleQueue[tuple[T, Future[R]] | None] = queue.SimpleQueue()
    for task in (*zip(items, futures, strict=True), *[None] * workers):
        pending.put(task)

    def work() -> None:
        for item, future in iter(pending.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(min(workers, len(items))):
        threading.Thread(target=work, daemon=True).start()
    return futures


def in_parallel(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Maps a function over threads. The first exception is raised at once, and what has not started never does."""
    futures = _submit(function, items, workers)
    try:
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def started(function: Callable[[], R]) -> Future[R]:
    return _submit(lambda _: function(), [None], 1)[0]
