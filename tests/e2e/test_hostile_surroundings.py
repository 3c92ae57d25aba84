"""Hostile surroundings."""

import concurrent.futures
import json
import shutil
import subprocess

import pytest

from tests.support.deploys import LLMDOCTOR, cli, cli_report


def test_spaces_and_accents_under_an_ascii_locale_with_no_terminal(tmp_path, tiny):
    model = tiny.rename(tmp_path / "mön modèle")
    env = {
        "LANG": "C",
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "HOME": "/nonexistent",
        "TERM": None,
    }
    done = cli(
        "check",
        "--model-id",
        model,
        "--depth",
        "static",
        "--device",
        "cpu",
        "-o",
        model / "ré port.json",
        env=env,
        stdin=subprocess.DEVNULL,
    )
    assert (done.returncode, done.stdout.isascii()) == (0, True)
    assert json.loads((model / "ré port.json").read_text())["verdict"] == "pass"


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path):
    earlier = '{"schema_version": 1, "kind": "check", "tool_version": "0.1.0"}'
    script = f"""mount -t tmpfs -o size=8k none "$1" && echo "$2" > "$1/r.json" || exit 99
        "{LLMDOCTOR}" check --depth static -o "$1/r.json"; echo "exit $?"; cat "$1/r.json"; ls -A "$1" """
    if not shutil.which("unshare"):
        pytest.skip("there is no unshare")
    done = subprocess.run(
        ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh", tmp_path, earlier],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        pytest.skip("this kernel allows no namespaces")
    assert done.stdout.endswith(f"exit 2\n{earlier}\nr.json\n")
    assert "No space left" in done.stderr


def test_two_runs_at_once_write_one_whole_report(tmp_path, tiny):
    arguments = ("--model-id", tiny, "--depth", "static", "-o", tmp_path / "r.json")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reports = [report for _, report in pool.map(lambda n: cli_report(*arguments, "--context", n), (100, 200))]
    assert json.loads((tmp_path / "r.json").read_text()) in reports


def test_a_reader_that_has_left_costs_neither_the_files_nor_the_verdict(tmp_path, tiny):
    for kind in ("text", "json"):
        command = [
            LLMDOCTOR,
            "check",
            "--model-id",
            tiny,
            "--depth",
            "static",
            "--format",
            kind,
            "-o",
            tmp_path / f"{kind}.json",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.close()
        assert (process.returncode, (tmp_path / f"{kind}.json").exists()) == (0, True)


def test_a_hub_variable_that_its_client_cannot_read_is_a_usage_error(tiny):
    done = cli("check", "--model-id", tiny, "--depth", "static", env={"HF_HUB_ETAG_TIMEOUT": "1.5"})
    assert (done.returncode, "HF_HUB_" in done.stderr) == (2, True)
