"""The thing that is judged is a value: not this process, its variables or its root."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import doctor
from doctor.hub_settings import hub_settings
from doctor.software.installed.interpreter import Interpreter
from doctor.software.installed.stack import Interests, read_stack
from doctor.target import Target
from tests.support import checkpoints
from tests.support.compiled import library
from tests.support.deploys import cli_report
from tests.support.hub import COMMIT, TOKEN
from tests.support.plugins import install


def what_if(variables, model="acme/tiny"):
    return doctor.check(gpu="L4", command=f"env -u HF_HUB_CACHE {variables} vllm serve {model}")


@pytest.mark.parametrize("threads", [1, 6])
def test_calls_share_no_cache_token_or_offline_mode(hub, tmp_path, threads):
    repo = tmp_path / "full/hub/models--acme--tiny"
    checkpoints.llama(repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    hub.gated.add("acme/tiny")
    expected = {
        f"HF_HUB_OFFLINE=1 HF_HOME={tmp_path}/full": None,
        f"HF_HUB_OFFLINE=1 HF_HOME={tmp_path}/empty": "not-cached",
        f"HF_ENDPOINT={hub.url} HF_HOME={tmp_path}/empty HF_TOKEN={TOKEN}": None,
        f"HF_ENDPOINT={hub.url} HF_HOME={tmp_path}/empty HF_TOKEN=": "gated",
    }
    before = dict(os.environ)
    with ThreadPoolExecutor(threads) as pool:
        reports = list(pool.map(what_if, [*expected] * 2))
    assert [each.facts.model.access and each.facts.model.access.kind for each in reports] == [*expected.values()] * 2
    assert dict(os.environ) == before


def test_the_commands_own_proxy_and_saved_token_are_used(hub, tmp_path):
    hub.gated.add("acme/tiny")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    variables = f"HF_HOME={tmp_path} HF_TOKEN= HF_ENDPOINT=http://localhost:9 http_proxy={hub.url}"
    assert what_if(f"{variables} no_proxy=").verdict == "pass"
    assert what_if(f"{variables} no_proxy=localhost").verdict == "incomplete"


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"XDG_CACHE_HOME": "/x", "HF_HUB_OFFLINE": "Yes"},
        {"HF_HOME": "~/hf", "HF_ENDPOINT": "http://localhost:9/", "TRANSFORMERS_OFFLINE": "1"},
        {"HF_HOME": "$BASE/hf", "BASE": "/b", "HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_OFFLINE": "0"},
        {"HF_HUB_CACHE": "/new", "HUGGINGFACE_HUB_CACHE": "/old", "HF_TOKEN_PATH": "~/t"},
    ],
)
def test_the_hubs_variables_mean_what_they_mean_to_its_library(env):
    env = env | {"HOME": "/home/someone"}
    names = "c.ENDPOINT, c.HF_HUB_CACHE, c.HF_TOKEN_PATH, c.HF_HUB_OFFLINE"
    script = f"import json; from huggingface_hub import constants as c; print(json.dumps([{names}]))"
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    ours = hub_settings(Target(Target.here().root, env, Target.here().platform))
    assert [ours.endpoint, str(ours.cache), str(ours.token_file), ours.offline] == theirs


def test_another_root_is_read_by_its_own_links_paths_and_programs(tmp_path):
    helper = library(tmp_path / "opt/real/libhelper.so", "int helper(void) { return 1; }")
    library(tmp_path / "site/ext.so", "int helper(void); int call(void) { return helper(); }", helper, "-nostdlib")
    (tmp_path / "opt/lib").symlink_to("/opt/real")
    (tmp_path / "site/numpy-9.9.dist-info").mkdir()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gcc").symlink_to(shutil.which("gcc"))

    def read(**env):
        target = Target(tmp_path, {"PATH": "/bin", **env}, Target.here().platform)
        return read_stack("/bin/python", Interpreter("/bin/python", ["/site"], [".so"]), Interests(), target)

    def missing(stack):
        return {name for each in stack.libraries for problem in each.link_problems for name in problem.names}

    assert read().packages == {"numpy": "9.9"}
    assert read().toolchain.compiler is None
    assert missing(read()) == {"libhelper.so"}
    assert missing(read(LD_LIBRARY_PATH="/opt/lib")) == {"libc.so.6"}  # the host's does not count


def test_no_link_leads_out_of_a_root(tmp_path):
    (tmp_path / "up").symlink_to("../../..")
    (tmp_path / "loop").symlink_to("loop")
    target = Target(tmp_path, {}, Target.here().platform)
    assert target.file("/up/etc/passwd") == tmp_path / "etc/passwd"
    assert not target.file("/loop/x").exists()


def test_a_plugins_observer_may_ask_for_the_target(tmp_path, tiny):
    env = install(tmp_path, "def see(request, target):\n    return target.env['COLOUR']", observers={"colour": "see"})
    _, report = cli_report("--gpu", "L4", "--", "COLOUR=teal", "vllm", "serve", tiny, env=env)
    assert report["facts"]["extra"] == {"colour": "teal"}
