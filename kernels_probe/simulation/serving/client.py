"""Waits for the server's /health, and sends it its first request."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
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
TURNED_AWAY = (401, 403, 404)  # by the user's own middleware
OTHER_TASK = re.compile(r"model does not support|--is-embedding")  # older servers keep the routes of every task
MESSAGE = re.compile(r'"(?:message|detail)": ?"((?:[^"\\]|\\.)*)"')
SHOWN_LENGTH = 200


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def is_success(self) -> bool:
        return self.status == http.HTTPStatus.OK

    @property
    def is_served(self) -> bool:
        return self.status not in (*NOT_SERVED, *TURNED_AWAY) and not OTHER_TASK.search(self.text)

    @property
    def words(self) -> str:
        message = MESSAGE.search(self.text)
        return f"{self.status}: {' '.join((message[1] if message else self.text).split())[:SHOWN_LENGTH]}"


def ask(server_process: int, requests: Sequence[tuple[str, dict[str, Any]]]) -> NoReturn:
    """Tries the requests, each a route and a body, until one is answered. Chats are tried first."""
    health = _wait_for_health(server_process)
    journal.enter("request")
    if health.status in TURNED_AWAY:
        journal.gap(f"The server was sent no request, because /health answers {health.status}.")
        raise Started
    model = _served_model()
    chat = _first_success([each for each in requests if "messages" in each[1]], model)
    if not chat.is_success:
        _refuse_for_template(chat)
    reply = chat if chat.is_success else _first_success([each for each in requests if "messages" not in each[1]], model)
    _note_replies(chat, reply)
    raise Started


def _first_success(requests: Sequence[tuple[str, dict[str, Any]]], model: dict[str, str]) -> Reply:
    """Returns the first success, or else the first error of a route that is served."""
    replies = []
    for route, body in requests:
        replies.append(_post(route, body | model))
        if replies[-1].is_success:
            return replies[-1]
    return next((reply for reply in replies if reply.is_served), Reply(http.HTTPStatus.NOT_FOUND, ""))


def _wait_for_health(server_process: int) -> Reply:
    while True:
        with contextlib.suppress(OSError, http.client.HTTPException):
            health = _call("GET", "/health")
            if health.is_success or health.status in TURNED_AWAY:
                return health
        ended, status = os.waitpid(server_process, os.WNOHANG)
        if ended:
            raise CannotTell(f"The engine {processes.how_it_died(status)}.")
        time.sleep(POLL_SECONDS)


def _served_model() -> dict[str, str]:
    """Returns the field that names the model in a request, and notes its context."""
    reply = _call("GET", "/v1/models")
    if not reply.is_success:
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
    if not file.exists():
        return
    error = json.loads(file.read_text())
    if json.dumps(error["message"], ensure_ascii=False)[1:-1] in reply.text:
        journal.send("end", outcome="refused", error=error, stage="request")
        os._exit(0)


def _note_replies(chat: Reply, last: Reply) -> None:
    journal.note(replied=last.is_success)
    if last.is_success and chat.status >= http.HTTPStatus.INTERNAL_SERVER_ERROR and chat.is_served:
        journal.gap(f"A chat, unlike plain text, was answered with {chat.words}")
    elif not last.is_served:
        journal.gap("The server has none of the routes that a dry run asks.")
    elif last.status >= http.HTTPStatus.INTERNAL_SERVER_ERROR:  # it may have tripped over a made-up output
        journal.gap(f"The first request was answered with {last.words}")
    elif not last.is_success:
        journal.note(request_error=f"It answered with {last.words}")
