"""Servers of every kind, and replies that are errors, endless or not what they claim to be."""

import io
import json
import wave

import pytest

import doctor
from tests.support import misbehaving
from tests.support.deploys import cli, judged
from tests.support.misbehaving import raw
from tests.support.standin_server import ROUTES, Server

TASKS = {
    "embedder": "embedding",
    "reranker": "reranking",
    "sglang-reranker": "reranking",
    "classifier": "classification",
    "reward": "pooling",
    "transcriber": "transcription",
}
FULL = b'{"error": "Request failed during generation: Server error: CUDA out of memory. Tried to allocate 2 GiB"}'


@pytest.mark.parametrize("lists_routes", [True, False])
@pytest.mark.parametrize("dialect", TASKS)
def test_a_server_that_writes_no_text_passes_unless_it_gives_nan(dialect, lists_routes):
    with Server(dialect, lists_routes=lists_routes) as sound, Server(dialect, garble_every=1) as broken:
        report = doctor.check(url=sound.url, max_total_tokens=512)
        assert (report.verdict, report.warmup.served.task) == ("pass", TASKS[dialect]), report.findings
        assert doctor.check(url=broken.url).root_cause == "warmup.output"
    assert ({path for path, _ in sound.posted} == {ROUTES[dialect]}) == lists_routes


def test_a_transcriber_is_sent_a_real_recording():
    with Server("transcriber", lists_routes=True) as server:
        doctor.check(url=server.url)
    body = server.posted[0][1]
    with wave.open(io.BytesIO(body[body.index(b"RIFF") :])) as recording:
        assert (recording.getnframes(), recording.getframerate()) == (16000, 16000)


def test_a_server_with_no_known_route_is_not_failed():
    with Server("unheard-of", lists_routes=True) as server:
        result = judged(doctor.check(url=server.url))
    assert (result.verdict, "no route that the doctor can ask" in result.text("warmup.run")) == ("incomplete", True)


@pytest.mark.parametrize(
    ("reply", "verdict", "cause"),
    [
        (None, "pass", None),
        (raw(424, FULL), "fail", "memory.vram"),
        (raw(400, FULL), "fail", "memory.vram"),
        (raw(424, b"Request failed during generation"), "fail", "warmup.run"),
        (raw(409, b"?"), "fail", "warmup.run"),
        (raw(504), "fail", "warmup.run"),
        (raw(200, b'{"error": "it broke"}'), "fail", "warmup.run"),
        (raw(422, b"Input validation error"), "incomplete", None),
        (raw(429, b"Model is overloaded"), "incomplete", None),
    ],
)
def test_no_error_on_the_long_prompt_passes(reply, verdict, cause):
    with Server("tgi") as server:
        server.instead = lambda _, body: reply if len(body) > 2000 else None
        report = doctor.check(url=server.url, max_total_tokens=4096)
    assert (report.verdict, report.root_cause) == (verdict, cause)


def test_a_refused_long_prompt_does_not_hide_garbled_short_ones():
    with Server(garble_every=1) as server:
        server.instead = lambda _, body: raw(413) if len(body) > 2000 else None
        assert doctor.check(url=server.url, max_total_tokens=4096).root_cause == "warmup.output"


def test_a_server_that_takes_few_requests_at_once_passes():
    full = iter([raw(429, b"Model is overloaded")])
    with Server() as server:
        server.instead = lambda _, body: next(full, None) if b"dinner?" in body else None
        report = doctor.check(url=server.url)
    assert (report.verdict, report.warmup.served.answers, list(full)) == ("pass", 3, [])


def test_a_crash_says_more_than_a_refusal_before_it():
    with Server("tgi") as server:
        server.instead = lambda path, _: {"/v1/chat/completions": raw(422), "/generate": raw(424, FULL)}.get(path)
        assert doctor.check(url=server.url).root_cause == "memory.vram"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (misbehaving.SLOW_BODY, "no answer in 2 s"),
        (misbehaving.SLOW_HEADERS, "no answer in 2 s"),
        (misbehaving.ENDLESS_BODY, "more than 20,000,000 bytes"),
        (misbehaving.ENDLESS_REDIRECT, "more than 10 times"),
        (misbehaving.CUT_500, 'HTTP 500: {"error": "the wor'),
        (misbehaving.BAD_REDIRECT, "malformed address"),
        (raw(200, misbehaving.DEEP_JSON), "could not be read as JSON"),
        (raw(200, b"[" * 900 + b"]" * 900), "no known form"),
        (raw(200, b"not gzip", Content_Encoding="gzip"), "decompress"),
    ],
    ids=["slow-body", "slow-headers", "endless", "endless-redirect", "cut", "redirect", "deep", "nested", "gzip"],
)
@pytest.mark.parametrize("only_prompts", [True, False])
def test_a_broken_reply_is_a_finding(reply, words, only_prompts):
    with Server() as server:
        server.instead = lambda path, _: None if only_prompts and path == "/v1/models" else reply
        result = judged(doctor.check(url=server.url, timeout=2))
    assert (result.verdict in ("fail", "incomplete"), words in result.text("warmup.run")) == (True, True), result


def test_absurd_values_in_an_answer_can_still_be_reported():
    scores = {"content": [{"token": word, "logprob": 1e308} for word in "abc"]}
    choice = {"message": {"content": "It is Paris \ud800"}, "logprobs": scores}
    answer = {"choices": [choice], "usage": {"completion_tokens": 10**400}, "data": [{"id": "half \udc00"}]}
    with Server() as server:
        server.instead = lambda *_: raw(200, json.dumps(answer).encode())
        done = cli("check", "--url", server.url, "--json")
    assert json.loads(done.stdout)["warmup"]["samples"][0]["text"] == "It is Paris ?"
