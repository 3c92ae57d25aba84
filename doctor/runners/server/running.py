"""A server that is already running, which is judged by its answers alone."""

import contextlib

from doctor.diagnosis.signatures import recognise
from doctor.errors import UsageError
from doctor.facts import Fix, Request
from doctor.facts.runs import Failure, Warmup
from doctor.progress import Progress
from doctor.runners.server.client import Client, ServerError
from doctor.runners.server.questions import question
from doctor.runners.warmup_job import not_run
from doctor.target import Target

ANSWER_SECONDS = 120.0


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
        return unreachable(error)
    client.model = request.model_id or next(iter(listed), None)
    if listed and client.model not in listed:
        summary = f"The server has no model called {client.model}. It lists {', '.join(listed[:8])}"
        return not_run(summary, "Name one of those with --model-id.")
    try:
        length = request.max_input_tokens or request.max_total_tokens
        return question(client, client.model or "The server", request, request.max_total_tokens, length, progress)
    except ServerError as error:
        return Warmup(failure=bad_answer(error)) if _is_its_fault(error, client) else unreachable(error)


def _is_its_fault(error: ServerError, client: Client) -> bool:
    """Tells a server's fault. Before its first answer, a gateway's error may only mean that it is still loading."""
    has_answered = client.form is not None
    broke_off = has_answered and error.status not in (401, 403, 429)
    return broke_off or error.status is None or error.is_crash or recognise(str(error)) is not None


def unreachable(error: ServerError) -> Warmup:
    if error.status in (401, 403):
        return not_run(f"The server refused the credentials ({error})", "Name the key's variable with --api-key-env.")
    if error.is_missing_route:
        summary = f"The server has no route that the doctor can ask ({error})"
        return not_run(summary, "Check the server's address, or pass --depth probe.")
    return not_run(f"The server could not be asked: {error}", "Check --url, and that the server has finished loading.")


def bad_answer(error: ServerError) -> Failure:
    if found := recognise(str(error)):
        return found.failure(str(error))
    fix = Fix("Read the server's log with `llmdoctor explain`.")
    return Failure(cause="warmup.run", summary=f"The server failed on a prompt: {error}", fix=fix)
