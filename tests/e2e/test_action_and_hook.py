"""The GitHub action and the pre-commit hook, run as their platforms would run them."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.deploys import LLMDOCTOR, cli
from tests.support.manifests import deployment

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


@pytest.fixture
def checkout(tmp_path, hub):
    (tmp_path / "my deploy.yaml").write_text(deployment("--model acme/tiny"))
    (tmp_path / "llmdoctor/bin").mkdir(parents=True)
    (tmp_path / "llmdoctor/bin/llmdoctor").symlink_to(LLMDOCTOR)
    return tmp_path


def run_action(checkout, hub, inputs):
    step = ACTION["runs"]["steps"][-1]
    env = {
        name: inputs.get(re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1], "") for name, value in step["env"].items()
    }
    env |= {"RUNNER_TEMP": str(checkout), "GITHUB_OUTPUT": str(checkout / "outputs"), "HF_ENDPOINT": hub.url}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, cwd=checkout, env=os.environ | env, capture_output=True, text=True)


def test_the_action_passes_and_fails_with_the_deploy_and_reads_no_config_of_the_checkouts(checkout, hub):
    (checkout / "llmdoctor.toml").write_text('ignore = ["gpu.visible"]\n')
    assert run_action(checkout, hub, {"file": "my deploy.yaml\n"}).returncode == 0
    (checkout / "my deploy.yaml").write_text(deployment("--model acme/tiny -tp 2"))
    assert run_action(checkout, hub, {"file": "my deploy.yaml", "gpu": "2xH100"}).returncode == 1
    report = (checkout / "outputs").read_text().splitlines()[-1].removeprefix("report=")
    assert json.loads(Path(report).read_text())["root_cause"] == "gpu.visible"


def test_the_action_uses_each_input_and_needs_a_file(checkout, hub):
    used = re.findall(r"inputs\.(\S+)", " ".join(ACTION["runs"]["steps"][-1]["env"].values()))
    assert used == list(ACTION["inputs"])
    assert run_action(checkout, hub, {"file": "\n"}).returncode == 2


def test_the_hook_judges_the_repository(checkout, hub):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert re.search(hook["files"], "my deploy.yaml")
    done = cli(*shlex.split(hook["entry"])[1:], *hook["args"], cwd=checkout, env=hub.env)
    assert (done.returncode, "acme/tiny" in done.stdout) == (0, True)
