"""The wait for a child that may have kernels to compile, which can take far longer than any usual start."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from doctor.facts import Fix
from doctor.facts.runs import Failure
from doctor.process import Child, Event
from doctor.runners import deaths
from doctor.runners.activity import Activity, Sample

MAX_WINDOW_SECONDS = 120.0
OVERTIME_SECONDS = 3600.0
INSPECT_SECONDS = 10.0
RUNS_A_MODEL = "warmup.run"
MORE_TIME = Fix("Run again with a larger --timeout. Kernels that were compiled stay in their caches.")


class Container(NamedTuple):
    """A container that a child runs. Its processes are no descendants of the child."""

    command: Sequence[str]  # `docker run --name ...`, or podman's
    env: Mapping[str, str]


class Wait:
    """One job's time limit. If it `extends`, it is only a default, which gives way to a child that is at work."""

    def __init__(self, child: Child, seconds: float, *, extends: bool, container: Container | None = None) -> None:
        self._child, self._seconds, self._extends, self._container = child, seconds, extends, container
        self._window = min(seconds / 4, MAX_WINDOW_SECONDS)
        self._waited = seconds - self._window
        self._activity: Activity = "idle"

    def ticks(self) -> Iterator[Event]:
        """Yields what `Child.ticks` does. The child is watched only from shortly before the limit."""
        child, deadline = self._child, self._seconds
        yield from child.ticks(self._waited)
        while child.timed_out:
            before = self._sample()
            self._waited += self._window
            yield from child.ticks(child.elapsed + self._window)
            if not child.timed_out:
                return
            self._activity = self._sample().activity_since(before)
            if self.was_working and self._extends:
                # What follows a compile, such as tuning, gets the whole limit again.
                deadline = min(self._waited, OVERTIME_SECONDS) + self._seconds
            if self._activity == "idle" or self._waited + self._window / 2 > deadline:
                return

    @property
    def was_working(self) -> bool:
        """Tells whether the child was still getting somewhere when the time ran out."""
        return self._activity == "working"

    def failure(self, doing: str, owner: str) -> Failure:
        """Says what it means that the time ran out. `owner` is the check id that takes a hang."""
        log = list(self._child.log)
        if self.was_working:
            seen = "It was still compiling, or moving data."
        elif self._activity == "spinning" and owner == RUNS_A_MODEL:  # a single kernel needs no time, so it hangs
            seen = "It kept a CPU busy, which may be slow work, or a wait for a GPU or a rank that will never answer."
        else:
            return deaths.hang(log, doing, owner, self._waited)
        summary = f"The time ran out after {self._waited:g} s, while {doing}"
        evidence = (seen, *deaths.stack_or_tail(log))
        return Failure(cause=owner, summary=summary, evidence=evidence, fix=MORE_TIME, inconclusive=True)

    def _sample(self) -> Sample:
        return Sample([*self._child.processes(), *(_processes_in(self._container) if self._container else ())])


def _processes_in(container: Container) -> list[psutil.Process]:
    command, env = container
    inspect = [command[0], "inspect", "--format", "{{.State.Pid}}", command[command.index("--name") + 1]]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError, psutil.Error):
        answer = subprocess.run(inspect, env=env, capture_output=True, timeout=INSPECT_SECONDS, check=True)
        if pid := int(answer.stdout):  # it is 0 once the container has stopped
            first = psutil.Process(pid)
            return [first, *first.children(recursive=True)]
    return []
