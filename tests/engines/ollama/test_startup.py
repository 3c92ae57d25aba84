"""The dry run of Ollama, with the real program, which it starts in a network namespace of its own."""

import multiprocessing
import os
import socket
import subprocess
import sys

import pytest

import doctor
from tests.engines.ollama.helpers import LIBRARY
from tests.support import ggufs
from tests.support.ggufs import LARGE, SMALL
from tests.support.ollama import OLLAMA, add_model, needs_ollama


def has_namespaces():
    return (
        sys.platform == "linux" and subprocess.run("unshare -rn true", shell=True, capture_output=True).returncode == 0
    )


pytestmark = [needs_ollama, pytest.mark.live, pytest.mark.skipif(not has_namespaces(), reason="it needs a namespace")]


@pytest.fixture(autouse=True)
def real_program(models, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(OLLAMA))


def dry_run(model, **settings):
    report = doctor.check(str(model), engine="ollama", depth="dry-run", device="cpu", ignore=["memory.ram"], **settings)
    return report.facts.dry_runs[0]


def modelfile(folder, *lines):
    (folder / "Modelfile").write_text("\n".join(lines))
    return folder / "Modelfile"


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_stored_model_answers_with_its_projector_and_the_store_is_untouched(models, tmp_path):
    projector = ggufs.projector(tmp_path / "mmproj.gguf", LARGE["hidden"])
    add_model(models, f"{LIBRARY}/sees:latest", ggufs.loadable(tmp_path / "m.gguf", LARGE), projector=projector)
    before = files_in(models.parent)
    run = dry_run("sees")
    assert (run.outcome, run.stage) == ("starts", "request")
    assert files_in(models.parent) == before


def test_a_model_in_a_registry_is_refused_without_a_download(registry, tmp_path):
    model = ggufs.renamed(ggufs.loadable(tmp_path / "m.gguf", LARGE), b"blk.38.ffn_up", b"blk.38.ffn_xx")
    add_model(registry.store, "library/remote:latest", model)
    run = dry_run("remote")
    assert run.failure.cause == "model.files" and "blk.38.ffn_up" in run.failure.evidence[0]
    assert sum(registry.sent) < model.stat().st_size / 100


def test_a_projector_sends_a_model_to_the_runner_that_does_not_know_it(tmp_path):
    ggufs.loadable(tmp_path / "m.gguf", architecture="gemma4")
    ggufs.projector(tmp_path / "mmproj.gguf", SMALL["hidden"])
    failure = dry_run(modelfile(tmp_path, "FROM ./m.gguf", "FROM ./mmproj.gguf")).failure
    assert failure.cause == "model.architecture" and "Leave out the projector" in failure.fix.text
    assert "unknown model architecture: 'gemma4'" in failure.evidence[0]


def test_a_projector_that_the_build_does_not_know_is_refused(tmp_path):
    ggufs.loadable(tmp_path / "m.gguf")
    ggufs.projector(tmp_path / "mmproj.gguf", SMALL["hidden"], "future")
    failure = dry_run(modelfile(tmp_path, "FROM ./m.gguf", "FROM ./mmproj.gguf")).failure
    assert (failure.cause, failure.evidence[0]) == ("model.architecture", "ollama says: unknown projector type: future")


@pytest.mark.parametrize(("own_runner", "outcome"), [("0", "starts"), ("1", "refused")])
def test_only_one_of_its_runners_takes_an_adapter(tmp_path, monkeypatch, own_runner, outcome):
    monkeypatch.setenv("OLLAMA_NEW_ENGINE", own_runner)
    ggufs.loadable(tmp_path / "m.gguf")
    ggufs.adapter(tmp_path / "lora.gguf", SMALL["layers"], SMALL["hidden"])
    assert dry_run(modelfile(tmp_path, "FROM ./m.gguf", "ADAPTER ./lora.gguf")).outcome == outcome


def test_its_own_runner_misses_a_tensor_of_a_large_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_NEW_ENGINE", "1")
    model = ggufs.renamed(ggufs.loadable(tmp_path / "m.gguf", LARGE), b"blk.38.ffn_up", b"blk.38.ffn_xx")
    assert dry_run(model).failure.cause == "model.files"


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ if .Prompt }}{{ .Prompt }}", "unexpected EOF"), ("{{ range .Messages }}{{ .Text }}{{ end }}", "field Text")],
)
def test_a_template_that_cannot_be_parsed_or_rendered_is_refused(tmp_path, template, words):
    ggufs.loadable(tmp_path / "m.gguf")
    failure = dry_run(modelfile(tmp_path, "FROM ./m.gguf", f'TEMPLATE """{template}"""')).failure
    assert failure.cause == "model.files" and words in failure.evidence[0]


def test_the_commands_variables_reach_the_server(tmp_path):
    run = dry_run(ggufs.loadable(tmp_path / "m.gguf"), command=["OLLAMA_ORIGINS=example.com", "ollama", "serve"])
    assert run.failure.cause == "engine.flags" and "bad origin" in run.failure.evidence[0]


def _reach_out(scratch, port, results):
    from doctor.engines.ollama.startup.isolation import isolate

    def works(action):
        try:
            action()
        except OSError:
            return False
        return True

    isolate(scratch)
    own = socket.create_server(("127.0.0.1", 0))
    connects = [works(lambda to=to: socket.create_connection(("127.0.0.1", to))) for to in (own.getsockname()[1], port)]
    results.send([*connects, works(lambda: socket.socket(socket.AF_UNIX))])


def test_it_has_a_loopback_of_its_own_and_nothing_else(tmp_path):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with socket.create_server(("127.0.0.1", 0)) as outside:
        arguments = (tmp_path, outside.getsockname()[1], sender)
        multiprocessing.get_context("fork").Process(target=_reach_out, args=arguments).start()
        assert receiver.poll(30) and receiver.recv() == [True, False, False]
