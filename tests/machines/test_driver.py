"""The real pynvml binding and the real ctypes calls, against the stand-in driver."""

import os
import shutil

import psutil
import pytest

from doctor.facts.base import MIB
from doctor.machines.local import ask_driver, observe_machine
from doctor.target import Target
from tests.support.deploys import cli_report, finding, judge, stack
from tests.support.driver import A10G, CRASH, H100, HANG, T4


@pytest.fixture
def observe(standin_driver, tmp_path):
    def run(gpus, env=None, timeout=None, **settings):
        target = Target(tmp_path, standin_driver(gpus, **settings) | (env or {}), Target.here().platform)
        with ask_driver(target) as query:
            return observe_machine(query, target, timeout or 30)

    return run


@pytest.mark.parametrize("old_api", [0, 1])
def test_reads_capability_memory_and_who_holds_it(observe, old_api):
    machine = observe([A10G | {"used": 4000}], old_api=old_api)
    (gpu,) = machine.gpus
    assert (gpu.name, gpu.capability, gpu.ordinal) == ("NVIDIA A10G", (8, 6), 0)
    assert (gpu.total_bytes, gpu.free_bytes) == (22528 * MIB, 18528 * MIB)
    assert [(holder.pid, holder.bytes) for holder in gpu.holders] == [(os.getpid(), 4000 * MIB)]
    assert (machine.nvidia.version, machine.nvidia.cuda) == ("580.65.06", (13, 0))


def test_joins_by_uuid_when_cuda_numbers_differently(observe):
    machine = observe([T4 | {"used": 1000}, H100], order="1,0")
    first, second = machine.visible_gpus("nvidia")
    assert (first.index, first.name, first.free_bytes) == (1, H100["name"], 81059 * MIB)
    assert (second.index, second.free_bytes) == (0, 13860 * MIB)


@pytest.mark.parametrize(("mask", "visible"), [("1", [1]), ("", []), ("0,7,1", [0])])
def test_a_mask_hides_gpus_from_cuda_but_not_from_nvml(observe, mask, visible):
    machine = observe([T4, T4], {"CUDA_VISIBLE_DEVICES": mask})
    assert len(machine.gpus) == 2
    assert [gpu.index for gpu in machine.visible_gpus("nvidia")] == visible
    result = judge(machine, num_shard=2)
    assert result.root_cause == "gpu.visible"
    assert "CUDA_VISIBLE_DEVICES" in result.text("gpu.visible")


def test_a_mig_instance_has_its_own_memory(observe):
    machine = observe([H100 | {"mig": 2, "total": 80000}])
    (visible,) = machine.visible_gpus("nvidia")
    assert (len(machine.gpus), visible.mig, visible.capability) == (2, "instance", (9, 0))
    assert visible.free_bytes == 39500 * MIB


def test_mig_without_an_instance_is_named(observe):
    result = judge(observe([H100 | {"mig": -1}]))
    assert result.root_cause == "gpu.visible"
    assert "MIG is on" in result.text("gpu.visible")


def test_unified_memory_is_the_hosts_ram_whatever_the_cgroup_allows(observe, tmp_path):
    for name, text in {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": str(512 * MIB)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    machine = observe([{"name": "NVIDIA GB10", "sm": 121, "unified": 1, "total": 1000}])
    assert machine.gpus[0].unified
    assert (machine.ram.total_bytes, machine.gpus[0].total_bytes) == (512 * MIB, psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("users", "settings", "status"),
    [
        ({"used": 500}, {}, "fail"),
        ({"used": 500, "display": os.getpid()}, {}, "fail"),
        ({"display": os.getpid()}, {}, "pass"),
        ({"used": 30}, {"holder": 2**22 + 1}, "warn"),  # in another pod, as MPS's server is
    ],
    ids=["computes", "does-both", "draws", "unseen"],
)
def test_only_a_process_that_computes_takes_an_exclusive_gpu(observe, users, settings, status):
    result = judge(observe([A10G | {"mode": 3} | users], **settings))
    assert result.statuses("gpu.health") == {status}


@pytest.mark.parametrize(
    ("card", "waking", "status"), [({}, 2, "pass"), ({"slowed": 8}, 0, "warn"), ({"slowed": 0x40}, 1, "warn")]
)
def test_a_slowdown_counts_only_if_it_outlasts_the_gpus_waking(observe, card, waking, status):
    assert judge(observe([A10G | card], waking_samples=waking)).statuses("gpu.health") == {status}


def test_one_lost_gpu_leaves_the_other_usable(observe):
    machine = observe([T4 | {"lost": 15}, A10G])
    assert judge(machine).verdict == "pass"
    assert "NVML error 15" in judge(machine, num_shard=2).text("gpu.visible")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"nvml_init": 18, "cuda_init": 803}, "different versions"),
        ({"nvml_init": 9, "cuda_init": 100}, "not loaded"),
        ({"cuda_init": 804}, "forward-compatibility"),
        ({"cuda_init": 802}, "fabric manager"),
        ({"cuda_init": 34}, "stub"),
        ({"cuda_init": 999}, "error 999"),
        ({"version": "470.82.01", "cuda": 11040}, "too old"),
        ({"cuda_init": CRASH}, "crashed"),
        ({"cuda_init": HANG, "timeout": 2}, "no answer"),
    ],
)
def test_each_driver_fault_is_the_one_root_cause(observe, settings, words):
    result = judge(observe([A10G], **settings))
    assert result.root_cause == "gpu.driver"
    assert words in result.text("gpu.driver")
    assert all(found.caused_by for found in result.findings if found.blocks and found.id != "gpu.driver")


def test_an_older_minor_version_and_a_compat_library_are_fine(observe):
    assert judge(observe([A10G], version="525.105.17", cuda=12000)).statuses("gpu.driver") == {"pass"}
    compat = observe([H100], version="535.183.01", cuda=12020, compat=13000)
    assert judge(compat, software=stack(cuda=(13, 0))).statuses("gpu.driver") == {"pass"}


def test_a_hung_nvml_does_not_hide_a_working_cuda(observe):
    result = judge(observe([A10G], nvml_init=HANG, timeout=3))
    assert (result.verdict, result.statuses("gpu.visible")) == ("warn", {"pass"})


def test_nvml_without_libcuda_points_at_driver_capabilities(observe, standin_driver, tmp_path):
    shutil.copy(standin_driver([])["LD_LIBRARY_PATH"] + "/libnvidia-ml.so.1", tmp_path)
    machine = observe([A10G], {"LD_LIBRARY_PATH": str(tmp_path)})
    if machine.nvidia.has_libcuda:
        pytest.skip("this machine has a real driver")
    assert "NVIDIA_DRIVER_CAPABILITIES" in judge(machine).text("gpu.visible")


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ({"slowed": 0x04}, "pass", "no fault"),  # a power cap
        ({"slowed": 0x40}, "warn", "far too hot"),
        ({"ecc": 3}, "warn", "3 uncorrected ECC errors"),
        ({"remap_pending": 1}, "warn", "wait for a reset"),
        ({"remap_failed": 1}, "fail", "could not remap"),
        ({"mode": 2}, "fail", "admits no process"),
        ({"mode": 3}, "pass", "no fault"),
        ({"mode": 3, "used": 300}, "fail", "admits one process"),
    ],
)
def test_a_gpus_health(standin_driver, fault, status, words):
    _, report = cli_report("--depth", "static", env=standin_driver([A10G | fault]))
    found = finding(report, "gpu.health")
    assert (found["status"], words in found["summary"]) == (status, True)
