"""How ranks are placed on a cluster's nodes, and what is said of the nodes together."""

import pytest
from msgspec.structs import replace

import doctor
from doctor.facts import Request
from doctor.facts.cluster import Node, RankAssignment, Traffic, Unreached
from doctor.facts.machine import DriverError
from doctor.facts.network import Interface, Network
from doctor.facts.report import Observations
from doctor.facts.runs import KernelResult
from doctor.facts.source import Source
from doctor.machines.local.network import observe_network
from doctor.pipeline.deployment import Batch, Deployment
from doctor.pipeline.judge import judge, judge_batch
from doctor.pipeline.placement.ranks import assign_ranks
from doctor.pipeline.session import Session
from doctor.pipeline.software import Recorded
from doctor.pipeline.sources.cluster import _unseen
from doctor.progress import Progress
from doctor.runners.ray.cluster import RayNode
from doctor.target import Target
from tests.support import checkpoints
from tests.support.deploys import DRIVER, engine_stack, facts_of, judged, machine

RAY = "--distributed-executor-backend ray --max-model-len 4096"
LOOPBACK = Interface(name="lo", address="127.0.0.1", prefix=8)


def interface(name, address, **changes):
    return Interface(name=name, address=address, prefix=24, **changes)


def cluster(model, flags, *nodes, version="0.35.0", given=None):
    """Each node is a mapping of what sets it apart from one with two H100s on eth0."""
    sites = []
    for number, own in enumerate(nodes, 1):
        address, cards = f"10.0.0.{number}", own.get("cards", ["H100"] * 2)
        network = Network(
            namespace=own.get("namespace", address),
            interfaces=(LOOPBACK, *own.get("first", ()), interface("eth0", address, megabits=10_000)),
            **{"named_address": address, "outward_address": address} | own.get("network", {}),
        )
        software = engine_stack("vllm", own.get("version", version))
        software = replace(software, packages=software.packages | {"ray": "2.50.0"} | own.get("packages", {}))
        facts = facts_of(
            machine(*cards, **own.get("machine", {})), None, software, f"vllm serve {own.get('model', model)} {flags}"
        )
        node = Node(
            address=address,
            gpus=own.get("gpus", len(cards)),
            network=network,
            given_variables=given or {},
            traffic=own.get("traffic"),
            is_own=own.get("is_own", False),
        )
        seen = Observations(machine=facts.machine, stack=facts.stack, model=facts.model, node=node)
        request = sites[0].workload if sites else replace(facts.request, cluster="auto")
        assignment = RankAssignment(name=address, source=Source("auto", 0), offered_gpus=node.gpus)
        sites.append(Deployment(request, Recorded(), seen, assignment))
    report = judge_batch(Batch(assign_ranks(sites)), Session(Target.here(), Progress()))
    assert not [each for each in report.findings if each.status == "error"]
    return report


def problems(report):
    return [(each.id, each.status, each.subject) for each in report.findings if each.status in ("warn", "fail")]


def test_each_node_is_judged_for_the_stage_that_it_would_hold(llama_70b):
    report = cluster(llama_70b, f"-tp 2 -pp 2 {RAY}", {}, {})
    first, last = report.reports
    assert (report.verdict, first.request.assignment.ranks, last.request.assignment.ranks) == (
        "pass",
        "ranks 0 to 1",
        "ranks 2 to 3",
    )
    whole = sum(first.facts.model.checkpoint.weight_files.values())
    assert [each.memory.weights_bytes for each in report.reports] == pytest.approx([whole / 4] * 2, rel=0.01)
    small = cluster(llama_70b, f"-tp 2 -pp 2 {RAY}", {}, {"cards": ["L4"] * 2})
    assert [each.root_cause for each in small.reports] == [None, "memory.vram"]
    assert "--tensor-parallel-size" not in judged(small.reports[1]).text("memory.vram")


@pytest.mark.parametrize(
    ("flags", "gpus", "ranks"),
    [
        (f"-tp 2 {RAY}", [1, 2, 4], ["idle", "", ""]),
        (f"-tp 2 -pp 2 {RAY}", [0, 2, 2], ["idle", "ranks 0 to 1", "ranks 2 to 3"]),
        (f"-pp 5 {RAY}", [1, 4], ["rank 4", "ranks 0 to 3"]),
        ("-tp 2 -pp 2 --nnodes 2 --master-addr 10.0.0.1", [4, 2], ["ranks 0 to 1", "ranks 2 to 3"]),
        ("-dp 4 -dpl 2", [2, 2], ["ranks 0 to 1", "ranks 2 to 3"]),
    ],
)
def test_ranks_are_placed_as_the_engine_would(llama_8b, flags, gpus, ranks):
    report = cluster(llama_8b, flags, *({"cards": ["H100"] * count} for count in gpus))
    assert ["idle" if each.request.is_idle else each.request.assignment.ranks for each in report.reports] == ranks
    assert report.verdict == "pass"


