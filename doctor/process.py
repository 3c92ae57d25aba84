"""Child processes that report in JSON lines, under a time limit, and never outlive the doctor."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

import kernels_probe
from doctor.leftovers import Leftovers
from kernels_probe.channel import MARKER, TRAP_PIPE

Event = dict[str, Any]

# Some of torch's libraries search the working folder, so children start where no library or module lies.
NEUTRAL_FOLDER = Path(__file__).parent / "data"
PROBES = Path(kernels_probe.__file__).parent
BUNDLE_CONTENTS = "llmdoctor-bundle.json"
PATH_LISTS = ("PYTHONPATH", "LD_LIBRARY_PATH", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")
LOG_LINES = 2000
LINE_BYTES = 1 << 22
TICK_SECONDS = 0.2


def is_node_agent() -> bool:
    """Tells whether this is a node of a cluster, where the doctor is not installed."""
    return (PROBES.parent / BUNDLE_CONTENTS).exists()


class Child:
    """A child process that starts at once. The end of its `with` block kills its tree and removes its leftovers."""

    def __init__(
        self,
        command: Sequence[str],
        job: Mapping[str, Any],
        env: Mapping[str, str],
        traps: bool = False,
        afterwards: Callable[[], None] | None = None,
    ) -> None:
        """Starts it with `env` alone. With `traps`, a fatal signal pauses it and arrives as a "trapped" event."""
        trap_reader, trap_writer = os.pipe() if traps and sys.platform == "linux" else (None, None)
        env = {**env, **({TRAP_PIPE: str(trap_writer)} if trap_writer else {})}
        self.log: deque[str] = deque(maxlen=LOG_LINES)
        self.command, self.timed_out = command, False
        self._leftovers = Leftovers()
        self._afterwards = afterwards  # ends what is no descendant, such as a container
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._descendants: set[psutil.Process] = set()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=NEUTRAL_FOLDER,
            env=_with_absolute_paths(env),
            start_new_session=True,
            pass_fds=[trap_writer] if trap_writer else [],
        )
        if trap_reader and trap_writer:
            os.close(trap_writer)
            threading.Thread(target=self._await_trap, args=(trap_reader,), daemon=True).start()
        self._threads = [
            threading.Thread(target=self._read, args=(stream,), daemon=True)
            for stream in (self._process.stdout, self._process.stderr)
        ]
        for thread in self._threads:
            thread.start()
        threading.Thread(target=self._await_exit, daemon=True).start()
        self.send(job)

    @classmethod
    def in_target(cls, python: str, job: Mapping[str, Any], env: Mapping[str, str], traps: bool = False) -> "Child":
        """Runs a kernels_probe job in the interpreter that will serve."""
        return cls([python, str(PROBES / "__main__.py")], job, env, traps)

    @classmethod
    def of_module(cls, module: str, job: Mapping[str, Any], env: Mapping[str, str]) -> "Child":
        """Runs one of the doctor's own modules, where a hang or a crash cannot reach the doctor."""
        # Isolated in a bundle, where PYTHONPATH and PYTHONHOME are meant for the target.
        python = [sys.executable, *["-I"] * sys.flags.isolated, *["-B"] * sys.flags.dont_write_bytecode]
        return cls([*python, str(PROBES.parent) if is_node_agent() else "-m", module], job, env)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._kill()
        if self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
        if self._afterwards:
            self._afterwards()

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    @property
    def elapsed(self) -> float:
        """Gives the seconds since the job was sent."""
        return time.monotonic() - self._started

    def processes(self) -> list[psutil.Process]:
        """Lists the child and those of its descendants that still run."""
        self._note_descendants()
        running = [process for process in self._descendants if process.is_running()]
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                running.append(psutil.Process(self._process.pid))
        return running

    def send(self, job: Mapping[str, Any]) -> None:
        """Starts another job. A thread writes it, because a child that never reads must not block the doctor."""
        self._started = time.monotonic()
        threading.Thread(target=self._write, args=(json.dumps(job).encode() + b"\n",), daemon=True).start()

    def events(self, timeout: float) -> Iterator[Event]:
        """Yields events until the job ends, the child exits, or `timeout` seconds have passed since the job's start."""
        return filter(None, self.ticks(timeout))

    def ticks(self, timeout: float) -> Iterator[Event]:
        """Yields what `events` does, and an empty event whenever the child has been quiet for a moment."""
        self.timed_out = False
        while self.elapsed < timeout or not self._events.empty():
            try:
                event = self._events.get(timeout=TICK_SECONDS)
            except queue.Empty:
                self._note_descendants()
                event = {}
            if event is None:
                return
            yield event
            if event.get("event") in ("done", "exception", "trapped"):
                return
        self.timed_out = True

    def dump_stacks(self) -> None:
        """Makes a stuck child write its Python stack to its log, which ends it."""
        if sys.platform != "win32":
            self._note_leftovers()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGABRT)
            self._threads[1].join(timeout=2)

    def finish(self) -> None:
        """Ends it, and waits for the last lines of its log."""
        self._kill()
        for thread in self._threads:
            thread.join(timeout=1)

    def _kill(self) -> None:
        self._note_leftovers()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # A process that is stuck inside a driver call ignores even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=3)
        self._leftovers.remove()

    def _note_leftovers(self) -> None:
        self._leftovers.note([process.pid for process in self.processes()])

    def _note_descendants(self) -> None:
        """Remembers descendants as they appear: one in its own session is lost from sight when its parent dies."""
        if self._process.returncode is None and _may_have_children(self._process.pid):
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(self._process.pid).children(recursive=True))

    def _write(self, line: bytes) -> None:
        # The pipe stays open: the child takes its closing as the sign that the doctor is gone.
        if stdin := self._process.stdin:
            with contextlib.suppress(OSError, ValueError):
                stdin.write(line)
                stdin.flush()

    def _await_trap(self, pipe: int) -> None:
        with open(pipe, "rb", buffering=0) as stream:
            if record := stream.read(4096):
                self._events.put({"event": "trapped", "record": record})

    def _await_exit(self) -> None:
        self._process.wait()
        for thread in self._threads:
            thread.join(timeout=1)  # an orphan may hold the pipe open
        self._events.put(None)

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            while raw := stream.readline(LINE_BYTES):
                text, marked, event = raw.decode(errors="replace").rstrip().partition(MARKER)
                if text:
                    self.log.append(text.rpartition("\r")[2])
                if marked:
                    with contextlib.suppress(ValueError):  # cut short by the child's death
                        self._events.put(json.loads(event))


def _may_have_children(pid: int) -> bool:
    """Tells whether a process may have children. Linux can say no at once, where psutil would read every process."""
    try:
        return any((thread / "children").read_bytes() for thread in Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return True


def _with_absolute_paths(env: dict[str, str]) -> dict[str, str]:
    """Makes relative paths in variables absolute, since the child starts in another folder."""
    for name in PATH_LISTS:
        if env.get(name):
            entries = env[name].split(os.pathsep)
            env[name] = os.pathsep.join(e if e[:1] in ("", "~", "$") else os.path.abspath(e) for e in entries)
    return env
