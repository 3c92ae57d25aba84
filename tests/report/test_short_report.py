"""The short report, on a terminal and from Python."""

import pickle
from xml.etree import ElementTree

import msgspec
import pytest

import doctor
from doctor.facts import Report
from tests.support import checkpoints
from tests.support.deploys import cli


def shown(*arguments):
    return cli("check", *arguments, env={"COLUMNS": "80"}).stdout


def flowed(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("card", "command", "kept"),
    [
        ("H100", "vllm serve {}", "is assumed: set --engine-version"),
        ("8xA100", "vllm serve {} -tp 8 --worker-cls auto", "taken as the 40 GB card"),
        ("GB10", "vllm serve {} --worker-cls auto", "not modelled: --worker-cls"),
        ("MI300X", "vllm serve {} --quantization torchao", "Whether torchao runs on AMD Instinct MI300X is not known"),
        ("L40S", "python -m sglang.launch_server --model {}", "sglang (not installed)"),
        ("L40S", "text-generation-launcher --model-id {} --dtype bfloat16", "host, driver"),
    ],
)
def test_a_passing_what_if_fits_fifteen_lines_and_keeps_its_limits(llama_8b, card, command, kept):
    text = shown("--gpu", card, "--", *command.format(llama_8b).split())
    lines = text.splitlines()
    assert lines[0].startswith(" PASS")
    assert len(lines) <= 15
    assert max(map(len, lines)) <= 80
    assert kept in flowed(text)
    assert "depth static" in lines[-1]


def test_verbose_has_every_finding_and_every_caveat(llama_8b):
    report = doctor.check(llama_8b, gpu="A100", engine="vllm")
    text = flowed(shown("-v", "--gpu", "A100", "--engine", "vllm", "--model", llama_8b))
    assert [each for each in (*report.not_checked, *(f.summary for f in report.findings)) if each not in text] == []


def test_a_passing_check_of_this_machine_is_short_too(tiny):
    lines = shown("--model", tiny, "--device", "cpu", "--depth", "static").splitlines()
    assert lines[0].startswith(" PASS")
    assert len(lines) <= 15


def test_a_failure_leads_with_its_cause_and_lists_no_passing_check(llama_8b):
    text = str(doctor.check(llama_8b, gpu="T4", engine="vllm"))
    marks = ["FAIL", "Root cause", "memory.vram", "Weights", "Fix:", "too much", "unchecked"]
    assert sorted(marks, key=text.index) == marks
    assert "model.files" not in text


def test_warnings_and_ignored_failures_stay(llama_8b):
    text = flowed(str(doctor.check(llama_8b, gpu="T4", engine="vllm", ignore="memory.vram")))
    assert "ignored memory.vram: It needs" in text
    assert "Warnings ! dtype.overflow" in text


def test_python_shows_a_report_briefly_and_it_is_still_a_report(llama_8b):
    report = doctor.check(llama_8b, gpu="T4", engine="vllm")
    read_back = msgspec.json.decode(msgspec.json.encode(report), type=Report)
    assert isinstance(report, Report)
    assert report == read_back == pickle.loads(pickle.dumps(report))
    assert report != msgspec.structs.replace(read_back, verdict="pass")
    assert repr(report) == repr(read_back)
    assert repr(report).startswith("<Report fail at depth static: memory.vram, 'It needs")
    assert len(repr(report)) < 200
    assert str(report) == shown("--gpu", "T4", "--engine", "vllm", "--model", llama_8b).rstrip()


def test_a_notebook_gets_html_in_which_a_models_text_stays_text(tmp_path):
    attack = "<img/src=x>&[red]"
    page = doctor.check(checkpoints.llama(tmp_path, model_type=attack), depth="static")._repr_html_()
    root = ElementTree.fromstring(f"<div>{page}</div>")
    assert {element.tag for element in root.iter()} == {"div", "pre", "span", "details", "summary"}
    assert attack in "".join(root.find("pre").itertext())
    assert "model.files" in "".join(root.find("details").itertext())
