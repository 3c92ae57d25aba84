"""An output loses nobody's file, and a stream that fails changes no verdict."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.deploys import LLMDOCTOR, cli

FORMATS = Path(__file__).parents[1] / "formats"
SUFFIXES = ("txt", "json", "md", "xml")
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


def what_if(model, *more):
    return ("check", "--gpu", "L4", "--engine", "vllm", "--model-id", model, *more)


def in_shell(arguments, redirection, **options):
    line = f"{shlex.join(map(str, [LLMDOCTOR, *arguments]))} {redirection}"
    return subprocess.run(["sh", "-c", line], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", None),
        ("other.json", '{"schema_version": 1, "kind": "Deployment"}'),
        ("README.md", "## PASS rates\n"),
        ("requirements.txt", "llmdoctor\n"),
        ("tests.txt", "PASS test_one\n"),
        ("junit.xml", '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'),
        ("late.txt", "\n" * 5000 + "notes"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_that_is_not_the_doctors_is_never_replaced(tiny, name, content):
    file = tiny / name
    before = content or file.read_text()
    file.write_text(before)
    done = cli(*what_if(tiny, "-o", file))
    assert (done.returncode, done.stdout, file.read_text()) == (2, "", before)
    assert "which is not a report or a snapshot" in done.stderr


def test_neither_a_snapshot_nor_a_found_config_replaces_one_even_through_a_link(tiny, tmp_path):
    before = (tiny / "config.json").read_text()
    (tmp_path / "report.json").symlink_to(tiny / "config.json")
    (tmp_path / "llmdoctor.toml").write_text("output = 'report.json'")
    snapshot, check = cli("snapshot", "-o", tiny / "config.json"), cli(*what_if(tiny), cwd=tmp_path)
    assert (snapshot.returncode, check.returncode, (tiny / "config.json").read_text()) == (2, 2, before)
    assert "llmdoctor.toml: output would overwrite report.json" in check.stderr


def test_the_last_runs_report_is_replaced_in_each_format(tiny, llama_70b, tmp_path):
    files = [tmp_path / f"r.{suffix}" for suffix in SUFFIXES]
    outputs = [word for file in files for word in ("-o", file)]
    (tmp_path / "log").write_text("RuntimeError: CUDA out of memory")
    runs = [what_if(tiny), what_if(llama_70b), ("explain", tmp_path / "log"), what_if(tiny)]
    assert [cli(*arguments, *outputs).returncode for arguments in runs] == [0, 1, 1, 0]
    assert [file.name for file in files if "FAIL" in file.read_text() or '"fail",' in file.read_text()[:300]] == []


def test_an_empty_file_an_old_report_and_one_that_a_shell_or_a_tool_saved_are_replaced(tiny, tmp_path):
    old = json.loads((FORMATS / "report-1.json").read_text())
    (tmp_path / "empty.json").touch()
    (tmp_path / "sorted.json").write_text(json.dumps(old, sort_keys=True), encoding="utf-16")
    (tmp_path / "cut.json").write_text((FORMATS / "report-1.json").read_text()[:500])
    (tmp_path / "released.txt").write_text(" PASS  The static checks passed\n")
    in_shell(what_if(tiny), "> saved.txt 2>&1", cwd=tmp_path, env=os.environ | {"FORCE_COLOR": "1"})
    names = ("empty.json", "sorted.json", "cut.json", "released.txt", "saved.txt")
    assert cli(*what_if(tiny), *(word for name in names for word in ("-o", name)), cwd=tmp_path).returncode == 0


def test_an_open_file_and_a_step_summary_are_added_to(tiny, tmp_path):
    log, summary = tmp_path / "log", tmp_path / "summary.md"
    for file in (log, summary):
        file.write_text("earlier\n")
    assert json.loads(cli("snapshot", "-o", "/dev/stdout").stdout)["kind"] == "snapshot"
    assert in_shell(["snapshot", "-o", "/dev/stdout"], f">> {log}").returncode == 0
    assert cli(*what_if(tiny, "-o", summary), env={"GITHUB_STEP_SUMMARY": str(summary)}).returncode == 0
    assert log.read_text().startswith("earlier\n{")
    assert summary.read_text().startswith("earlier\n## PASS")


@needs_full_device
def test_a_full_disk_gets_a_message_from_every_command(tiny, tmp_path):
    report = FORMATS / "report-1.json"
    (tmp_path / "full.json").symlink_to("/dev/full")
    printing = (["snapshot"], ["diff", report, report], ["diff", report, report, "--json"], ["checks"], ["--help"])
    writing = (["snapshot", "-o", "/dev/full"], what_if(tiny, "-o", tmp_path / "full.json"))
    done = [in_shell(each, "> /dev/full") for each in (*printing, what_if(tiny, "-o", tmp_path / "kept.json"))]
    for each in [*done, *(in_shell(arguments, "") for arguments in writing)]:
        assert (each.returncode, "Traceback" in each.stderr) == (2, False)
        assert each.stderr.endswith("could not be written: No space left on device.\n")
    assert json.loads((tmp_path / "kept.json").read_text())["verdict"] == "pass"


@pytest.mark.parametrize("redirection", ["2>&-", pytest.param("2> /dev/full", marks=needs_full_device), "<&- 2>&-"])
def test_a_standard_error_that_takes_nothing_changes_no_exit_status(tiny, llama_70b, redirection):
    env = os.environ | {"GITHUB_ACTIONS": "true"}
    calls = [what_if(tiny, "--json"), what_if(llama_70b, "--json"), what_if(""), ["check", "--nonsense"]]
    done = [in_shell(arguments, redirection, env=env) for arguments in calls]
    assert [each.returncode for each in done] == [0, 1, 2, 2]
    assert [each.stdout and json.loads(each.stdout)["verdict"] for each in done] == ["pass", "fail", "", ""]


def test_nor_does_one_whose_reader_has_left_or_a_closed_standard_output(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([LLMDOCTOR, *map(str, what_if(tiny))], stdout=subprocess.PIPE, stderr=writer)
    os.close(writer)
    assert (done.returncode, in_shell(what_if(tiny), ">&-").returncode) == (0, 0)