def test_a_spare_node_that_ray_may_choose_is_judged_too(llama_70b):
    report = cluster(llama_70b, f"-tp 2 -pp 2 {RAY}", {}, {}, {"cards": ["L4"] * 2})
    assert (report.root_cause, report.reports[2].request.assignment.role) == ("memory.vram", "spare")


@pytest.mark.parametrize(
    ("version", "flags", "says"),
    [
        ("0.35.0", f"-tp 4 -pp 2 {RAY}", "needs 8 GPUs, and its machines offer 4"),
        ("0.35.0", "-tp 2 -pp 3 --nnodes 3 --master-addr 10.0.0.1", "is for 3 machines, and has 2"),
        ("0.13.0", "-tp 2 -pp 2", "--distributed-executor-backend ray"),
        ("0.12.0", "-tp 2 -pp 2", None),
        ("0.35.0", f"-tp 2 -dp 2 {RAY}", "--data-parallel-backend ray"),
        ("0.35.0", "-tp 2 -dp 2 --data-parallel-backend ray", None),
    ],
)
def test_ranks_that_cannot_be_placed_fail(llama_8b, version, flags, says):
    report = cluster(llama_8b, flags, {}, {}, version=version)
    assert report.root_cause == ("cluster.placement" if says else None)
    assert (says or "fit 2 machines") in judged_whole(report, "cluster.placement")


def judged_whole(report, check_id):
    return " ".join(repr(each) for each in report.findings if each.id == check_id)


def test_a_node_whose_broken_driver_hides_its_gpus_from_ray_is_the_cause(llama_8b):
    broken = replace(DRIVER, nvml_error=DriverError(18, "mismatch"), cuda_error=DriverError(803, "mismatch"))
    report = cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", {}, {"cards": [], "machine": {"nvidia": broken}})
    assert (report.root_cause, report.reports[1].root_cause) == ("gpu.driver", "gpu.driver")


@pytest.mark.parametrize(
    ("flags", "network", "is_slow"),
    [
        ("-tp 4", {}, True),
        ("-tp 4", {"rdma_ports": ("mlx5_0:1",)}, False),
        ("-tp 4", {"rdma_ports": ("mlx5_0:1",), "variables": {"NCCL_IB_DISABLE": "1"}}, True),
        ("-tp 2 -pp 2", {}, False),
    ],
)
def test_tensor_parallelism_over_a_slow_link_is_a_warning(llama_8b, flags, network, is_slow):
    report = cluster(llama_8b, f"{flags} {RAY}", {"network": network}, {"network": network})
    assert problems(report) == [("cluster.placement", "warn", "link")] * is_slow
    assert ("to 2, with 2 pipeline stages" in judged_whole(report, "cluster.placement")) == is_slow


@pytest.mark.parametrize(
    ("odd", "found"),
    [
        ({"version": "0.28.0"}, [("fail", "vllm")]),
        ({"version": "0.35.0+cu129"}, [("warn", "vllm")]),
        ({"packages": {"nvidia-nccl-cu12": "2.21.5"}}, [("fail", "nvidia-nccl-cu12")]),
        ({"packages": {"transformers": "5.0.0"}}, [("warn", "transformers")]),
        ({"packages": {"black": "1"}}, []),
        ({"machine": {"nvidia": replace(DRIVER, version="590.1")}}, [("warn", "driver")]),
        ({"network": {"variables": {"NCCL_IB_DISABLE": "1"}}}, [("fail", "NCCL_IB_DISABLE")]),
        ({"network": {"variables": {"NCCL_DEBUG": "INFO", "NCCL_SOCKET_IFNAME": "eth"}}}, []),
    ],
)
def test_nodes_must_agree_where_it_matters(llama_8b, odd, found):
    usual = {"packages": {"nvidia-nccl-cu12": "2.27.3"}}
    report = cluster(
        llama_8b, f"-tp 2 -pp 2 {RAY}", usual, usual | odd | {"packages": usual["packages"] | odd.get("packages", {})}
    )
    assert problems(report) == [("cluster.consistent", *each) for each in found]


