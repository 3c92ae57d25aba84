"""Starts a server's command and takes it through its first request."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kernels_probe.simulation import journal, processes
from kernels_probe.simulation.driver import Launch
from kernels_probe.simulation.journal import CannotTell
from kernels_probe.simulation.patching import wrap
from kernels_probe.simulation.serving import children, client, front_end, shared_memory, signs
from kernels_probe.simulation.serving.signs import LogLine


@dataclass(frozen=True)
class Server:
    """What a driver says of its engine, all of which the engine's users can see."""

    package: str  # which is also the name of its command
    log_lines: Sequence[LogLine]
    adjust_flags: Callable[[argparse.Namespace], None]  # changes those that a dry run cannot follow

    def load(self) -> None:
        self._main()

    def start(self, launch: Launch) -> NoReturn:
        process = processes.fork(functools.partial(self._run, launch))
        client.ask(process, launch.requests)

    def _main(self) -> Callable[[], Any]:
        entries = importlib.metadata.distribution(self.package).entry_points
        command = next(each for each in entries if (each.group, each.name) == ("console_scripts", self.package))
        return command.load()  # type: ignore[no-any-return]

    def _run(self, launch: Launch) -> NoReturn:
        children.install()
        shared_memory.install()
        front_end.install()
        signs.install(self.log_lines)
        wrap(argparse.ArgumentParser, "parse_args", self._parse)
        if "-m" in launch.program:
            sys.argv = [launch.program[-1], *launch.arguments]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(launch.program[-1], run_name="__main__")
        else:
            self._main()()
        raise CannotTell("The command ended without starting an HTTP server.")

    def _parse(self, real: Callable[..., argparse.Namespace], *args: Any, **kwargs: Any) -> argparse.Namespace:
        flags = real(*args, **kwargs)
        if journal.progress.stage == "arguments" and hasattr(flags, "port"):
            journal.enter("configuration")
            self.adjust_flags(flags)
        return flags
