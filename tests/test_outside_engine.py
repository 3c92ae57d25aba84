"""An engine that another project ships, through the same entry point as the built-in ones."""

import json
import re
from pathlib import Path

import pytest

from tests.support.deploys import cli, cli_report, finding
from tests.support.plugins import install

PAGE = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
SOURCE = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
RELEASES = re.search(r"```toml\n(newest.*?)```", PAGE, re.S)[1]
LOGS = """
mentions = 'tinyserve'
[wordings]
gpu-memory-full = ['the slots do not fit']
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "releases.toml").write_text(RELEASES)
    (tmp_path / "logs.toml").write_text(LOGS)
    source = SOURCE.replace(
        '    name = "tiny"\n', '    name = "tiny"\n    logs = Path(__file__).with_name("logs.toml")\n'
    )
    return install(tmp_path, source, engines={"tiny": "Tiny", "gone": "Missing"})


def check(env, version, command):
    return cli_report("--gpu", "L4", "--engine-version", version, "--", *command.split(), env=env)


def test_its_launch_command_is_read_and_judged(env, llama_8b):
    code, report = check(env, "2.0", f"tinyserve --model {llama_8b} --length 4k --slots 2 --quiet --odd")
    assert (code, report["plan"]["engine"], report["request"]["options"]) == (0, "tiny", {"slots": 2})
    assert report["memory"]["kv_bytes"] == 2 * 4000 * 131072
    assert "These flags are not modelled: --odd." in report["not_checked"]


@pytest.mark.parametrize(("version", "slots", "status"), [("1.4", 8, "fail"), ("2.0", 8, "pass"), ("9.0", 99, "warn")])
def test_its_rules_follow_its_releases_and_age(env, tiny, version, slots, status):
    _, report = check(env, version, f"tinyserve --model {tiny} --slots {slots}")
    assert finding(report, "engine.flags")["status"] == status


def test_a_fix_is_written_in_its_flags(env, llama_8b):
    code, report = check(env, "2.0", f"tinyserve --model {llama_8b} --slots 16")
    assert (code, report["root_cause"]) == (1, "memory.vram")
    command = finding(report, "memory.vram")["fix"]["command"]
    assert re.fullmatch(rf"tinyserve --model {llama_8b} --slots 16 --length \d+", command)
    assert check(env, "2.0", command)[0] == 0


def test_its_logs_are_explained(env):
    done = cli("explain", "-", "--json", input="tinyserve --model m\nRuntimeError: the slots do not fit\n", env=env)
    report = json.loads(done.stdout)
    assert (report["root_cause"], report["facts"]["command"]) == (
        "memory.vram",
        "llmdoctor check --engine tiny --model-id m",
    )


def test_one_that_cannot_be_loaded_is_named_and_spoils_no_other(env):
    assert "could not be loaded: AttributeError" in cli("check", "--engine", "list", env=env).stdout
    done = cli("check", "--engine", "gone", env=env)
    assert (done.returncode, "The engine gone could not be loaded" in done.stderr) == (2, True)
