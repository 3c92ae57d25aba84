"""The warm-up against servers: real ones, and stand-ins for the ways in which they die."""

import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import doctor
from doctor.engines.engine import Serving
from doctor.engines.registry import engine_named
from doctor.facts.runs import Sample
from doctor.progress import Progress
from doctor.runners.private_places import free_port
from doctor.runners.server.started import start_and_question
from doctor.target import Target
from tests.support import ggufs, standin_server
from tests.support.deploys import SMOL, cli, engine_stack, facts_of, judged, machine
from tests.support.ggufs import needs_llama
from tests.support.standin_server import Server

MISLEADING = """cat >&2 <<END
Traceback (most recent call last):
  File "/srv/kernels.py", line 9, in forward
RuntimeError: CUDA error: no kernel image is available for execution on the device

The above exception was the direct cause of the following exception:

Traceback (most recent call last):
  File "/srv/model.py", line 3, in warmup
RuntimeError: Not enough memory to handle 20 total tokens with 10 prefill tokens.
END
exit 1"""


def running(word):
    return [each for each in psutil.process_iter(["cmdline"]) if str(word) in " ".join(each.info["cmdline"] or ())]


@needs_llama
@pytest.mark.live
def test_llama_server_is_started_questioned_and_stopped(smol_gguf):
    command = [
        "llama-server",
        "-m",
        smol_gguf,
        "-c",
        "512",
        "-t",
        "1",
        "-ngl",
        "0",
        "--port",
        "1",
        "--api-key",
        "open-sesame",
    ]
    report = doctor.check(command=command)
    assert (report.verdict, report.warmup.served.by, report.warmup.used) == ("pass", "llama.cpp", None), report.findings
    assert "Paris" in report.warmup.samples[0].text
    assert 300 < report.warmup.longest_prefill < 512
    assert not running(smol_gguf)


@needs_llama
@pytest.mark.live
def test_a_gguf_that_starts_and_answers_nonsense_fails(tmp_path):
    path = ggufs.smol(tmp_path / "m.gguf", lambda name, values: values * (float("nan") if "7.mlp.down" in name else 1))
    report = doctor.check(path, device="cpu", max_total_tokens=256)
    assert (report.verdict, report.root_cause[:7]) == ("fail", "warmup."), report.findings


@pytest.mark.live
def test_transformers_serve_is_the_one_that_answers():
    report = doctor.check(
        command=[Path(sys.executable).with_name("transformers"), "serve", SMOL, "--dtype", "float32"], device="cpu"
    )
    assert (report.verdict, report.warmup.served.answers) == ("pass", 3), report.findings
    assert "Paris" in report.warmup.samples[0].text


def start(folder, tiny, script, timeout=20, **settings):
    program = folder / "vllm"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    software = replace(engine_stack("vllm", "0.11.0"), python=str(folder / "python"))
    return start_and_question(
        facts_of(machine("L4"), tiny, software, engine="vllm", **settings), Target.here(), timeout, Progress()
    )


def test_without_a_command_one_is_built_and_its_whole_tree_is_torn_down(tmp_path, tiny):
    worker = f'setsid {sys.executable} -c "import time; time.sleep(99)" {tmp_path} &'
    script = f'echo "$@" > {tmp_path}/called\n{worker}\nsleep 1\nexec {sys.executable} {standin_server.__file__} "$@"'
    assert start(tmp_path, tiny, script, dtype="float16").served.answers == 3
    assert (tmp_path / "called").read_text().startswith(f"serve {tiny} --dtype float16 --host 127.0.0.1 --port ")
    assert not psutil.wait_procs(running(tmp_path), timeout=3)[1]


def test_a_built_command_loads_nothing_from_the_working_folder(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = f'echo "$PWD $2" > {tmp_path}/called\nexec {sys.executable} {standin_server.__file__} "$@"'
    assert start(tmp_path, "tiny", script).served.answers == 3
    folder, model = (tmp_path / "called").read_text().split()
    assert (folder != str(tmp_path), model) == (True, str(tiny))


def test_readiness_is_asked_at_the_engines_own_path(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(engine_named("vllm"), "serving", Serving(health_path=standin_server.NEVER_READY))
    warmup = start(tmp_path, tiny, f'exec {sys.executable} {standin_server.__file__} "$@"', timeout=2)
    assert "No answer in 2 s" in repr(warmup.failure)


@pytest.mark.parametrize(
    ("script", "cause", "words"),
    [
        (MISLEADING, "gpu.kernels", "no kernel image"),
        ("kill -ILL $$", "cpu.instructions", "SIGILL"),
        ("echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB'; exit 1", "memory.vram", "2 GiB"),
        (
            "echo 'KeyError: rope_kind'; echo 'RuntimeError: Engine core initialization failed.'; exit 1",
            "warmup.run",
            "rope_kind",
        ),
        ("sleep 60", "warmup.run", "No answer in 2 s"),
    ],
)
def test_a_death_at_start_up_gets_its_innermost_cause(tmp_path, tiny, script, cause, words):
    failure = start(tmp_path, tiny, script, timeout=2).failure
    assert (failure.cause, words in repr(failure)) == (cause, True), failure


@pytest.mark.parametrize("dialect", ["openai", "tgi"])
def test_a_running_server_and_the_rate_of_its_failures(dialect):
    with Server(dialect) as healthy, Server(dialect, garble_every=10) as flaky:
        assert doctor.check(url=f"{healthy.url}/v1/").verdict == "pass"
        assert "3 of 30 answers are garbled (10%)" in judged(doctor.check(url=flaky.url, repeat=10)).text(
            "warmup.output"
        )


def test_a_key_comes_from_the_environment_and_is_never_shown():
    with Server(key="right-key") as server:
        codes = [
            cli("check", "--url", server.url, "--api-key-env", "K", env={"K": key})
            for key in ("right-key", "wrong-one", "")
        ]
    assert [done.returncode for done in codes] == [0, 3, 2]
    assert "wrong-one" not in codes[1].stdout


def test_an_error_is_the_servers_fault_and_no_server_is_nobodys():
    with Server(error="CUDA error: no kernel image is available for execution on the device") as server:
        assert doctor.check(url=server.url).root_cause == "gpu.kernels"
    assert doctor.check(url=f"http://127.0.0.1:{free_port()}").verdict == "incomplete"
    with pytest.raises(doctor.UsageError, match="must be an address"):
        doctor.check(url="localhost:8000")


@pytest.mark.parametrize(
    ("text", "garbled"),
    [
        ("The !!!!!!!!!!!", True),
        (",\n\n,,,,,", True),
        ("<think>\n!!!!!!!!", True),
        ("", True),
        ("\n" * 12, False),
        ("Title\n========", False),
        ("Paris!!", False),
    ],
)
def test_what_counts_as_garbled(text, garbled):
    assert Sample(prompt="", text=text, tokens=12, distinct_tokens=3).is_garbled == garbled


def test_another_model_is_never_judged_in_place_of_the_one_named():
    with Server() as server:
        assert [doctor.check(name, url=server.url).verdict for name in ("served", "acme/other")] == [
            "pass",
            "incomplete",
        ]


def test_empty_answers_fail():
    with Server() as server:
        server.say = lambda *_: ""
        assert doctor.check(url=server.url).root_cause == "warmup.output"
