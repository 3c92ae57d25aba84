"""Waits for the server's /health, and sends it its first request."""

from __future__ import annotations

import http.client
import json
import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from kernels_probe.simulation import journal, processes
from kernels_probe.simulation.journal import CannotTell, Started
from kernels_probe.simulation.serving import front_end

POLL_SECONDS = 0.02
REPLY_SECONDS = 90
NOT_SERVED = (404, 405, 501)
SHOWN_LENGTH = 200


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def words(self) -> str:
        return " ".join(self.text.split())[:SHOWN_LENGTH]


def ask(server_process: int, requests: Sequence[tuple[str, dict[str, Any]]]) -> NoReturn:
    """Tries the requests, each a route and a body, until one is answered. Those for a chat come first."""
    _wait_until_healthy(server_process)
    journal.enter("request")
    model = _served_model()
    chats = [_post(route, body | model) for route, body in requests[:1]]
    for route, body in requests[1:]:
        if chats[-1].status == http.HTTPStatus.OK:
            break
        if "messages" not in body:
            _refuse_for_template(chats[0])
        chats.append(_post(route, body | model))
    _note_replies(chats)
    raise Started


def _wait_until_healthy(server_process: int) -> None:
    while not _is_healthy():
        ended, status = os.waitpid(server_process, os.WNOHANG)
        if ended:
            raise CannotTell(f"The engine {processes.how_it_died(status)}.")
        time.sleep(POLL_SECONDS)


def _is_healthy() -> bool:
    try:
        return _call("GET", "/health").status == http.HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False


def _served_model() -> dict[str, str]:
    """Returns the field that names the model in a request, and notes its context."""
    reply = _call("GET", "/v1/models")
    if reply.status != http.HTTPStatus.OK:
        return {}
    model = json.loads(reply.text)["data"][0]
    if model.get("max_model_len"):
        journal.note(max_model_len=model["max_model_len"])
    return {"model": model["id"]}


def _post(route: str, body: dict[str, Any]) -> Reply:
    try:
        return _call("POST", route, json.dumps(body))
    except (OSError, http.client.HTTPException) as error:
        raise CannotTell(f"No reply came from {route} ({type(error).__name__}).") from None


def _call(method: str, route: str, body: str | None = None) -> Reply:
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(REPLY_SECONDS)
        connection.sock.connect(front_end.HTTP)
        connection.request(method, route, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return Reply(response.status, response.read().decode(errors="replace"))


def _refuse_for_template(reply: Reply) -> None:
    """Ends the run if the chat template is why every chat was refused. A model with no template serves plain text."""
    file = front_end.template_error_file()
    if not file.exists() or reply.status in NOT_SERVED:
        return
    error = json.loads(file.read_text())
    if json.dumps(error["message"], ensure_ascii=False)[1:-1] in reply.text:
        journal.send("end", outcome="refused", error=error, stage="request")
        os._exit(0)


def _note_replies(replies: list[Reply]) -> None:
    if replies[-1].status == http.HTTPStatus.OK:
        journal.note(replied=True)
        return
    served = [reply for reply in replies if reply.status not in NOT_SERVED]
    said = f" It said: {served[-1].words}" if served else ""
    journal.gap(f"The server answered none of the dry run's requests.{said}")
