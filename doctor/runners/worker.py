"""One process in the target interpreter that takes job after job, and is replaced when one goes wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from doctor.diagnosis.exceptions import from_chain
from doctor.facts.plan import Plan
from doctor.facts.runs import Failure, KernelResult
from doctor.machines.local.ram import oom_kills
from doctor.process import Child
from doctor.progress import Progress
from doctor.runners import deaths
from doctor.runners.containers import ContainerRunner
from doctor.runners.crash_site import locate
from doctor.runners.time_limits import Container, Wait

DEFAULT_SECONDS = 300.0
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
QUIET = {**NO_TELEMETRY, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass
class Outcome:
    values: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None


def torch_devices(plan: Plan) -> list[str]:
    return [plan.device] if plan.device in ("cpu", "mps") else [f"cuda:{gpu.ordinal}" for gpu in plan.gpus]


class Worker:
    def __init__(
        self, python: str, env: Mapping[str, str], progress: Progress, inside: ContainerRunner | None = None
    ) -> None:
        """Prepares a worker. With `inside`, the interpreter is the image's, and `env` serves only the host's side."""
        self.inside = inside
        self._python, self.env, self._progress = python, {**env, **QUIET}, progress
        self._child: Child | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def for_another_rank(self, env: Mapping[str, str]) -> "Worker":
        inside = self.inside and self.inside.sharing_host_namespaces().given(env=env)
        return Worker(self._python, {**self.env, **env}, self._progress, inside)

    def _start(self, job: Mapping[str, Any]) -> Child:
        if self.inside:
            return self.inside.given(env=QUIET).probe(self._python, job)
        return Child.in_target(self._python, job, self.env, traps=True)

    def probe(
        self, name: str, owner: str, job: Mapping[str, Any], timeout: float, extends: bool = False
    ) -> KernelResult:
        outcome = self.run({"job": "kernels", **job}, f"running {name} on {job['device']}", timeout, owner, extends)
        return KernelResult(name=name, owner=owner, device=job["device"], failure=outcome.failure, **outcome.values)

    def run(
        self, job: Mapping[str, Any], doing: str, timeout: float, owner: str = "warmup.run", extends: bool = False
    ) -> Outcome:
        """Runs one job. The check `owner` takes a failure that no other claims. `extends` is as for a `Wait`."""
        self._progress.step(doing)
        if self._child is None:
            self._child = self._start(job)
        else:
            self._child.send(job)
        child, outcome, kills_before = self._child, Outcome(), oom_kills()
        container = Container(child.command, self.inside.runtime.host_env) if self.inside else None
        wait = Wait(child, timeout, extends=extends, container=container)
        for event in filter(None, wait.ticks()):
            kind = event["event"]
            if kind == "done":
                return outcome
            if kind == "step":
                doing = event["text"]
                self._progress.step(doing)
            elif kind == "exception":
                outcome.failure = from_chain(event["chain"], doing, owner)
            elif kind == "trapped":
                site = locate(event["record"])
                child.dump_stacks()
                outcome.failure = deaths.crash(site, list(child.log), doing, owner)
            else:
                outcome.values.update({key: value for key, value in event.items() if key != "event"})
        if child.timed_out:
            child.dump_stacks()
            outcome.failure = wait.failure(doing, owner)
        oom_killed = None if kills_before is None else oom_kills() != kills_before
        outcome.failure = outcome.failure or deaths.death(child.returncode, list(child.log), doing, owner, oom_killed)
        self.close()  # even after a mere exception: a CUDA error poisons the whole process
        return outcome
