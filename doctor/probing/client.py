"""Asks a server for text: in OpenAI's chat or completion form, or in TGI's."""

import base64
import http.client
import json
import math
import re
import ssl
import urllib.error
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import truststore

from doctor.facts import Sample

REPLY_LIMIT_BYTES = 20_000_000
LOOPBACK = ("127.0.0.1", "localhost", "::1")
FORMS = ("chat", "plain chat", "completion", "plain completion", "generate", "embedding")
REPETITION = re.compile(r"(.{1,24}?)\1{5,}", re.S)


class ServerError(Exception):
    """`status` is None when there was no answer at all."""

    def __init__(self, status: int | None, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}" if status else text)
        self.status = status


class Answer(NamedTuple):
    sample: Sample
    logprobs: list[float]
    prompt_tokens: int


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
        self.form: str | None = None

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

    def choose_model(self, preferred: str | None) -> None:
        """Some servers list every model that they could load, and others a name of their own for the one."""
        try:
            listed = [str(entry["id"]) for entry in self.call("/v1/models")["data"]]
        except ServerError as error:
            if error.status in (None, 401, 403):
                raise
            listed = []
        except (TypeError, KeyError):
            listed = []
        self.model = preferred if preferred in listed or not listed else listed[0]

    def ask(self, prompt: str, tokens: int) -> Answer:
        """The first prompt finds the form that works. Of the refusals, a crash says more than a missing route."""
        errors: list[ServerError] = []
        for form in [self.form] if self.form else FORMS:
            try:
                answer = self._ask(form, prompt, tokens)
            except ServerError as error:
                if error.status in (None, 401, 403):
                    raise
                errors.append(error)
                if "json compliant" in str(error).lower():  # NaN, on its way into the reply
                    return Answer(Sample(prompt=prompt, text="", tokens=0, distinct_tokens=0, finite=False), [], 0)
            else:
                self.form = form
                return answer
        raise max(errors, key=lambda error: ((error.status or 0) in range(500, 501), error.status not in (404, 405)))

    def _ask(self, form: str, prompt: str, tokens: int) -> Answer:
        common = {"model": self.model, "max_tokens": tokens, "temperature": 0}
        try:
            if form == "embedding":
                vector = self.call("/v1/embeddings", {"model": self.model, "input": prompt})["data"][0]["embedding"]
                finite = all(isinstance(value, int | float) and math.isfinite(value) for value in vector) and any(
                    vector
                )
                return Answer(Sample(prompt=prompt, text="", tokens=0, distinct_tokens=0, finite=finite), [], 0)
            if form == "generate":
                reply = self.call(
                    "/generate", {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "details": True}}
                )
                made = (reply.get("details") or {}).get("tokens", [])
                return _answer(prompt, reply["generated_text"], [(each["id"], each["logprob"]) for each in made], {})
            if form.endswith("chat"):
                body = common | {"messages": [{"role": "user", "content": prompt}]}
                reply = self.call("/v1/chat/completions", body | ({"logprobs": True} if form == "chat" else {}))
                message = reply["choices"][0]["message"]
                text = "".join(message.get(key) or "" for key in ("reasoning", "reasoning_content", "content"))
            else:
                reply = self.call(
                    "/v1/completions", common | {"prompt": prompt} | ({"logprobs": 1} if form == "completion" else {})
                )
                text = reply["choices"][0]["text"]
            return _answer(prompt, text, _scored(reply), reply.get("usage") or {})
        except (TypeError, KeyError, IndexError, AttributeError) as error:
            raise ServerError(404, "the reply is not in a form that llmdoctor knows") from error

    def score(self, text: str) -> list[float]:
        """The log-probability of each token of `text`, from the servers that will echo a prompt."""
        try:
            body = {"model": self.model, "prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}
            scores = [score for _, score in _scored(self.call("/v1/completions", body))]
        except (ServerError, TypeError, KeyError, IndexError, AttributeError):
            return []
        return [score for score in scores[1:] if isinstance(score, int | float)]


def _scored(reply: dict[str, Any]) -> list[tuple[Any, Any]]:
    given = reply["choices"][0].get("logprobs") or {}
    if given.get("content"):
        return [(each["token"], each["logprob"]) for each in given["content"]]
    return list(zip(given.get("tokens") or [], given.get("token_logprobs") or [], strict=False))


def _answer(prompt: str, text: str, scored: list[tuple[Any, Any]], usage: dict[str, Any]) -> Answer:
    """JSON has no NaN, so servers write null for it."""
    logprobs = [score if isinstance(score, int | float) else math.nan for _, score in scored]
    repeated = REPETITION.fullmatch(text)
    count = int(
        usage.get("completion_tokens")
        or len(scored)
        or (len(text) // len(repeated[1]) if repeated else len(text.split()))
    )
    distinct = (
        len({str(token) for token, _ in scored}) if len(scored) > count / 2 else 1 if repeated or not text else count
    )
    finite = not any(map(math.isnan, logprobs))
    sample = Sample(prompt=prompt, text=str(text)[:400], tokens=count, distinct_tokens=distinct, finite=finite)
    return Answer(sample, logprobs if finite else [], int(usage.get("prompt_tokens") or 0))
