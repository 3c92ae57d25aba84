"""The real Hub client, against a server on loopback."""

import json
import time

import pytest

from tests.support import checkpoints
from tests.support.deploys import cli, cli_report, finding
from tests.support.hub import COMMIT, TOKEN


def ask(hub, *arguments, model="acme/tiny", **env):
    return cli_report("--model-id", model, "--depth", "static", "--device", "cpu", *arguments, env=hub.env | env)


def fill_cache(hub, tmp_path):
    repo = tmp_path / "hf/hub/models--acme--tiny"
    snapshot = checkpoints.llama(repo / "snapshots" / COMMIT, shards=3)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    return snapshot


def test_headers_are_read_without_the_weights(hub, tmp_path):
    hub.repos["acme/8b"] = checkpoints.llama(tmp_path / "8b", checkpoints.LLAMA_8B, shards=4)
    _, report = ask(hub, model="acme/8b")
    assert report["memory"]["weights_bytes"] == 8_030_261_248 * 2
    assert hub.bytes_sent < 2_000_000
    assert "14.96 GiB" in finding(report, "memory.disk")["summary"]


def test_a_mirror_that_ignores_ranges_gives_the_same_answer(hub):
    expected = ask(hub)[1]["memory"]["weights_bytes"]
    hub.honours_ranges = False
    code, report = ask(hub)
    assert (code, report["memory"]["weights_bytes"]) == (0, expected)


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        ("acme/tniy", [], "is not on the Hub, or is private"),
        ("acme/tiny", ["--revision", "v9"], "has no revision v9"),
        ("acme/ti ny", [], "valid Hub id"),
    ],
)
def test_a_mistyped_name(hub, model, arguments, words):
    code, report = ask(hub, *arguments, model=model)
    assert (code, report["root_cause"]) == (1, "model.access")
    assert words in finding(report, "model.access")["summary"]


@pytest.mark.parametrize(("status", "code"), [(401, 1), (403, 1), (404, 1), (429, 3), (503, 3)])
def test_a_refusal_fails_and_an_outage_is_incomplete(hub, status, code):
    hub.status = status
    found, report = ask(hub)
    assert found == code
    assert f"HTTP {status}" in finding(report, "model.access")["evidence"][0]


@pytest.mark.parametrize(("token", "words"), [(None, "no token is set"), ("hf_other", "this token has no access")])
def test_a_gated_model_is_refused_even_when_it_is_cached(hub, tmp_path, token, words):
    hub.gated.add("acme/tiny")
    fill_cache(hub, tmp_path)
    assert words in finding(ask(hub, HF_TOKEN=token)[1], "model.access")["summary"]


def test_the_right_token_opens_it_and_is_never_shown(hub):
    hub.gated.add("acme/tiny")
    code, report = ask(hub, HF_TOKEN=TOKEN)
    assert code == 0
    assert TOKEN not in json.dumps(report)


@pytest.mark.parametrize("stall", ["/api/", "safetensors$"])
def test_a_stall_is_given_up_on(hub, stall):
    hub.stall, started = stall, time.monotonic()
    code, report = ask(hub)
    assert time.monotonic() - started < 55, "the doctor outwaited the server, which answers after 60 s"
    assert (code, report["verdict"]) == (3, "incomplete")
    assert "no answer in time" in finding(report, "model.access")["evidence"][0]


def test_the_cache_answers_when_the_hub_is_down(hub, tmp_path):
    snapshot = fill_cache(hub, tmp_path)
    hub.close()
    code, report = ask(hub)
    assert (code, finding(report, "model.access")["status"], finding(report, "memory.ram")["status"]) == (
        0,
        "warn",
        "pass",
    )
    next(snapshot.glob("*.safetensors")).unlink()
    assert ask(hub)[0] == 3


def test_offline_needs_a_whole_cached_copy(hub, tmp_path):
    assert ask(hub, HF_HUB_OFFLINE="1")[1]["root_cause"] == "model.access"
    snapshot = fill_cache(hub, tmp_path)
    assert ask(hub, HF_HUB_OFFLINE="1")[0] == 0
    next(snapshot.glob("*.safetensors")).unlink()
    assert ask(hub, HF_HUB_OFFLINE="1")[1]["root_cause"] == "model.files"
    assert hub.bytes_sent == 0


def test_damage_in_the_cache_and_on_the_hub_have_different_fixes(hub, tmp_path):
    name = "model-00002-of-00003.safetensors"
    (hub.repos["acme/tiny"] / name).write_bytes(b"")
    assert "publisher" in finding(ask(hub)[1], "model.files")["fix"]["text"]
    (fill_cache(hub, tmp_path) / name).write_bytes(b"")
    assert "--force-download" in finding(ask(hub)[1], "model.files")["fix"]["command"]


def test_a_password_in_the_endpoint_is_never_shown(hub):
    hub.status = 503
    done = cli(
        "check", "--model-id", "acme/tiny", env=hub.env | {"HF_ENDPOINT": hub.url.replace("//", "//me:hunter2@")}
    )
    assert done.returncode == 3
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.live
def test_a_stalled_download_is_incomplete_not_a_failure(hub):
    hub.stall = "HEAD .*safetensors$"
    code, report = cli_report("--model-id", "acme/tiny", "--device", "cpu", "--timeout", "20", env=hub.env)
    assert (code, report["depth_reached"]) == (3, "probe")
    assert finding(report, "model.access")["summary"] == "The weights could not be downloaded"
