"""The real engine: started on a free loopback port, questioned, and torn down. Or one that is already running."""

import contextlib
import io
import os
import re
import time
from typing import Any

import psutil
from msgspec.structs import replace

from doctor.diagnosis.exceptions import UNKNOWN_FIX, from_chain
from doctor.diagnosis.log import read_log
from doctor.diagnosis.signatures import recognise
from doctor.errors import UsageError
from doctor.facts import Facts, Failure, Fix, Request, Warmup
from doctor.launch.flags import flag_table, uses
from doctor.launch.spelling import server_arguments, with_changes
from doctor.observe.machine.ram import oom_kills
from doctor.observe.programs import find_program
from doctor.probing import deaths
from doctor.probing.client import Client, ServerError
from doctor.probing.peers import free_port
from doctor.probing.questions import question
from doctor.probing.warmup_terms import ONLY_SHORT, asked_length, not_run
from doctor.process import Child
from doctor.progress import Progress
from doctor.target import Target

ANSWER_SECONDS = 120.0
DYING_SECONDS = 3.0
KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "API_KEY")
# They change how the server is reached, and nothing that it computes.
TRANSPORT = re.compile(r"--(uds|ssl-.*|api-prefix|api-key-file|root-path|ngrok.*)")


def question_running_server(request: Request, target: Target, progress: Progress) -> Warmup:
    assert request.url
    key = target.env.get(request.api_key_env, "").strip() if request.api_key_env else None
    if request.api_key_env and not (key and key.isascii() and key.isprintable()):
        raise UsageError("--api-key-env takes the name of a variable that holds the key, and that one holds none.")
    with contextlib.closing(Client(request.url, key, target.env, request.timeout or ANSWER_SECONDS)) as client:
        return _question_running(client, request, progress)


def _question_running(client: Client, request: Request, progress: Progress) -> Warmup:
    try:
        listed = client.models()
    except ServerError as error:
        return _unreachable(error)
    client.model = request.model_id or next(iter(listed), None)
    if listed and client.model not in listed:
        summary = f"The server has no model called {client.model}. It lists {', '.join(listed[:8])}"
        return not_run(summary, "Name one of those with --model-id.")
    try:
        length = request.max_input_tokens or request.max_total_tokens
        return question(client, client.model or "The server", request.repeat, length, 0, progress)
    except ServerError as error:
        # Before its first answer, a gateway's error may only mean that it is still loading.
        broke_off = client.form is not None and (error.status or 500) >= 500
        is_its_fault = broke_off or error.status in (None, 500, 424) or recognise(str(error))
        return Warmup(failure=_bad_answer(error)) if is_its_fault else _unreachable(error)


def _unreachable(error: ServerError) -> Warmup:
    if error.status in (401, 403):
        return not_run(f"The server refused the credentials ({error})", "Name the key's variable with --api-key-env.")
    return not_run(f"The server could not be asked: {error}", "Check --url, and that the server has finished loading.")


def _bad_answer(error: ServerError) -> Failure:
    if found := recognise(str(error)):
        return found.failure(str(error))
    fix = Fix("Read the server's log with `llmdoctor explain`.")
    return Failure(cause="warmup.run", summary=f"The server failed on a prompt: {error}", fix=fix)


def start_and_question(facts: Facts, target: Target, timeout: float, progress: Progress) -> Warmup:
    request, launch, engine = facts.request, facts.request.launch, facts.plan.engine
    if launch and launch.model:
        return not_run(f"{engine} was not started on a stand-in model", "Pass --depth probe, or leave out --model-id.")
    if facts.plan.spans_machines:
        return not_run("A deploy across several machines was not started", "Pass --depth probe, or use --url.")
    port = free_port()
    if (command := _command(facts, target, port)) is None:
        return not_run(f"The program that starts {engine} was not found", "Put it on PATH, or give its path after --.")
    folder = os.path.abspath((launch and launch.folder) or os.curdir)
    job = {"command": command, "folder": folder, "env": {**target.env, "PYTHONUNBUFFERED": "1"}}
    progress.step(f"starting {engine}")
    patience = request.timeout or max(timeout / 2, ANSWER_SECONDS)
    client = Client(f"http://127.0.0.1:{port}", _key(command, request, target), target.env, patience)
    with Child.of_module("doctor.probing.supervisor", job, target.env) as child, contextlib.closing(client):
        server = _Server(child, engine, timeout)
        if failure := server.await_ready(client):
            return Warmup(failure=failure)
        ready = round(time.monotonic() - server.started, 2)
        try:
            # transformers lists its whole cache. The others list what they serve, perhaps under another name.
            client.model = request.model_id if engine == "transformers" else next(iter(client.models()), None)
            vocabulary, length = facts.shape.vocab if facts.shape else 0, asked_length(facts)
            warmup = question(client, engine, request.repeat, length, vocabulary, progress)
        except ServerError as error:
            return _unreachable(error) if error.status in (401, 403) else Warmup(failure=server.after(error))
        peak = server.resident_bytes() if facts.plan.device == "cpu" else None
    notes = (*warmup.not_checked, *([] if length else [ONLY_SHORT]))
    return replace(warmup, load_seconds=ready, peak_memory_bytes=peak, not_checked=notes)


def _command(facts: Facts, target: Target, port: int) -> list[str] | None:
    request, python = facts.request, facts.stack.python
    flags = flag_table(request.engine)
    first, *rest = request.launch.program if request.launch and request.launch.program else flags.command.split()
    is_python = os.path.basename(first).startswith("python")
    program = python if is_python else find_program(first, request, target, python or request.python)
    arguments = [
        word
        for use in uses(server_arguments(request), flags)
        if not TRANSPORT.fullmatch(use.flag)
        for word in use.words
    ]
    implied = {} if request.launch else facts.plan.implied
    return (
        [program, *rest, *with_changes(request, arguments, implied | {"host": "127.0.0.1", "port": port})]
        if program
        else None
    )


def _key(command: list[str], request: Request, target: Target) -> str | None:
    given = [
        use.values[0] for use in uses(command, flag_table(request.engine)) if use.flag == "--api-key" and use.values
    ]
    keys = [*given, *(target.env.get(name) for name in (request.api_key_env or "", *KEY_VARIABLES))]
    return next((key.split(",")[0] for key in keys if key), None)


class _Server:
    def __init__(self, child: Child, engine: str, timeout: float) -> None:
        self._child, self._engine, self._timeout = child, engine, timeout
        self.started, self._kills_before = time.monotonic(), oom_kills()
        self._pid: int | None = None

    def await_ready(self, client: Client) -> Failure | None:
        doing = f"starting {self._engine}"
        for event in self._child.ticks(self._timeout):
            self._pid = event.get("pid", self._pid)
            if "returncode" in event or "chain" in event:
                return self._death(event, doing)
            if client.is_ready():
                return None
        # One worker's death often leaves the others waiting for it.
        return self._from_log() or deaths.hang(list(self._child.log), doing, "warmup.run", self._timeout)

    def after(self, error: ServerError) -> Failure:
        """A dying server first drops the connection, and only then says why."""
        for event in self._child.events(time.monotonic() - self.started + DYING_SECONDS):
            if "returncode" in event:
                return self._death(event, f"{self._engine} was answering")
        return self._from_log() or _bad_answer(error)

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
