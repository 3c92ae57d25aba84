"""A Hub that stumbles, trickles or redirects."""

import contextlib
import email.utils
import itertools
import time

import httpx2
import pytest

from doctor.facts.stack import Stack
from doctor.models import ModelReader, retrying
from doctor.progress import Progress
from doctor.runners.download import fetch
from doctor.target import Target
from tests.support import misbehaving
from tests.support.deploys import cli_report
from tests.support.hub import Hub
from tests.support.misbehaving import raw

LISTING, SHARD = "/api/", "00002-of-00003"


def read(hub):
    with contextlib.closing(ModelReader(Target.here().with_variables(hub.env), Stack())) as reader:
        return reader.model("acme/tiny")


def times_of(hub, word):
    return [moment for moment, path in hub.asked if word in path]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retrying, "PATIENCE_SECONDS", 2.0)
    monkeypatch.setattr(retrying, "TOTAL_SECONDS", 4.0)


@pytest.mark.parametrize("where", [LISTING, SHARD])
@pytest.mark.parametrize(
    "faults",
    [[raw(429)], [raw(503), raw(502)], [misbehaving.CUT_500], [raw(200, b"{", Content_Length=99)]],
    ids=["429", "503-502", "cut-500", "cut-200"],
)
def test_a_passing_fault_changes_nothing(hub, where, faults):
    expected = read(hub)
    hub.faults = [(where, iter(faults))]
    assert (read(hub), expected.access) == (expected, None)


PAGE = b"<!DOCTYPE html><html><body>Sign in to the proxy</body></html>"


@pytest.mark.parametrize("where", ["/config.json", SHARD])
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (raw(200, PAGE), "a web page"),
        (raw(200, b'{"error": "blocked"}'), "listed with"),
        (raw(200), "were due"),
        (b"HTTP/1.0 200 OK\r\n\r\n{", "were due"),
        (raw(206, b"{", Content_Range="bytes 0-0/1"), "listed with"),
        (raw(206, b"{", Content_Range="bytes 0-0/*"), "listed with"),
        (raw(206, b"{", Content_Range="bytes 5-5/9"), "from byte 5"),
        (raw(416), "were due"),
        (raw(404, PAGE), "answers HTTP 404"),
    ],
    ids=itertools.count(),
)
def test_what_a_proxy_sends_for_a_file_is_not_the_repositorys_fault(hub, where, reply, words):
    hub.faults = [(where, itertools.repeat(reply))]
    model = read(hub)
    assert (model.access.kind, model.problems) == ("unreachable", ())
    assert words in model.access.detail


def test_a_short_range_leaves_the_verdict_open(hub):
    size = (hub.repos["acme/tiny"] / "config.json").stat().st_size
    hub.faults = [("/config.json", itertools.repeat(raw(206, b"{", Content_Range=f"bytes 0-{size - 1}/{size}")))]
    code, report = cli_report("--model-id", "acme/tiny", "--device", "cpu", env=hub.env)
    assert (code, report["root_cause"]) == (3, None)


@pytest.mark.parametrize("content", [PAGE, b"{", b""])
def test_a_file_that_was_published_damaged_is_the_repositorys_fault(hub, content):
    (hub.repos["acme/tiny"] / "config.json").write_bytes(content)
    model = read(hub)
    assert (model.access, [problem.on_hub for problem in model.problems]) == (None, [True])


def test_one_stall_is_outlived(hub):
    hub.faults = [(SHARD, iter([misbehaving.silence]))]
    assert (read(hub).access, len(times_of(hub, SHARD))) == (None, 2)


def test_the_wait_that_is_asked_for_is_kept(hub):
    hub.faults = [(LISTING, iter([raw(429, Retry_After=2)]))]
    assert read(hub).access is None
    first, second = times_of(hub, LISTING)
    assert second - first >= 2


