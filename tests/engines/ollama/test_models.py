"""Ollama's names, its store and registry, and its Modelfiles."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from doctor.engines.ollama import store
from doctor.engines.ollama.manifests import parse_name
from doctor.engines.ollama.modelfile import BadModelfile, parse_modelfile
from doctor.facts.base import GIB, MIB
from doctor.pipeline.request import make_request
from tests.engines.ollama.helpers import KV_BYTES, LIBRARY, build, rules, served, weights
from tests.support import rocm
from tests.support.deploys import judge, machine
from tests.support.ollama import add_model


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("llama3.2", ("registry.ollama.ai", "library", "llama3.2", "latest")),
        ("me/mine:3b-q8_0", ("registry.ollama.ai", "me", "mine", "3b-q8_0")),
        ("hf.co/Qwen/Qwen3-8B-GGUF:Q4_K_M", ("hf.co", "Qwen", "Qwen3-8B-GGUF", "Q4_K_M")),
        ("http://box:5000/a/b", ("box:5000", "a", "b", "latest")),
        ("a/../b", None),
        ("a b", None),
    ],
)
def test_a_name_has_ollamas_defaults(written, parts):
    assert getattr(parse_name(written), "parts", None) == parts


def test_a_name_chooses_the_engine_and_keeps_its_host():
    assert (
        make_request({"model_id": "llama3.2:3b"}).engine == make_request({"model_id": "a/Modelfile"}).engine == "ollama"
    )
    assert make_request({"model_id": "hf.co/a/b:Q8_0", "engine": "ollama"}).model_id == "hf.co/a/b:Q8_0"
    assert make_request({"model_id": "a/b:Q8_0"}).engine == "llama.cpp"


def test_a_stored_model_is_found_in_any_case_without_the_registry(models, registry):
    judged = judge(machine("A10G"), None, build(), command="ollama run --verbose BIG 'a prompt'")
    assert judged.verdict == "pass" and str(models) in judged.text("model.access") and not registry.sent


def test_a_client_sees_the_services_store_and_a_typed_server_does_not(tmp_path):
    add_model(tmp_path / "service", f"{LIBRARY}/theirs:latest", tmp_path / "big.gguf")
    assert judge(machine("A10G"), None, build(), command="ollama run theirs").verdict == "pass"
    assert served(model="theirs").root_cause == "model.access"
    assert served(variables=f"MODELS={tmp_path}/service", model="theirs").verdict == "pass"


def test_a_model_in_the_registry_is_judged_by_its_header(tmp_path, registry):
    add_model(registry.store, "library/far:8b", tmp_path / "big.gguf", {"num_ctx": 2048, "stop": ["x"]})
    judged = served(model="far:8b")
    assert judged.verdict == "pass" and judged.facts.plan.max_total_tokens == 2048
    assert judged.facts.model.download_bytes == (tmp_path / "big.gguf").stat().st_size > 7 * GIB
    assert sum(registry.sent) < 2 * MIB


def test_a_mistyped_name_fails_with_the_nearest():
    judged = served(model="bigg")
    assert judged.root_cause == "model.access" and "big:latest" in judged.text("model.access")


@pytest.mark.parametrize("answer", [(404, b"<html>a proxy</html>"), (401, b"{}"), (200, b"<html>log in</html>")])
def test_a_registry_that_does_not_answer_leaves_the_question_open(registry, answer):
    registry.answer = answer
    assert served(model="far").verdict == "incomplete"


def test_what_has_no_local_weights_is_left_open(models, tmp_path):
    add_model(models, f"{LIBRARY}/remote:latest", None)
    assert {served(model=each).verdict for each in ("remote", "gpt-oss:120b-cloud", f"{tmp_path}")} == {"incomplete"}


def test_a_checkpoints_folder_is_not_taken_for_a_name(registry):
    rocm.write_files(Path("models/mine"), {"config.json": "{}"})
    assert "is a folder" in served(model="models/mine").text("model.access") and not registry.sent


def test_a_store_that_may_not_be_read_leaves_the_question_open(monkeypatch, models):
    def closed(path):
        raise PermissionError(path)

    monkeypatch.setattr(store, "os", SimpleNamespace(listdir=closed, path=os.path))
    assert served().verdict == "incomplete"


def test_a_damaged_store_fails(models, tmp_path):
    add_model(models, f"{LIBRARY}/broken:latest", tmp_path / "big.gguf").write_text("{")
    assert served(model="broken").root_cause == "model.access"
    os.truncate(tmp_path / "big.gguf", GIB)
    assert served().root_cause == "model.files"


def test_a_blob_is_a_model(models):
    blob = next(path for path in (models / "blobs").iterdir() if path.is_symlink())
    assert served(model=blob).facts.shape.hidden == 4096


def test_run_takes_a_name_and_no_file(tmp_path):
    Path("big").write_text("notes")
    assert judge(machine("A10G"), None, build(), command=f"sh -c 'cd {tmp_path} && ollama run big'").verdict == "pass"
    assert judge(machine("A10G"), None, build(), command="ollama run ./big.gguf").root_cause == "model.access"


def test_a_modelfile_is_read_as_ollama_reads_it():
    read = parse_modelfile(
        '# one\nfrom big\nTEMPLATE """\nFROM "no"\n"""\nPARAMETER stop "a b"\nPARAMETER stop c\nparameter num_ctx 8192\n'
        'PARAMETER mirostat 1\nMESSAGE user Hi # there\nSYSTEM "two\nlines"'
    )
    assert (read.bases, read.parameters) == (["big"], {"stop": ["a b", "c"], "num_ctx": 8192})
    assert read.texts == {"template": '\nFROM "no"\n', "system": "two\nlines"}
    assert read.messages == [{"role": "user", "content": "Hi # there"}]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("PARAMETER num_ctx 1", "no FROM"),
        ("FROM a\n\nRUN b", "Line 3 is no instruction"),
        ('FROM a\nSYSTEM """b\nc', "line 2 are never closed"),
        ("FROM a\nPARAMETER num_ctz 1", "num_ctx"),
        ("FROM a\nPARAMETER num_ctx 8192 # long", "comment"),
        ("FROM a\nPARAMETER num_ctx", "name and a value"),
        ("FROM a\nPARAMETER  num_ctx 1", "one space"),
        ("FROM a\nPARAMETER top_p nan", "a number"),
        ("FROM a\nMESSAGE robot b", "role"),
        ("FROM a\nREQUIRES latest", "a release"),
        (f"FROM a\nPARAMETER seed {2**63}", "whole number"),
    ],
)
def test_a_bad_modelfile_is_refused(text, complaint):
    with pytest.raises(BadModelfile, match=complaint):
        parse_modelfile(text)


