"""Makes every process that an engine starts a fork, which shares the simulation, and reports an error that ends one."""

from __future__ import annotations

import io
import multiprocessing
import multiprocessing.context
import multiprocessing.process
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation import journal, processes
from kernels_probe.simulation.journal import CannotTell, progress
from kernels_probe.simulation.patching import wrap


def install() -> None:
    contexts: dict[str, Any] = vars(multiprocessing.context)["_concrete_contexts"]
    for context in contexts.values():
        context.__class__ = multiprocessing.context.ForkContext
    wrap(multiprocessing.process.BaseProcess, "start", _start)
    wrap(subprocess, "run", _run_module_in_fork)
    sys.addaudithook(_follow_signals)


def _start(real: Callable[..., None], process: Any) -> None:
    wrap(process, "run", _run)
    real(process)
    del process.run
    progress.children.append(process)
    if progress.stage in journal.BEFORE_DEVICES:
        progress.stage = "server"  # the rest of the start-up is the child's


def _run(real: Callable[[], None]) -> None:
    progress.stage, progress.children, progress.logged_error = "devices", [], None
    progress.first_frame = sys._getframe()
    try:
        real()
    except (Exception, CannotTell) as error:
        processes.finish(error)
    finally:
        _end_at_logged_error()


def _end_at_logged_error() -> None:
    if progress.logged_error:
        processes.finish(progress.logged_error)


def _follow_signals(event: str, details: tuple[Any, ...]) -> None:
    if event != "os.kill" or not details[1]:
        return
    if details[0] == os.getppid():
        _end_at_logged_error()
    # A child that the engine stops while it cleans up is not the cause.
    progress.children = [each for each in progress.children if each.pid != details[0] or not each.is_alive()]


def _run_module_in_fork(real: Callable[..., Any], args: Any, *more: Any, **options: Any) -> Any:
    """Runs `python -m` of the engine's own in a fork. A new interpreter would find no GPU, and would hide its error."""
    is_module = isinstance(args, list) and args[:2] == [sys.executable, "-m"]
    if not (is_module and args[2].partition(".")[0] == progress.engine):
        return real(args, *more, **options)

    def run() -> None:
        sys.argv = args[2:]
        sys.stdin = io.TextIOWrapper(io.BytesIO(options.get("input") or b""))
        runpy.run_module(args[2], run_name="__main__")

    if status := os.waitpid(processes.fork(run), 0)[1]:
        raise CannotTell(f"The engine's process {args[2]} {processes.how_it_died(status)}.")
    return subprocess.CompletedProcess(args, 0, b"", b"")
