"""Whole dry runs of the engines that the tests have: transformers and llama.cpp."""

import contextlib
import json
import sys

import pytest

from doctor.models.hub import Hub
from doctor.models.staging import StagedHubCache
from doctor.target import Target
from tests.support import checkpoints, ggufs, startable
from tests.support.deploys import cli_report, finding
from tests.support.ggufs import needs_llama

pytestmark = [pytest.mark.live, pytest.mark.skipif(sys.platform != "linux", reason="the dry run needs Linux")]

DRY = ("--depth", "dry-run")


def test_a_hub_model_is_judged_from_its_small_files_and_leaves_nothing_behind(hub, tmp_path):
    hub.repos["acme/large"] = startable.llama(tmp_path / "large", startable.SMALL)
    (tmp_path / "temporary").mkdir()
    env = hub.env | {"TMPDIR": str(tmp_path / "temporary")}
    code, report = cli_report(*DRY, "--model-id", "acme/large", env=env)
    assert (code, report["depth_reached"]) == (0, "dry-run")
    assert report["facts"]["dry_runs"][0]["ranks"][0]["weights_bytes"] > 700e6 > 100 * hub.bytes_sent
    assert not (tmp_path / "hf").exists() and not list((tmp_path / "temporary").iterdir())


def test_the_default_warm_up_is_stopped_before_its_download(hub, tmp_path):
    hub.repos["acme/odd"] = startable.llama(tmp_path / "odd", startable.SMALL, pad_token_id=10**6)
    code, report = cli_report("--model-id", "acme/odd", env=hub.env)
    refusal = finding(report, report["root_cause"])
    assert (code, refusal["basis"], report["depth_reached"]) == (1, "engine", "dry-run")
    assert "Padding_idx" in refusal["evidence"][0] and hub.bytes_sent < 10e6


def test_a_package_that_breaks_at_import_is_named(tmp_path):
    model = startable.llama(tmp_path / "model", checkpoints.TINY)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "tokenizers.py").write_text("raise ValueError('built for another Python')")
    code, report = cli_report(*DRY, "--model-id", model, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (code, report["root_cause"]) == (1, "engine.packages")
    assert finding(report, "engine.packages")["subject"] == "tokenizers"


@needs_llama
def test_llama_cpp_gets_through_a_healthy_header(smol_gguf, hub):
    hub.repos["acme/smol"] = smol_gguf.parent
    for naming in (["-m", smol_gguf, "--no-mmap"], ["-hf", "acme/smol:F16"]):
        code, report = cli_report(*DRY, "--", "llama-server", *naming, env=hub.env)
        assert (code, report["depth_reached"]) == (0, "dry-run"), report["facts"]["dry_runs"]
    assert hub.bytes_sent < smol_gguf.stat().st_size / 10


@needs_llama
@pytest.mark.parametrize(
    ("arguments", "cause", "words"),
    [
        (["--temp", "warm"], "engine.flags", "--temp"),
        (["--numa", "bogus"], "engine.flags", "--numa"),
        (["--port=8080"], "engine.flags", "--port"),
        (["--api-key-file", "/absent"], "engine.flags", "/absent"),
        (["--override-kv", "tokenizer.ggml.pre=str:future"], "model.architecture", "pre-tokenizer"),
        (["--override-kv", "llama.block_count=int:31"], "engine.flags", "blk.30"),
    ],
)
def test_llama_cpp_refuses_in_its_own_words(smol_gguf, arguments, cause, words):
    code, report = cli_report(*DRY, "--", "llama-server", "-m", smol_gguf, *arguments)
    assert (code, report["root_cause"]) == (1, cause)
    assert words in json.dumps(finding(report, cause))


@needs_llama
def test_a_relative_folder_is_the_servers_own(smol_gguf):
    line = f"cd {smol_gguf.parent.name} && llama-server -m {smol_gguf.name} -sm none -ts 1"
    code, report = cli_report(*DRY, "--", "sh", "-c", line, cwd=smol_gguf.parent.parent)
    assert (code, report["depth_reached"]) == (0, "dry-run")


def test_every_small_file_is_staged_and_the_weights_are_sparse(hub, tmp_path):
    (hub.repos["acme/tiny"] / "vocab.bpe").write_text("a b")
    (hub.repos["acme/tiny"] / "banner.png").write_text("")
    with contextlib.closing(Hub(Target.here().with_variables(hub.env))) as client:
        StagedHubCache(client, tmp_path / "cache").add("acme/tiny", None)
    staged = {file.name: file.read_bytes() for file in (tmp_path / "cache").glob("*/snapshots/*/*")}
    assert staged == {
        file.name: file.read_bytes() for file in hub.repos["acme/tiny"].iterdir() if file.suffix != ".png"
    }


@needs_llama
def test_llama_cpp_refuses_a_file_without_a_vocabulary(tmp_path):
    model = ggufs.sparse(tmp_path / "bare.gguf", checkpoints.LLAMA_8B)
    code, report = cli_report(*DRY, "--ignore", "memory.ram", "--", "llama-server", "-m", model)
    assert (code, report["root_cause"]) == (1, "model.files")
