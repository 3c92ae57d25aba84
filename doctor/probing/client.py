"""Talks to a server, and finds the form of request that it takes."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2

from doctor.probing.replies import ECHO, FORMS, Answer, Form, not_finite
from doctor.web import http_client

REPLY_LIMIT_BYTES = 20_000_000
LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerError(Exception):
    """`status` is None when there was no answer at all."""

    def __init__(self, status: int | None, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}" if status else text)
        self.status = status


class Client:
    def __init__(self, url: str, key: str | None, env: Mapping[str, str], timeout: float) -> None:
        parts = urlsplit(url)
        path = re.sub(r"/(v1(/chat)?(/completions|/models)?|generate)?/?$", "", parts.path)
        place = parts.netloc.rpartition("@")[2] if key else parts.netloc  # a key wins over a login in the address
        self._base, self._timeout = f"{parts.scheme}://{place}{path}", timeout
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = http_client({**env, "no_proxy": "*"} if parts.hostname in LOOPBACK else env, timeout)
        self.model: str | None = None
        self.form: Form | None = None

    def close(self) -> None:
        self._http.close()

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        method, patience = "GET" if body is None else "POST", timeout or self._timeout
        try:
            with self._http.stream(
                method, self._base + path, json=body, headers=self._headers, timeout=patience
            ) as reply:
                content = _limited(reply)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:  # the last for SOCKS
            raise ServerError(None, str(error) or type(error).__name__) from error
        if reply.is_error:
            raise ServerError(reply.status_code, " ".join(content[:600].decode(errors="replace").split()))
        try:
            return json.loads(content)
        except ValueError:
            return None

    def is_ready(self, health_path: str) -> bool:
        try:
            self.call(health_path, timeout=5)
        except ServerError as error:
            return error.status in (401, 403, 404)
        return True

    def models(self) -> list[str]:
        try:
            return [str(entry["id"]) for entry in self.call("/v1/models")["data"]]
        except ServerError as error:
            if error.status in (None, 401, 403):
                raise
        except (TypeError, KeyError):
            pass
        return []

    def ask(self, prompt: str, tokens: int) -> Answer:
        """The first prompt finds the form that works. Of the refusals, a crash says more than a missing route."""
        errors: list[ServerError] = []
        for form in [self.form] if self.form else FORMS:
            try:
                answer = self._ask(form, prompt, tokens)
            except ServerError as error:
                if error.status in (None, 401, 403):
                    raise
                if "json compliant" in str(error).lower():  # NaN, on its way into the reply
                    return not_finite(prompt)
                errors.append(error)
            else:
                self.form = form
                return answer
        raise max(errors, key=lambda error: (error.status == 500, error.status not in (404, 405)))

    def _ask(self, form: Form, prompt: str, tokens: int) -> Answer:
        reply = self.call(form.path, form.body(prompt, tokens) | ({"model": self.model} if self.model else {}))
        try:
            return form.read(prompt, reply)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise ServerError(200, f"a reply in no known form: {json.dumps(reply)[:400]}") from error

    def score(self, text: str) -> list[float]:
        """The log-probability of each token of `text`, from the servers that will echo a prompt."""
        try:
            return self._ask(ECHO, text, 1).logprobs
        except ServerError:
            return []


def _limited(reply: httpx2.Response) -> bytes:
    content = bytearray()
    for chunk in reply.iter_bytes():
        content += chunk
        if len(content) > REPLY_LIMIT_BYTES:
            break
    return bytes(content)