def test_another_model_at_the_same_path_fails(llama_8b, tmp_path):
    other = checkpoints.llama(tmp_path, checkpoints.LLAMA_8B | {"context": 131072}, shards=4)
    report = cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", {}, {"model": other})
    assert problems(report) == [("cluster.consistent", "fail", "model files")]


BRIDGE = interface("br-5f1", "172.18.0.1", is_local_bridge=True)


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        ({}, {"network": {"named_address": "127.0.1.1"}}, [("fail", "Gloo")]),
        ({}, {"network": {"named_address": None}}, [("fail", "Gloo")]),
        ({}, {"network": {"named_address": None, "variables": {"GLOO_SOCKET_IFNAME": "eth0"}}}, []),
        ({}, {"network": {"variables": {"GLOO_SOCKET_IFNAME": "eth"}}}, [("fail", "Gloo")]),
        ({}, {"network": {"variables": {"NCCL_SOCKET_IFNAME": "ens"}}}, [("fail", "NCCL")]),
        ({"first": [BRIDGE]}, {"first": [BRIDGE]}, [("fail", "NCCL")]),
        ({}, {"first": [BRIDGE]}, [("warn", "NCCL")]),
        ({}, {"network": {"named_address": "fd00::2"}}, [("fail", "Gloo")]),
        ({}, {"first": [interface("eno1", "192.168.1.2")]}, [("warn", "NCCL")]),
        ({"first": [interface("ib0", "10.9.0.1")]}, {"first": [interface("ib0", "10.9.0.2")]}, []),
        ({"first": [interface("docker0", "172.17.0.1")]}, {"first": [interface("docker0", "172.17.0.1")]}, []),
        ({"namespace": "one"}, {"namespace": "one", "network": {"named_address": None}}, []),
    ],
)
def test_the_addresses_that_gloo_and_nccl_pick(llama_8b, first, second, found):
    report = cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", first, second)
    assert problems(report) == [("cluster.network", *each) for each in found]
    assert all("_SOCKET_IFNAME=eth0" in each.fix.command for each in report.findings if each.fix)


@pytest.mark.parametrize(
    ("pattern", "address"),
    [
        ("", "10.9.0.1"),
        ("e", "10.1.0.1"),
        ("=eth1", "10.2.0.1"),
        ("=eth", None),
        ("^lo,eth1", "10.9.0.1"),
        ("^=lo,eth10", "10.2.0.1"),
    ],
)
def test_nccls_patterns(pattern, address):
    interfaces = (LOOPBACK, interface("eth10", "10.1.0.1"), interface("eth1", "10.2.0.1"), interface("ib0", "10.9.0.1"))
    assert Network(namespace="", interfaces=interfaces).nccl({"NCCL_SOCKET_IFNAME": pattern}).address == address


@pytest.mark.parametrize(("version", "cause"), [("0.19.0", "cluster.network"), ("0.21.0", None)])
def test_the_commands_variable_helps_only_where_the_engine_carries_it_to_its_workers(llama_8b, version, cause):
    unnamed = {"network": {"named_address": None}}
    report = cluster(
        llama_8b, f"-tp 2 -pp 2 {RAY}", unnamed, unnamed, version=version, given={"GLOO_SOCKET_IFNAME": "eth0"}
    )
    assert report.root_cause == cause
    assert ("does not reach vllm's workers" in judged_whole(report, "cluster.network")) == bool(cause)


