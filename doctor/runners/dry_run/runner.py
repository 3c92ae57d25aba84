"""Asks the installed engine, in a child that imports it once and answers for one request after another."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from doctor.diagnosis.refusals import EngineError, failure_of
from doctor.engines.engine import Startup
from doctor.engines.registry import command_builder_for, engine_named
from doctor.facts import Facts
from doctor.facts.dry_run import DryRun, DryRunKey
from doctor.facts.request import Companion
from doctor.models.source import AccessError
from doctor.process import Child
from doctor.progress import Progress
from doctor.runners.containers import CannotRun, ContainerRunner, container_runner_for
from doctor.runners.dry_run.compiled import CompiledKernels
from doctor.runners.dry_run.false_refusals import without_false_refusal
from doctor.runners.dry_run.jobs import Job, job_for
from doctor.runners.dry_run.key import key_of
from doctor.runners.dry_run.obstacles import obstacles
from doctor.runners.dry_run.staging import stage_copies, stage_hub_files
from doctor.runners.mounts import Mount, uses_hosts_hub
from doctor.runners.worker import DEFAULT_SECONDS, QUIET
from doctor.target import Target

# The child watches each of its own runs: the first, one without each short cut and part, and a control.
RUNS_IN_A_JOB = 7
GRACE_SECONDS = 10


def read_answer(answer: Mapping[str, Any], key: DryRunKey) -> DryRun:
    failure = None
    if answer["outcome"] == "refused":
        failure = failure_of(msgspec.convert(answer["error"], EngineError), answer["stage"], key.engine)
    return msgspec.convert({**answer, "terms": key, "failure": failure}, DryRun)


class DryRunner(contextlib.ExitStack):
    """Use it in a `with` block, whose end kills the child and removes all that it wrote."""

    def __init__(self, target: Target, progress: Progress) -> None:
        super().__init__()
        self._target, self._progress = target, progress
        self._child: Child | None = None
        self._inside: ContainerRunner | None = None
        self._kernels: CompiledKernels | None = None
        self._has_answered = False
        self._scratch: Path | None = None
        self._copies: dict[tuple[Companion, ...], Any] = {}  # a try may leave an adapter or a draft out

    def ask(self, facts: Facts) -> DryRun:
        """`facts.plan` must be the rules' own. All requests must be for one model and one environment."""
        key, startup = key_of(facts), engine_named(facts.request.engine).startup
        if reason := next(obstacles(facts), None):
            return DryRun(key=key, outcome="unknown", reason=reason)
        assert startup is not None
        try:
            self._inside = self._inside or container_runner_for(facts, self._target)
            scratch = self._scratch or self._stage(facts, startup)
            copies = self._copies_for(facts, scratch) if startup.module else None
        except CannotRun as trouble:
            return DryRun(key=key, outcome="unknown", reason=str(trouble))
        except (AccessError, OSError) as error:
            detail = error.problem.detail if isinstance(error, AccessError) else error
            return DryRun(key=key, outcome="unknown", reason=f"The model's files could not be laid out: {detail}")
        patience = facts.request.timeout or DEFAULT_SECONDS
        job = job_for(facts, key, startup, scratch) | {"patience": patience, "copies": copies}
        job |= {"server_variables": command_builder_for(facts.request).server_variables(facts.plan.implied)}
        job |= {"folder": self._inside.folder} if self._inside else {}
        kernels = self._kernels = self._kernels or CompiledKernels(facts)
        child = self._send(job | {"compiled": kernels.shared_bytes}, facts, startup)
        run = self._answer(child, key, kernels, RUNS_IN_A_JOB * patience + GRACE_SECONDS)
        return without_false_refusal(run, facts)

    def _stage(self, facts: Facts, startup: Startup) -> Path:
        self._progress.step("fetching the model's small files for a dry run")
        folder = tempfile.TemporaryDirectory(prefix="llmdoctor-", ignore_cleanup_errors=True)
        scratch = Path(self.enter_context(folder))
        if not startup.module:
            cache = stage_hub_files(facts, startup, self._target, scratch)
            staged = {"HF_HUB_CACHE": str(cache), "TRANSFORMERS_CACHE": None}
            self._target = self._target.with_variables(staged)
            if self._inside:
                mounts = [Mount.in_place(str(startup.driver)), Mount.in_place(scratch, is_writable=True)]
                variables = {**QUIET, **(staged if uses_hosts_hub(facts) else {}), "NVIDIA_VISIBLE_DEVICES": "void"}
                self._inside = self._inside.given("--network=none", mounts=mounts, env=variables)
        self._scratch = scratch
        return scratch

    def _copies_for(self, facts: Facts, scratch: Path) -> Any:
        companions = facts.request.companions
        if companions not in self._copies:
            folder = scratch / f"copies-{len(self._copies)}"
            self._copies[companions] = stage_copies(facts, self._target, folder)
        return self._copies[companions]

    def _send(self, job: Job, facts: Facts, startup: Startup) -> Child:
        if self._child:
            self._child.send(job)
            return self._child
        env = {**self._target.env, **QUIET}
        if self._inside:
            self._child = self.enter_context(self._inside.probe(facts.stack.python, job))
        elif startup.module:
            self._child = self.enter_context(Child.of_module(startup.module, job, env))
        else:
            self._child = self.enter_context(Child.in_target(facts.stack.python, job, env))
        return self._child

    def _answer(self, child: Child, key: DryRunKey, kernels: CompiledKernels, timeout: float) -> DryRun:
        run, crash = None, None
        for event in child.events(timeout):
            if event["event"] == "step" and not self._has_answered:  # later runs are tries, with a line each
                self._progress.step(f"dry run: {event['text']}")
            elif event["event"] == "answer":
                kernels.add(event.pop("compiled", {}))
                run = read_answer(event, key)
            elif event["event"] == "exception":
                crash = "{type}: {message}".format(**event["chain"][0])
        if run:
            self._has_answered = True
            return run
        how = "hung" if child.timed_out else f"broke off ({crash or f'status {child.returncode}'})"
        child.close()
        self._child = None
        return DryRun(key=key, outcome="unknown", reason=f"The dry run itself {how}.")
