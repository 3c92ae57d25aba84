"""A script that stands on PATH for a native server is no damaged binary."""

import shutil

import pytest

from tests.support.deploys import cli_report, finding
from tests.support.ollama import add_model


def on_path(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:/usr/bin:/bin"}


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
def test_a_wrapped_llama_server_is_asked_and_not_scanned(tmp_path, smol_gguf):
    env = on_path(tmp_path, "llama-server", f'#!/bin/sh\nexec {shutil.which("llama-server")} "$@"')
    _, report = cli_report("--depth", "dry-run", "--device", "cpu", "--", "llama-server", "-m", smol_gguf, env=env)
    assert (report["verdict"], report["depth_reached"]) == ("pass", "dry-run")
    assert finding(report, "binary.links")["status"] == "skip"
    assert any("the program that it starts" in note for note in report["not_checked"])


def test_a_wrapper_that_sets_ollamas_variables_is_not_taken_for_ollama(tmp_path, smol_gguf):
    add_model(tmp_path / "store", "registry.ollama.ai/library/smol:latest", smol_gguf)
    env = on_path(tmp_path, "ollama", "#!/bin/sh\nexport OLLAMA_NUM_PARALLEL=2\necho ollama version is 0.24.0")
    env["OLLAMA_MODELS"] = str(tmp_path / "store")
    code, report = cli_report("--depth", "static", "--gpu", "L4", "--", "ollama", "run", "smol", env=env)
    assert (code, report["plan"]["device"]) == (0, "cuda")
    assert any("the program that it starts" in note for note in report["not_checked"])


@pytest.mark.parametrize("text", ["Not Found" * 20, "#!/absent/sh\n" + "true\n" * 20], ids=["download", "interpreter"])
def test_a_file_that_cannot_be_started_fails(tmp_path, smol_gguf, text):
    env = on_path(tmp_path, "llama-server", text)
    _, report = cli_report("--depth", "static", "--device", "cpu", "--", "llama-server", "-m", smol_gguf, env=env)
    assert finding(report, "binary.links")["status"] == "fail"
