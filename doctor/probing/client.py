"""Talks to a server, and finds the form of request that it takes."""

import base64
import http.client
import json
import re
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

import truststore

from doctor.probing.replies import ECHO, FORMS, Answer, Form, not_finite

REPLY_LIMIT_BYTES = 20_000_000
LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerError(Exception):
    """`status` is None when there was no answer at all."""

    def __init__(self, status: int | None, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}" if status else text)
        self.status = status


class Client:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        parts = urlsplit(url)
        path = re.sub(r"/(v1(/chat)?(/completions|/models)?|generate)?/?$", "", parts.path)
        self.base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        self._credentials = f"Bearer {key}" if key else login and f"Basic {base64.b64encode(login.encode()).decode()}"
        direct = [urllib.request.ProxyHandler({})] if parts.hostname in LOOPBACK else []
        secure = urllib.request.HTTPSHandler(context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self._opener, self.timeout = urllib.request.build_opener(secure, *direct), timeout
        self.model: str | None = None
        self.form: Form | None = None

    def call(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.base + path, data, {"Content-Type": "application/json"})
        if self._credentials:
            request.add_unredirected_header("Authorization", self._credentials)
        try:
            with self._opener.open(request, timeout=timeout or self.timeout) as reply:
                content = reply.read(REPLY_LIMIT_BYTES)
        except urllib.error.HTTPError as error:
            raise ServerError(error.code, " ".join(error.read(600).decode(errors="replace").split())) from error
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(None, str(getattr(error, "reason", error))) from error
        try:
            return json.loads(content)
        except ValueError:
            return None

    def is_ready(self) -> bool:
        try:
            self.call("/health", timeout=5)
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
