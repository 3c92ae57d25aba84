"""--cluster on three real Ray nodes, in network namespaces of their own. Their GPUs are the stand-in driver's."""

import json
import subprocess
import time

import pytest

import doctor
from tests.support import driver, ray_nodes
from tests.support.ray_nodes import HEAD, Cluster, eventually, finished

pytestmark = pytest.mark.skipif(not ray_nodes.can_be_built(), reason="needs user and network namespaces, and ip")

ON_CPUS = ("--device", "cpu")
HOLD_EVERY_GPU = f"""
import ray, sys
ray.init("{HEAD}")
group = ray.util.placement_group([{{"GPU": 1}}] * 3)
group.wait(60)
print(flush=True)
sys.stdin.read()
"""
# As on a stuck mount. A visitor that was stopped from outside could have answered first.
STALL_THE_VISITOR = """
import sys, time
if sys.orig_argv[-1].endswith("ray.node_agent"):
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster(standin_driver):
    with Cluster([(standin_driver([driver.H100]), 1)] * 3) as running:
        yield running


def of_the_whole(report, status):
    return [each for each in report["findings"] if each["status"] == status]


def test_an_all_reduce_passes_on_a_sound_network_and_nothing_is_left(cluster, tmp_path):
    code, report = cluster.check(*ON_CPUS, "--depth", "probe")
    assert (code, report["kind"], report["depth_reached"]) == (0, "set", "probe")
    assert report["reports"][0]["name"] == "10.77.0.1"
    assert {each["facts"]["stack"]["python"] for each in report["reports"]} == {cluster.python}
    assert "An all-reduce by Gloo across 3 nodes arrives intact" in [each["summary"] for each in report["findings"]]
    assert cluster.env["RAY_AUTH_TOKEN"] not in json.dumps(report)
    eventually(lambda: not cluster.leftovers())
    (tmp_path / "set.json").write_text(json.dumps(report))
    assert json.loads(doctor.check(replay=tmp_path / "set.json").to_json())["findings"] == report["findings"]


def test_a_host_name_that_resolves_to_loopback_is_named_and_the_fix_names_the_interface(cluster):
    cluster.nodes[1].resolve_to("127.0.1.1")
    try:
        code, report = cluster.check(*ON_CPUS)
    finally:
        cluster.nodes[1].resolve_to(cluster.nodes[1].address)
    (cause,) = of_the_whole(report, "fail")
    assert (code, cause["id"], cause["summary"]) == (1, "cluster.network", "Gloo would listen on loopback on 10.77.0.2")
    assert cause["fix"]["command"] == "export GLOO_SOCKET_IFNAME=eth0"


def test_a_blocked_link_is_named(cluster):
    cluster.nodes[1].run("ip route add prohibit 10.77.0.3/32")
    try:
        code, report = cluster.check(*ON_CPUS, "--depth", "probe")
    finally:
        cluster.nodes[1].run("ip route del prohibit 10.77.0.3/32")
    (cause,) = of_the_whole(report, "fail")
    assert (code, report["root_cause"]) == (1, "cluster.network")
    assert "10.77.0.2 to 10.77.0.3" in cause["summary"] and "10.77.0.1" not in cause["summary"]


def test_nodes_are_seen_while_another_job_holds_every_gpu(cluster, llama_8b, tmp_path):
    holder = [*cluster.nodes[0].enter, cluster.python, "-c", HOLD_EVERY_GPU]
    with subprocess.Popen(holder, env=cluster.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old_server:
        old_server.stdout.readline()
        command = ("vllm", "serve", llama_8b, "-pp", 3, "--distributed-executor-backend", "ray")
        code, report = cluster.check("--engine-version", "0.35.0", "--depth", "static", "--", *command)
    (cause,) = of_the_whole(report, "fail")
    assert (code, cause["id"]) == (1, "cluster.placement") and "--assume-idle" in cause["fix"]["text"]
    assert [[gpu["ordinal"] for gpu in each["facts"]["machine"]["gpus"]] for each in report["reports"]] == [[0]] * 3
    (tmp_path / "set.json").write_text(json.dumps(report))
    idle = doctor.check(replay=tmp_path / "set.json", assume_idle=True)
    assert (idle.exit_code, [each.request.assignment.first_rank for each in idle.reports]) == (0, [0, 1, 2])


def test_a_cluster_that_refuses_the_token_is_not_judged(cluster):
    code, report = cluster.check("--timeout", "30", env={"RAY_AUTH_TOKEN": "0123456789abcdef" * 4})
    assert (code, report["reports"]) == (3, [])
    assert "RAY_AUTH_TOKEN" in report["findings"][0]["fix"]["text"]


def test_nothing_is_left_when_the_doctor_is_killed(cluster):
    with cluster.begin_check(*ON_CPUS, "--depth", "probe") as running:
        eventually(lambda: all(node.running("ray.node_agent") for node in cluster.nodes))
        running.kill()
    eventually(lambda: not cluster.leftovers())


def test_a_node_that_is_killed_and_one_that_hangs_are_named_and_the_rest_is_judged(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALL_THE_VISITOR)
    stalling = ({"PYTHONPATH": str(tmp_path)}, 0)
    with Cluster([({}, 0), stalling, stalling]) as own:
        began, running = time.monotonic(), own.begin_check("--json", *ON_CPUS, "--timeout", "10")
        eventually(lambda: own.nodes[1].running("ray.node_agent"))
        eventually(lambda: own.nodes[2].running("ray.node_agent"))
        own.nodes[2].kill()
        code, report = finished(running)
        assert time.monotonic() - began < 120  # which is how long it would wait without --timeout
        eventually(lambda: not own.nodes[1].running("ray.node_agent"))
    said = {each["name"]: (each["verdict"], each["findings"][0]["summary"]) for each in report["reports"]}
    assert (code, said["10.77.0.1"][0]) == (1, "pass")
    assert said["10.77.0.2"] == ("incomplete", "Node 10.77.0.2 did not answer in 20 s")
    assert said["10.77.0.3"] == ("fail", "Node 10.77.0.3, or Ray's worker on it, died during the check")
