"""The real engine: started on a free loopback port, questioned, and torn down."""

import contextlib
import dataclasses
import io
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from doctor.diagnosis.exceptions import UNKNOWN_FIX, from_chain
from doctor.diagnosis.log import read_log
from doctor.engines.engine import Loaded, NotLoaded, PrivateServer
from doctor.engines.registry import engine_named
from doctor.facts import Facts, Fix
from doctor.facts.request import Launch
from doctor.facts.runs import Failure, Warmup
from doctor.hub_settings import hub_settings
from doctor.machines.local.ram import oom_kills
from doctor.process import Child
from doctor.progress import Progress
from doctor.runners import deaths
from doctor.runners.containers import ContainerRunner
from doctor.runners.mounts import Mount, uses_hosts_hub
from doctor.runners.private_places import ScratchResources
from doctor.runners.server.client import Client, ServerError
from doctor.runners.server.command import flag_without_prompts, server_command, server_key, server_variables
from doctor.runners.server.questions import question
from doctor.runners.server.running import ANSWER_SECONDS, bad_answer, unreachable
from doctor.runners.time_limits import Container, Wait
from doctor.runners.warmup_job import ONLY_SHORT, asked_length, not_run
from doctor.target import Target

DYING_SECONDS = 3.0


def start_and_question(
    facts: Facts, target: Target, timeout: float, progress: Progress, inside: ContainerRunner | None = None
) -> Warmup:
    launch, engine = facts.request.launch or Launch(), facts.plan.engine
    if launch.model:
        return not_run(f"{engine} was not started on a stand-in model", "Pass --depth probe, or leave out --model-id.")
    if facts.plan.spans_machines:
        return not_run("A deploy across several machines was not started", "Pass --depth probe, or use --url.")
    if flag := flag_without_prompts(facts):
        fix = "Pass --depth probe, or ask the whole deploy with --url."
        return not_run(f"With {flag}, {engine} answers no prompt by itself, so it was not started", fix)
    with ScratchResources() as places:
        return _start(facts if inside else _with_whole_path(facts), target, places, timeout, progress, inside)


def _with_whole_path(facts: Facts) -> Facts:
    """Makes the model's path absolute, since a command that the doctor builds starts in a folder of its own."""
    request = facts.request
    if request.launch or not request.model_id or not os.path.exists(path := os.path.expanduser(request.model_id)):
        return facts
    return replace(facts, request=replace(request, model_id=os.path.abspath(path)))


def _start(
    facts: Facts,
    target: Target,
    places: ScratchResources,
    timeout: float,
    progress: Progress,
    inside: ContainerRunner | None,
) -> Warmup:
    request, launch, engine, port = facts.request, facts.request.launch or Launch(), facts.plan.engine, places.port()
    if (command := server_command(facts, target, port, places)) is None:
        return not_run(f"The program that starts {engine} was not found", "Put it on PATH, or give its path after --.")
    if inside:
        run = _in_container(command, facts, target, inside, port, places)
        job = {"command": run, "folder": "/", "env": dict(target.env), "is_container": True}
    else:
        # `python -m` and ggml load code from the working folder, which only the caller's own command may ask for.
        folder = os.path.abspath(launch.folder or os.curdir) if request.launch else places.folder()
        job = {"command": command, "folder": folder, "env": server_variables(facts, target.env, port, places)}
    progress.step(f"starting {engine}")
    patience = request.timeout or max(timeout / 2, ANSWER_SECONDS)
    client = Client(f"http://127.0.0.1:{port}", server_key(command, request, target), target.env, patience)

    def load() -> Loaded | None:
        return engine_named(engine).load(_private_server(client, places, timeout, progress), request, target)

    with Child.of_module("doctor.runners.server.supervisor", job, target.env) as child, contextlib.closing(client):
        container = Container(run, target.env) if inside else None
        wait = Wait(child, timeout, extends=not request.timeout, container=container)
        return _question_when_ready(_Server(child, engine, wait), client, facts, load, progress)


def _private_server(client: Client, places: ScratchResources, timeout: float, progress: Progress) -> PrivateServer:
    def call(path: str, body: Mapping[str, Any] | None) -> Any:
        return client.call(path, {"json": body} if body else None, timeout)

    def fetch(path: str, body: Mapping[str, Any]) -> Any:
        progress.step("downloading the weights")
        try:
            return call(path, body)
        except ServerError as error:
            raise NotLoaded(f"The weights could not be downloaded ({error})", "Check the network.") from error

    return PrivateServer(folder=Path(places.folder()), call=call, fetch=fetch)