@pytest.mark.parametrize(
    ("version", "found"), [("0.19.0", [("cluster.network", "fail", "VLLM_HOST_IP")]), ("0.21.0", [])]
)
def test_an_engine_that_guesses_its_addresses_needs_them_to_differ(llama_8b, version, found):
    no_route = {"network": {"outward_address": None}}
    assert problems(cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", no_route, no_route, version=version)) == found


def test_traffic_has_the_last_word_on_a_doubtful_interface(llama_8b):
    def result(error):
        return Traffic(reductions=(KernelResult(name="NCCL", owner="cluster.network", device="cuda:0", error=error),))

    def sent(first, second):
        apart = {"first": [interface("eno1", "192.168.1.2")], "traffic": second}
        return cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", {"traffic": first}, apart)

    assert sent(result(0), result(0)).verdict == "pass"
    assert problems(sent(result(0), result(0.5))) == [("cluster.network", "fail", "NCCL")]
    blocked = sent(Traffic(unreached=(Unreached("10.0.0.2", "192.168.1.2", "no answer"),)), Traffic())
    assert "export NCCL_SOCKET_IFNAME=eth0" in judged_whole(blocked, "cluster.network")


def test_bridges_and_rdma_are_read_from_sysfs(tmp_path):
    for folder in ("sys/class/net/lo/bridge", "sys/class/infiniband/mlx5_0/ports/1", "dev/infiniband"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state").write_text("4: ACTIVE\n")
    target = Target(tmp_path, {"NCCL_ALGO": "Ring", "HF_TOKEN": "x"}, Target.here().platform)
    without_device = observe_network(target)
    assert (without_device.rdma_ports, without_device.variables) == ((), {"NCCL_ALGO": "Ring"})
    assert without_device.holding("127.0.0.1").is_local_bridge
    for file in ("dev/infiniband/uverbs0", "sys/class/net/lo/brif/eno1", "sys/class/net/eno1/device"):
        (tmp_path / file).mkdir(parents=True)
    assert observe_network(target).rdma_ports == ("mlx5_0:1",)
    assert not observe_network(target).holding("127.0.0.1").is_local_bridge


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"cluster": "local"}, "must be `auto`"),
        ({"cluster": "http://head:8265"}, "must be `auto`"),
        ({"cluster": "auto", "gpu": "L4"}, "contradict"),
        ({"cluster": "auto", "depth": "warmup", "model_id": "a/b"}, "static or dry-run or probe"),
        ({"cluster": "auto", "file": __file__}, "--file never does"),
        ({"cluster": "auto", "command": "docker run vllm/vllm-openai --model a/b"}, "no `docker run`"),
    ],
)
def test_a_wrong_call_is_refused_before_ray_is_asked(settings, says):
    with pytest.raises(doctor.UsageError, match=says):
        doctor.check(**settings)


@pytest.mark.parametrize(
    ("own", "flags", "role", "cause"),
    [
        ({"cards": []}, f"-tp 2 -pp 2 {RAY}", "starter", "gpu.visible"),
        ({"cards": []}, f"-tp 2 {RAY}", "starter", "gpu.visible"),
        ({"cards": []}, "-tp 2", "alone", "gpu.visible"),
        ({"gpus": 0}, f"-tp 2 -pp 2 {RAY}", "starter", None),
        ({"gpus": 0, "model": "/absent/model"}, f"-tp 2 -pp 2 {RAY}", "starter", "model.access"),
    ],
)
def test_the_node_on_which_the_command_runs_is_judged_though_it_holds_no_rank(llama_8b, own, flags, role, cause):
    report = cluster(llama_8b, flags, {}, {}, own | {"is_own": True})
    assert (report.reports[2].request.assignment.role, report.root_cause) == (role, cause)


@pytest.mark.parametrize(("version", "ranks"), [("0.19.0", ["rank 1", "rank 0"]), ("0.21.0", ["", "no rank"])])
def test_an_older_release_puts_its_first_rank_where_it_is_started(llama_8b, version, ranks):
    report = cluster(llama_8b, f"-pp 2 {RAY}", {}, {"cards": ["H100"], "is_own": True}, version=version)
    assert [each.request.assignment.ranks for each in report.reports] == ranks


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("", "without"),
        ("--master-addr localhost", "loopback"),
        ("--master-addr=10.9.9.9", "no node has"),
        ("--master-addr head", None),
    ],
)
def test_each_command_must_be_told_where_the_first_machine_is(llama_8b, flag, says):
    report = cluster(llama_8b, f"-tp 2 -pp 2 --nnodes 2 {flag}", {}, {})
    assert problems(report) == ([("cluster.network", "fail", "--master-addr")] if says else [])
    assert (says or "") in judged_whole(report, "cluster.network")


def test_a_wrong_interface_in_the_command_is_to_be_mended_there(llama_8b):
    report = cluster(llama_8b, f"-tp 2 -pp 2 {RAY}", {}, {}, version="0.19.0", given={"NCCL_SOCKET_IFNAME": "ib0"})
    assert "For the server's command, set NCCL_SOCKET_IFNAME" in judged_whole(report, "cluster.network")


def test_a_node_that_was_dead_before_the_check_is_a_warning_of_its_own():
    listed = RayNode(id="a", address="10.0.0.9", is_alive=False, is_own=False, gpus=8, free_gpus=0)
    site = _unseen("10.0.0.9", listed, Request(cluster="auto", depth="probe"), {})
    report = judge(site, Session(Target.here(), Progress()))
    assert (report.verdict, site.assignment.offered_gpus) == ("warn", 0) and "10.0.0.9 is dead" in report.findings[
        0
    ].summary