@pytest.mark.parametrize(
    ("reply", "tries", "words"),
    [(raw(429, Retry_After=300), 1, "a wait of 300 s"), (raw(503), 4, "HTTP 503"), (raw(403), 1, "HTTP 403")],
)
def test_a_lasting_fault_is_not_asked_about_for_long(hub, reply, tries, words):
    hub.faults = [(LISTING, itertools.repeat(reply))]
    assert (words in read(hub).access.detail, len(hub.asked)) == (True, tries)


def test_each_way_of_asking_for_a_wait():
    def wait(name, value):
        return retrying.asked_wait(httpx2.Headers({name: value}))

    assert wait("Retry-After", email.utils.formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=30)
    assert [wait("RateLimit", f'"api";r={left};t=55') for left in (0, 10)] == [55, 0]
    assert [wait("Retry-After", value) for value in ("soon", "-3", "", "Thu, 01 Jan 1970 00:00:00 GMT")] == [0] * 4


@pytest.mark.parametrize(
    ("where", "reply", "words"),
    [
        (LISTING, misbehaving.SLOW_BODY, "no answer in time"),
        (SHARD, misbehaving.SLOW_BODY, "no answer in time"),
        (SHARD, misbehaving.SLOW_HEADERS, "no answer in time"),
        (LISTING, misbehaving.ENDLESS_BODY, "longer than 64"),
        (LISTING, raw(200, b'{"other": ' + misbehaving.DEEP_JSON + b"}"), "no list of files"),
        (LISTING, raw(200, b"<html>Sign in</html>"), "no list of files"),
        (SHARD, misbehaving.BAD_REDIRECT, "malformed address"),
        (SHARD, raw(302, Location=f"/{SHARD}"), "more than 10 times"),
    ],
    ids=["slow-listing", "slow-file", "slow-headers", "endless", "deep", "page", "bad-redirect", "loop"],
)
def test_a_reply_that_never_comes_whole_leaves_the_question_open(hub, impatient, where, reply, words):
    hub.faults = [(where, itertools.repeat(reply))]
    problem = read(hub).access
    assert (problem.kind, words in problem.detail) == ("unreachable", True), problem


def test_a_slow_link_that_keeps_delivering_is_waited_for(hub, impatient):
    listing = httpx2.get(f"{hub.url}/api/models/acme/tiny", trust_env=False).content

    def slowly():
        yield b"HTTP/1.0 200 OK\r\n\r\n"
        for _ in range(10):
            yield b" " * 50_000
            time.sleep(0.5)
        yield listing

    hub.faults = [(LISTING, itertools.repeat(slowly))]
    assert read(hub).access is None


@pytest.fixture
def cdn(hub):
    with contextlib.closing(Hub()) as server:
        server.repos = hub.repos
        address = f"{server.url}/acme/tiny/resolve/main/model-{SHARD}.safetensors?signature=secret"
        hub.faults = [(SHARD, itertools.repeat(raw(302, Location=address)))]
        yield server


def test_a_redirect_is_followed(hub, cdn):
    model = read(hub)
    assert (model.access, model.problems, len(cdn.asked)) == (None, (), 1)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [(raw(403), "unreachable"), (raw(404), "unreachable"), (raw(401, X_Error_Code="GatedRepo"), "gated")],
)
def test_the_host_that_answered_is_the_one_named(hub, cdn, reply, kind):
    cdn.faults = [("", itertools.repeat(reply))]
    problem = read(hub).access
    assert problem.kind == kind
    assert problem.detail.startswith(f"{cdn.url}, to which {hub.url} redirects, answered HTTP 40")
    assert "secret" not in problem.detail


def test_a_host_that_cannot_be_reached_is_named_too(hub, cdn):
    cdn.close()
    assert read(hub).access.detail.startswith(f"{cdn.url}, to which")


def test_a_download_that_trickles_is_given_up_on(hub):
    part = read(hub).checkpoint
    hub.faults = [(f"GET .*{SHARD}", itertools.repeat(misbehaving.SLOW_BODY))]
    failure = fetch(part, Target.here().with_variables(hub.env).env, 10, Progress())
    assert (failure.inconclusive, failure.evidence) == (True, ("Nothing arrived for 10 s.",))
