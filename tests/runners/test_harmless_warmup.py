"""The doctor's copy of an engine disturbs no other, reports to nobody, and leaves nothing behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from doctor.progress import Progress
from doctor.runners.server.started import start_and_question
from doctor.target import Target
from tests.runners.test_children import running, wait_until
from tests.support import standin_server
from tests.support.deploys import engine_stack, facts_of, machine

VERSIONS = {"tgi": "3.3.7", "vllm": "0.11.0", "sglang": "0.5.3"}
RECORD = """
import json, os, runpy, socket, sys
json.dump({"arguments": sys.argv[1:], "env": dict(os.environ)}, open(sys.argv[0] + ".json", "w"))
"""
# What the launcher does with its socket and its ports. The defaults are the test's own.
LAUNCHER = """
def setting(flag):
    assert sys.argv.count(flag) < 2, "the argument cannot be used multiple times"
    return sys.argv[sys.argv.index(flag) + 1] if flag in sys.argv else os.environ[flag[2:].upper().replace("-", "_")]
path = setting("--shard-uds-path") + "-0"
if os.path.exists(path):
    os.remove(path)
shard = socket.socket(socket.AF_UNIX)
shard.bind(path)
held = [socket.create_server(("127.0.0.1", int(setting(flag)))) for flag in ("--master-port", "--prometheus-port")]
"""
SERVE = f"runpy.run_path({standin_server.__file__!r}, run_name='__main__')"


def warm_up(folder, model, engine, command, script="", **env):
    """Gives the warm-up, and what the stand-in for the engine was started with."""
    program = folder / command.split()[0]
    program.write_text(f"#!{sys.executable}{RECORD}{script}{SERVE}")
    program.chmod(0o755)
    software = replace(engine_stack(engine, VERSIONS[engine]), python=str(folder / "python"))
    facts = facts_of(machine("L4"), None, software, command=f"{folder}/{command} {model}")
    warmup = start_and_question(facts, Target.here().with_variables(env), 60, Progress())
    return warmup, json.loads(Path(f"{program}.json").read_text())


@pytest.mark.parametrize("by_flags", [True, False])
def test_a_live_tgi_keeps_its_socket_and_its_ports(tmp_path, tiny, by_flags):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as live,
        socket.create_server(("127.0.0.1", 0)) as taken,
        socket.socket(socket.AF_UNIX) as router,
    ):
        path, port = f"{folder}/live", str(taken.getsockname()[1])
        live.bind(f"{path}-0")
        live.listen()
        flags = f"--shard-uds-path {path} --master-port={port} --prometheus-port {port}" if by_flags else ""
        env = {"SHARD_UDS_PATH": path, "MASTER_PORT": port, "PROMETHEUS_PORT": port}
        warmup, seen = warm_up(tmp_path, tiny, "tgi", f"text-generation-launcher {flags} --model-id", LAUNCHER, **env)
        assert (warmup.failure, warmup.served.answers) == (None, 3)
        router.connect(f"{path}-0")
    own = seen["arguments"][seen["arguments"].index("--shard-uds-path") + 1]
    assert not os.path.exists(os.path.dirname(own))


@pytest.mark.parametrize(
    ("engine", "command", "wanted", "dropped"),
    [
        ("vllm", "vllm serve", {"VLLM_NO_USAGE_STATS": "1", "PROMETHEUS_MULTIPROC_DIR": None}, None),
        (
            "tgi",
            "text-generation-launcher --usage-stats on --model-id",
            {"USAGE_STATS": "off", "DISABLE_USAGE_STATS": "true", "NGROK": None},
            "--usage-stats",
        ),
        ("sglang", "sglang serve --nccl-port 1 --model-path", {}, "--nccl-port"),
    ],
)
def test_no_statistics_are_sent_whatever_the_deploy_says(tmp_path, tiny, engine, command, wanted, dropped):
    env = {"VLLM_NO_USAGE_STATS": "0", "USAGE_STATS": "on", "NGROK": "true", "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    warmup, seen = warm_up(tmp_path, tiny, engine, command, DO_NOT_TRACK="0", **env)
    wanted = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0", **wanted}
    assert (warmup.failure, {name: seen["env"].get(name) for name in wanted}) == (None, wanted)
    assert dropped not in seen["arguments"]


def test_a_started_reranker_passes_and_an_unknown_kind_is_not_failed(tmp_path, tiny):
    assert warm_up(tmp_path, tiny, "vllm", "vllm serve", DIALECT="reranker")[0].served.task == "reranking"
    assert warm_up(tmp_path, tiny, "vllm", "vllm serve", DIALECT="unheard-of")[0].failure.inconclusive


@pytest.mark.parametrize("ending", ["wait", "exit 0"])
def test_a_killed_doctor_leaves_no_daemon_of_an_engines(tmp_path, ending):
    pids = tmp_path / "pids"
    daemon = f"setsid sh -c 'echo $$ >> {pids}; exec sleep 600' &"
    job = {"command": ["sh", "-c", f"{daemon} ({daemon}); {ending}"], "folder": "/", "env": {"PATH": os.defpath}}
    doctor = (
        "import os, time; from doctor.process import Child\n"
        f"child = Child.of_module('doctor.runners.server.supervisor', {job!r}, os.environ); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", doctor]) as process:
        try:
            wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
            family = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.kill()
    wait_until(lambda: not any(map(running, [*family, *map(int, pids.read_text().split())])))
