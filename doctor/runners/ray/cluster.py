"""The user's Ray cluster, reached through a child process in the user's own interpreter."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from doctor.facts import Fact
from doctor.process import Child, Event
from doctor.runners.ray.bundle import write_bundle
from doctor.runners.worker import QUIET

JOIN_SECONDS = 60.0
LEAVE_SECONDS = 10.0
MARGIN_SECONDS = 10.0  # for the child to report that its own time limit has passed
LAST_LINES = 3


class Unreachable(Exception):
    """The cluster could not be reached. Its arguments are the messages, each on one line."""

    def __init__(self, *said: str) -> None:
        super().__init__(*(" ".join(text.split()) for text in said))


class RayNode(Fact, frozen=True):
    id: str
    address: str
    is_alive: bool
    is_own: bool  # the doctor runs on it
    gpus: int
    free_gpus: int


class Reply(Fact, frozen=True):
    """A node's answer, or else what is known of why there is none. One field is set."""

    answer: dict[str, Any] | None = None
    death: tuple[str, ...] | None = None  # of Ray's worker, or of its node
    crash: tuple[str, ...] | None = None  # of the doctor there
    hang: tuple[str, ...] | None = None


class RayCluster:
    """A connection, for a `with` block. If the doctor is killed, Ray ends the node agents and their children."""

    def __init__(self, python: str, address: str, env: Mapping[str, str], timeout: float | None) -> None:
        self._seconds = timeout or JOIN_SECONDS
        self._child = Child.in_target(
            python, {"job": "ray.driver", "step": "join", "address": address}, {**env, **QUIET}
        )
        self._is_idle = False

    def __enter__(self) -> "RayCluster":
        return self

    def __exit__(self, *_: object) -> None:
        with self._child:
            if self._is_idle:
                self._child.send({"job": "ray.driver", "step": "leave"})
                list(self._child.events(LEAVE_SECONDS))

    def nodes(self) -> list[RayNode]:
        return [msgspec.convert(event, RayNode) for event in self._events(self._seconds)]

    def visit(self, nodes: Sequence[str], module: str) -> None:
        """Starts one of the doctor's modules on each of these nodes, to take the jobs of `ask`."""
        with tempfile.TemporaryDirectory(prefix="llmdoctor-") as folder:
            bundle = Path(folder, "bundle.zip")
            write_bundle(bundle)
            step = {"step": "start_agents", "bundle": str(bundle), "nodes": nodes, "module": module}
            self._child.send({"job": "ray.driver", **step})
            list(self._events(self._seconds))

    def ask(self, jobs: Mapping[str, Any], seconds: float, is_collective: bool = False) -> dict[str, Reply]:
        """Runs the nodes' jobs side by side. Where one rank of a collective fails, the others may get no reply."""
        step = {"step": "ask", "jobs": msgspec.to_builtins(jobs), "seconds": seconds, "is_collective": is_collective}
        self._child.send({"job": "ray.driver", **step})
        return {event["node"]: msgspec.convert(event, Reply) for event in self._events(seconds + MARGIN_SECONDS)}

    def _events(self, seconds: float) -> Iterator[Event]:
        self._is_idle = False
        for event in self._child.events(seconds):
            if event["event"] == "done":
                self._is_idle = True
                return
            if event["event"] == "exception":
                raise Unreachable(*("{type}: {message}".format(**link) for link in event["chain"][:1]))
            yield event
        ending = f"There was no answer in {seconds:g} s." if self._child.timed_out else "Ray's client ended."
        raise Unreachable(ending, *list(self._child.log)[-LAST_LINES:])
