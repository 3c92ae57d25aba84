"""The warm-up and --url against a real vLLM server on the CPU. Each start takes half a minute."""

import os

import pytest
from huggingface_hub import snapshot_download

from doctor.facts.runs import CHAT_TEMPLATE
from tests.support import cpu_vllm
from tests.support.cpu_vllm import serving, warm_up
from tests.support.deploys import SMOL, finding

pytestmark = pytest.mark.engines

BASE_MODEL = "distilbert/distilgpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = "sesame-4711-open"
CAPITAL = ("--prompt", "What is the capital of Italy?", "--expect")
MIDDLEWARE = """
from pathlib import Path

async def raise_on_demand(request, call_next):
    if request.method == "POST" and Path(__file__).with_name("broken").exists():
        raise RuntimeError("the gateway lost its tokenizer")
    return await call_next(request)
"""


def downloaded(repository):
    patterns = ["*.json", "merges.txt", "vocab.txt", "model.safetensors"]
    return snapshot_download(repository, allow_patterns=patterns, ignore_patterns=["*coreml/*"])


def assert_sound(outcome):
    status, report = outcome
    doubts = [each for each in report["findings"] if each["depth"] == "warmup" and each["status"] != "pass"]
    assert (status, doubts, report["depth_reached"]) == (0, [], "warmup"), doubts
    return report["warmup"]


def assert_fails(outcome, words, check_id="warmup.output"):
    status, report = outcome
    assert (status, report["root_cause"]) == (1, check_id), [each["summary"] for each in report["findings"]]
    found = finding(report, check_id)
    assert words in " ".join([found["summary"], *found["evidence"]])
    return found


@pytest.fixture
def with_fault(tmp_path):
    from tests.support.planted import planted

    return lambda kind: planted(kind, tmp_path / "model")


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("middleware")


@pytest.fixture(scope="class")
def server(folder):
    (folder / "gateway.py").write_text(MIDDLEWARE)
    path = os.pathsep.join([cpu_vllm.VARIABLES["PYTHONPATH"], str(folder)])
    with serving(downloaded(SMOL), "--middleware", "gateway.raise_on_demand", env={"PYTHONPATH": path}) as running:
        yield running


class TestASoundChatServer:
    def test_it_passes_with_the_users_question(self, server):
        warmup = assert_sound(server.check(*CAPITAL, "Rome"))
        assert warmup["through_chat"] and warmup["questions"][0]["holds"]
        assert [(each["place"], each["copies"]) for each in warmup["copying"]] == [("across", True)]

    def test_an_answer_without_what_is_expected_fails(self, server):
        assert_fails(server.check(*CAPITAL, "Lisbon"), "does not hold 'Lisbon'")

    def test_a_500_is_reported_with_its_text(self, server, folder, request):
        (folder / "broken").touch()
        request.addfinalizer((folder / "broken").unlink)
        found = assert_fails(server.check(), "the gateway lost its tokenizer", "warmup.run")
        assert "500" in str(found) and "reset" not in str(found)


def test_a_warm_up_copies_across_the_context_that_is_set():
    warmup = assert_sound(warm_up(downloaded(SMOL), "--max-model-len", 1536, options=[*CAPITAL, "Rome"]))
    longest = warmup["copying"][-1]
    assert (longest["place"], longest["copies"]) == ("across-context", True)
    assert 1300 < longest["prompt_tokens"] < 1536 and warmup["questions"][0]["holds"]


def test_a_warm_up_passes_with_a_key_in_the_config_and_a_context_of_96(tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text(f"api-key: {KEY}\n")
    outcome = warm_up(downloaded(SMOL), "--config", config, "--max-model-len", 96)
    assert assert_sound(outcome)["copying"][0]["copies"]
    assert KEY not in str(outcome)


def test_a_base_model_with_no_template_and_a_context_of_96_passes():
    with serving(downloaded(BASE_MODEL), "--max-model-len", 96) as server:
        warmup = assert_sound(server.check())
    assert not warmup["through_chat"] and warmup["copying"][0]["copies"]


def test_a_template_that_drops_the_message_fails(with_fault):
    with serving(with_fault("template drops")) as server:
        assert assert_fails(server.check(), "drops the user's message")["subject"] == CHAT_TEMPLATE


def test_another_models_template_does_not_pass(with_fault):
    with serving(with_fault("foreign template")) as server:
        _, report = server.check()
    found = finding(report, "warmup.output")
    assert found["status"] in ("warn", "fail") and found["subject"] == CHAT_TEMPLATE, report["warmup"]


def test_a_template_that_raises_fails_and_no_other_setting_is_tried(with_fault):
    outcome = warm_up(with_fault("template raises"))
    assert_fails(outcome, "A system message must come first")
    assert outcome[1]["warmup"]["trials"] == []


def test_the_wrong_rotary_layout_fails(with_fault):
    with serving(with_fault("rotary layout")) as server:
        assert_fails(server.check(), "cannot go on with a list")


def test_scrambled_weights_fail_without_log_probabilities(with_fault):
    with serving(with_fault("scrambled"), "--max-logprobs", 0) as server:
        status, report = server.check()
    assert (status, report["root_cause"]) == (1, "warmup.output")
    assert report["warmup"]["copying"] and not any(each["copies"] for each in report["warmup"]["copying"])


def test_nan_weights_fail_and_only_settings_that_vllm_has_are_tried(with_fault):
    outcome = warm_up(with_fault("nan"))
    assert_fails(outcome, "NaN")
    trials = outcome[1]["warmup"]["trials"]
    assert not [each for each in trials if each["cured"] or "attention" in each["change"]]


def test_a_sound_embedder_passes():
    warmup = assert_sound(warm_up(downloaded(EMBEDDER)))
    assert warmup["served"]["task"] == "embedding" and warmup["separation"]["unrelated_cosine"] < 0.5


def test_an_embedder_with_dummy_weights_fails():
    with serving(downloaded(EMBEDDER), "--load-format", "dummy") as server:
        assert_fails(server.check(), "the same embedding")


def test_a_sound_reranker_passes():
    with serving(downloaded(RERANKER)) as server:
        warmup = assert_sound(server.check())
    assert (warmup["served"]["task"], warmup["separation"]["ordered"]) == ("reranking", 1)
