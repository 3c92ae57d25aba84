"""The forms in which servers take a prompt and give an answer: OpenAI's, with and without scores, and TGI's."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from doctor.facts import Sample

REPETITION = re.compile(r"(.{1,24}?)\1{5,}", re.S)


class Answer(NamedTuple):
    sample: Sample
    logprobs: list[float]
    prompt_tokens: int = 0


class Form(NamedTuple):
    path: str
    body: Callable[[str, int], dict[str, Any]]
    read: Callable[[str, Any], Answer]


def _is_number(value: Any) -> bool:
    """JSON has no NaN, so servers write null for it."""
    return isinstance(value, int | float) and not math.isnan(value) and value != math.inf


def not_finite(prompt: str) -> Answer:
    return Answer(Sample(prompt=prompt, text="", tokens=0, distinct_tokens=0, finite=False), [])


def _answer(prompt: str, text: str, scored: list[tuple[Any, Any]], usage: dict[str, Any]) -> Answer:
    repeated = REPETITION.fullmatch(text)
    guessed = len(text) // len(repeated[1]) if repeated else len(re.findall(r"\w+|\S", text))
    count = int(usage.get("completion_tokens") or len(scored) or guessed)
    distinct = len({str(token) for token, _ in scored}) if len(scored) > count / 2 else 1 if repeated else count
    finite = all(_is_number(score) for _, score in scored)
    sample = Sample(prompt=prompt, text=text[:400], tokens=count, distinct_tokens=distinct, finite=finite)
    return Answer(sample, [score for _, score in scored if finite], int(usage.get("prompt_tokens") or 0))


def _scored(reply: dict[str, Any]) -> list[tuple[Any, Any]]:
    given = reply["choices"][0].get("logprobs") or {}
    if given.get("content"):
        return [(each["token"], each["logprob"]) for each in given["content"]]
    return list(zip(given.get("tokens") or [], given.get("token_logprobs") or [], strict=False))


def _chat(prompt: str, reply: Any) -> Answer:
    message = reply["choices"][0]["message"]
    text = (message.get("reasoning") or message.get("reasoning_content") or "") + (message.get("content") or "")
    return _answer(prompt, text, _scored(reply), reply.get("usage") or {})


def _completion(prompt: str, reply: Any) -> Answer:
    return _answer(prompt, reply["choices"][0]["text"], _scored(reply), reply.get("usage") or {})


def _generated(prompt: str, reply: Any) -> Answer:
    tokens = (reply.get("details") or {}).get("tokens", [])
    return _answer(prompt, reply["generated_text"], [(each["id"], each["logprob"]) for each in tokens], {})


def _embedding(prompt: str, reply: Any) -> Answer:
    vector = reply["data"][0]["embedding"]
    return _answer(prompt, "", [], {}) if all(map(_is_number, vector)) and any(vector) else not_finite(prompt)


def _echoed(prompt: str, reply: Any) -> Answer:
    """The first token has nothing before it, and so no score."""
    return _answer(prompt, "", _scored(reply)[1:], {})


def _said(prompt: str, tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}


def _begun(prompt: str, tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0}


def _tgi(prompt: str, tokens: int) -> dict[str, Any]:
    return {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "details": True}}


EMBEDDING = Form("/v1/embeddings", lambda prompt, _: {"input": prompt}, _embedding)
ECHO = Form("/v1/completions", lambda *asked: _begun(*asked) | {"echo": True, "logprobs": 1}, _echoed)
FORMS = (
    Form("/v1/chat/completions", lambda *asked: _said(*asked) | {"logprobs": True}, _chat),
    Form("/v1/chat/completions", _said, _chat),
    Form("/v1/completions", lambda *asked: _begun(*asked) | {"logprobs": 1}, _completion),
    Form("/v1/completions", _begun, _completion),
    Form("/generate", _tgi, _generated),
    EMBEDDING,
)