def test_a_value_loses_what_cannot_be_printed():
    read = parse_modelfile(f"FROM big\u200b\nPARAMETER num_ctx 1024\u200b\nPARAMETER seed {2**63 - 1}")
    assert (read.bases, read.parameters) == (["big"], {"num_ctx": 1024, "seed": 2**63 - 1})


def test_a_modelfiles_parameters_win_over_its_bases_and_the_servers(models, tmp_path):
    add_model(models, f"{LIBRARY}/tuned:latest", tmp_path / "big.gguf", {"num_ctx": 2048, "num_gpu": 10})
    Path("Modelfile").write_text("FROM tuned\nPARAMETER num_ctx 8192")
    judged = served(variables="CONTEXT_LENGTH=4096", model="Modelfile")
    assert judged.facts.plan.tightest.kv_bytes == 8192 * KV_BYTES * 10 // 32 and rules(judged) == {"parameter-wins"}


def test_a_projector_is_counted(models, tmp_path):
    small = weights(tmp_path / "clip.gguf", "clip", layers=1)
    add_model(models, f"{LIBRARY}/seeing:latest", tmp_path / "big.gguf", projector=small)
    added = served(model="seeing").facts.plan.tightest.weights_bytes - served().facts.plan.tightest.weights_bytes
    assert added == pytest.approx(small.stat().st_size, rel=0.001)