def _in_container(
    command: list[str], facts: Facts, target: Target, inside: ContainerRunner, port: int, places: ScratchResources
) -> list[str]:
    """Builds the container's command. It shares the host's loopback, and may fill the Hub's cache."""
    if before_start := engine_named(facts.plan.engine).installation.before_start:
        command = ["sh", "-c", f'{before_start}; exec "$@"', "sh", *command]
    writable = [places.folder(), *([str(hub_settings(target).cache)] if uses_hosts_hub(facts) else [])]
    serving = dataclasses.replace(inside, env=server_variables(facts, inside.env, port, places))
    serving = serving.given("--network=host", mounts=[Mount.in_place(each, is_writable=True) for each in writable])
    return places.enter_context(serving.command(command))


def _question_when_ready(
    server: "_Server", client: Client, facts: Facts, load: Callable[[], Loaded | None], progress: Progress
) -> Warmup:
    if failure := server.await_ready(client):
        return Warmup(failure=failure)
    try:
        loaded = load()
    except NotLoaded as trouble:
        return not_run(str(trouble), trouble.fix)
    except ServerError as error:
        return Warmup(failure=server.after(error))
    ready = round(time.monotonic() - server.started, 2)
    try:
        warmup = _question_loaded(client, facts, loaded, progress)
    except ServerError as error:
        was_not_asked = error.status in (401, 403) or (error.is_missing_route and client.form is None)
        return unreachable(error) if was_not_asked else Warmup(failure=server.after(error))
    peak = server.resident_bytes() if facts.plan.device == "cpu" and not facts.request.image else None
    return replace(warmup, load_seconds=ready, peak_memory_bytes=peak)


def _question_loaded(client: Client, facts: Facts, loaded: Loaded | None, progress: Progress) -> Warmup:
    request, engine, length = facts.request, engine_named(facts.plan.engine), asked_length(facts)
    if loaded:
        client.model = loaded.name
    else:
        client.model = next(iter(client.models()), None) if engine.serving.lists_own_model else request.model_id
    warmup = question(client, engine.name, request, facts.plan.max_total_tokens or None, length, progress)
    assert warmup.served
    notes = [ONLY_SHORT] if warmup.served.task != "transcription" and not length else []
    served = replace(warmup.served, gpu_share=loaded.gpu_share if loaded else None)
    return replace(warmup, served=served, not_checked=(*warmup.not_checked, *notes))


class _Server:
    def __init__(self, child: Child, engine: str, wait: Wait) -> None:
        self._child, self._engine, self._wait = child, engine, wait
        self.started, self._kills_before = time.monotonic(), oom_kills()
        self._pid: int | None = None

    def await_ready(self, client: Client) -> Failure | None:
        doing = f"starting {self._engine}"
        for event in self._wait.ticks():
            self._pid = event.get("pid", self._pid)
            if "returncode" in event or "chain" in event:
                return self._death(event, doing)
            if client.is_ready(engine_named(self._engine).serving.health_path):
                return None
        # One worker's death often leaves the others waiting for it.
        death = None if self._wait.was_working else self._from_log()
        return death or self._wait.failure(doing, "warmup.run")

    def after(self, error: ServerError) -> Failure:
        """Gives the cause of a failed request. A dying server first drops the connection, and only then says why."""
        for event in self._child.events(time.monotonic() - self.started + DYING_SECONDS):
            if "returncode" in event:
                return self._death(event, f"{self._engine} was answering")
        return self._from_log() or bad_answer(error)

    def _death(self, event: dict[str, Any], doing: str) -> Failure:
        if "chain" in event:
            return from_chain(event["chain"], doing, "warmup.run")
        self._child.finish()
        oom_killed = None if self._kills_before is None else oom_kills() != self._kills_before
        death = deaths.death(event["returncode"], list(self._child.log), doing, "warmup.run", oom_killed)
        if deaths.signal_name(event["returncode"]) in ("SIGILL", "SIGBUS", "SIGKILL"):
            return death
        return self._from_log(death.summary) or replace(death, fix=Fix("Start from the last lines of its log."))

    def _from_log(self, *evidence: str) -> Failure | None:
        reading = read_log(io.StringIO("\n".join(self._child.log) + "\n", newline=""))
        seen_through = [f"It reported this as: {outer}" for outer in reading.misleading[:1]]
        if reading.outcome == "cause" and reading.failure:
            return replace(reading.failure, evidence=(*reading.failure.evidence, *seen_through, *evidence))
        if reading.innermost:
            return Failure(
                cause="warmup.run", summary=reading.innermost, evidence=(*seen_through, *evidence), fix=UNKNOWN_FIX
            )
        return None

    def resident_bytes(self) -> int | None:
        with contextlib.suppress(psutil.Error):
            if self._pid:
                root = psutil.Process(self._pid)
                return sum(each.memory_info().rss for each in (root, *root.children(recursive=True)))
        return None
