"""The probes run the kernels that the plan names, as the engine calls them, and say so when they cannot."""

import os
import sys

import pytest
from msgspec.structs import replace

from doctor.facts.plan import Attention
from doctor.facts.runs import KernelResult, ProbeResults
from doctor.progress import Progress
from doctor.runners.kernels.peers import all_reduce
from doctor.runners.kernels.probes import probe_kernels, probes_for, unprobed
from doctor.runners.worker import Worker
from tests.support import standin_kernels
from tests.support.deploys import engine_stack, facts_of, judge_facts, machine
from tests.support.faults import python_patching

VERSIONS = {"vllm": "0.11.0", "sglang": "0.5.3", "tgi": "3.3.7"}
ATTENTION = "attention.supported"


def worker_with(site, packages):
    return Worker(
        sys.executable, {**os.environ, "PYTHONPATH": str(standin_kernels.install(site, packages))}, Progress()
    )


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with worker_with(tmp_path_factory.mktemp("kernels"), standin_kernels.PACKAGES) as shared:
        yield shared


def planned(model, engine, attention, gpu="H100", **settings):
    card = replace(machine("H100").gpus[0], capability=(10, 0)) if gpu == "B200" else gpu
    facts = facts_of(machine(card), model, engine_stack(engine, VERSIONS[engine]), engine=engine, **settings)
    return replace(facts, plan=replace(facts.plan, attention=Attention(attention)))


def run(worker, kind, **options):
    job = {"kind": kind, "device": "cpu", "dtype": "bfloat16", "head_dim": 128, **options}
    return worker.probe(kind, "gpu.kernels", job, 120)


@pytest.mark.live
@pytest.mark.parametrize(
    ("engine", "attention", "gpu"),
    [
        ("vllm", "flash_attention_2", "L4"),
        ("vllm", "flash_attention_3", "H100"),
        ("vllm", "flashinfer", "L4"),
        ("sglang", "flash_attention_3", "H100"),
        ("sglang", "flashinfer", "L4"),
        ("sglang", "trtllm_mha", "B200"),
        ("tgi", "flashinfer", "L4"),
        ("tgi", "flashdecoding", "L4"),
        ("tgi", "flash_attention_2", "L4"),
        ("tgi", "flash_attention_1", "T4"),
    ],
)
def test_each_engines_attention_runs_with_only_what_that_engine_installs(worker, tiny, engine, attention, gpu):
    (probe,) = (each for each in probes_for(planned(tiny, engine, attention, gpu)) if each.owner == ATTENTION)
    result = run(worker, probe.kind, **probe.options)
    assert (probe.name, result.healthy, result.skipped) == (attention, True, None), result


@pytest.mark.live
def test_an_older_flash_attention_module_gets_its_own_arguments(tmp_path):
    with worker_with(tmp_path, {"flash_attn_2_cuda.py": standin_kernels.OLD_FLASH}) as older:
        result = run(older, "flash_modules.second")
    assert (result.healthy, result.skipped) == (True, None), result


@pytest.mark.live
@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("layers.norm", {"module": "vllm._custom_ops"}, "no attribute 'rms_norm'"),
        ("layers.norm", {"module": "vllm._custom_ops", "extensions": ["vllm._C"]}, "libcudart.so.13"),
        ("attention.flash", {"module": "flash_attn_interface"}, "no_such_thing"),
    ],
)
def test_a_package_whose_kernels_did_not_load_fails(worker, kind, options, words):
    assert words in run(worker, kind, **options).failure.summary


@pytest.mark.live
def test_the_probed_gpu_is_made_the_current_one(tmp_path):
    patch = "def chosen(device): raise RuntimeError(f'chose {device}')\ntorch.cuda.set_device = chosen"
    with Worker(str(python_patching(tmp_path, patch)), os.environ, Progress()) as patched:
        assert "chose cuda:1" in run(patched, "layers.matmul", device="cuda:1").failure.summary


@pytest.mark.live
def test_the_first_worker_has_ended_before_a_rank_starts(tmp_path):
    """A lock stands in for a GPU in exclusive mode, which admits one process."""
    patch = f"""import fcntl, torch.distributed as d
def hold(name):
    hold.file = open("{tmp_path}/" + name, "w")
    fcntl.flock(hold.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
zeros, init = torch.zeros, d.init_process_group
torch.zeros = lambda *a, **k: hold("0") or zeros(*a, **k)
d.init_process_group = lambda *a, **k: hold(str(k["rank"])) or init(*a, **k)"""
    with Worker(str(python_patching(tmp_path / "p", patch)), os.environ, Progress()) as first:
        assert first.run({"job": "startup", "devices": ["cpu"]}, "", 120).failure is None
        assert [each.failure for each in all_reduce(["cpu", "cpu"], first, 120)] == [None, None]


@pytest.mark.live
def test_a_planned_kernel_that_is_absent_is_a_warning(tiny):
    facts = facts_of(machine(), tiny, device="cpu", dtype="float32", depth="probe")
    facts = replace(facts, model=None, plan=replace(facts.plan, attention=Attention("xformers")))
    with Worker(sys.executable, os.environ, Progress()) as plain:
        result = judge_facts(replace(facts, probes=probe_kernels(facts, plain)), "probe")
    assert (result.verdict, "is not installed" in result.text(ATTENTION)) == ("warn", True)


def test_a_back_end_that_torch_may_pass_over_is_a_quiet_skip(tiny):
    facts = facts_of(machine("T4"), tiny)
    assert {each.name for each in probes_for(facts) if not each.required} == {
        f"sdpa ({name})" for name in ("flash", "efficient", "cuDNN")
    }
    skipped = KernelResult(name="sdpa (flash)", owner=ATTENTION, device="cuda:0", skipped="torch will not choose it")
    assert judge_facts(replace(facts, probes=ProbeResults(kernels=(skipped,))), "probe").verdict == "pass"


@pytest.mark.parametrize(("depth", "verdict"), [("probe", "warn"), ("warmup", "pass")])
@pytest.mark.parametrize(("attention", "gpu"), [("flex_attention", "L4"), ("flashinfer", "B200")])
def test_a_kernel_with_no_probe_warns_unless_the_warm_up_will_run_it(tiny, attention, gpu, depth, verdict):
    facts = planned(tiny, "vllm", attention, gpu, depth=depth)
    probes = ProbeResults(kernels=tuple(unprobed(facts, probes_for(facts), "cuda:0")))
    result = judge_facts(replace(facts, probes=probes), "probe")
    assert (result.verdict, attention in result.text(ATTENTION)) == (verdict, True)
