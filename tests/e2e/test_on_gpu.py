"""The CUDA paths on real hardware, with no network: `make test-gpu`. With REHEARSE=1, the same on the CPU.

It leaves a snapshot, the warm-ups' reports and their predicted and measured memory in the folder GPU_RESULTS.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest

import doctor
from doctor.facts.base import GIB, MIB
from doctor.progress import Progress
from doctor.runners.worker import Worker
from tests.support import checkpoints
from tests.support.deploys import cli, cli_report, finding, judged
from tests.support.faults import python_with

pytestmark = pytest.mark.gpu

IS_REHEARSAL = os.environ.get("REHEARSE") == "1"
RESULTS = Path(os.environ.get("GPU_RESULTS", "build/gpu-results"))
DEVICE, TORCH_DEVICE = ("cpu", "cpu") if IS_REHEARSAL else ("cuda", "cuda:0")
needs_gpu = pytest.mark.skipif(IS_REHEARSAL, reason="it needs a GPU, and this is a rehearsal")

# Both are too large for the doctor to excuse a failure to copy. On a GPU, the model has to outweigh CUDA's own memory.
SMALL = {"hidden": 512, "intermediate": 512, "layers": 5, "heads": 8, "kv_heads": 4, "vocab": 1024}
LARGE = {"hidden": 2048, "intermediate": 8192, "layers": 8, "heads": 32, "kv_heads": 16, "vocab": 32000}
CONTEXT = 4096
FIGURES = (SMALL if IS_REHEARSAL else LARGE) | {"context": CONTEXT}
TOKENS, BATCH = 2048, 4

ASK_TORCH = """
import json, torch
card = torch.cuda.get_device_properties(0)
print(json.dumps([torch.cuda.device_count(), card.name, [card.major, card.minor], card.total_memory]))
"""


def require(module):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")


@pytest.fixture(scope="module", autouse=True)
def machine():
    """Fails every test where there is no usable GPU, but keeps the snapshot that shows why."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in ("measurements.jsonl", "reports.jsonl"):
        (RESULTS / name).write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("USE_HUB_KERNELS", "0")  # or transformers asks the Hub for kernels as it loads onto a GPU
        cli("snapshot", "-o", RESULTS / "snapshot.json", check=True)
        report = doctor.check(device=DEVICE, depth="static")
        if report.verdict == "fail":
            causes = "; ".join(each.summary for each in report.findings if each.blocks)
            pytest.fail(f"{causes}. To run on the CPU instead, give REHEARSE=1.", pytrace=False)
        yield report.facts.machine


@pytest.fixture(scope="module")
def seed():
    from tests.support import trained

    return trained.train()


@pytest.fixture(scope="module")
def model(seed, tmp_path_factory):
    from tests.support import trained

    return trained.save(tmp_path_factory.mktemp("model"), trained.grown(seed, FIGURES), FIGURES)


def check(model=None, **settings):
    """Keeps the report before anything is asserted of it."""
    report = doctor.check(model, device=DEVICE, **settings)
    append("reports.jsonl", report)
    if report.warmup and report.warmup.peak_memory_bytes:
        append("measurements.jsonl", measurement(report))
    return report


def append(name, value):
    with (RESULTS / name).open("ab") as file:
        file.write(msgspec.json.encode(value) + b"\n")


def measurement(report):
    plan, warmup = report.plan, report.warmup
    return {
        "device": plan.gpus[0].name if plan.gpus else "cpu",
        "engine": f"{plan.engine} {plan.engine_version}",
        "dtype": plan.dtype,
        "quantize": report.request.quantize,
        "attention": plan.attention and plan.attention.name,
        "tokens": plan.max_total_tokens,
        "batch_size": plan.batch_size,
        "predicted": warmup.predicted_memory_bytes,
        "uncertainty": report.memory.uncertainty_bytes,
        "overhead": plan.memory[0].overhead_parts,
        "measured": warmup.peak_memory_bytes,
        "predicted_weights": report.memory.weights_bytes,
        "weights": warmup.used and warmup.used.weights_bytes,
    }


def assert_sound(report):
    doubts = [each for each in report.findings if each.blocks or (each.id == "warmup.output" and each.status != "pass")]
    assert (doubts, report.depth_reached) == ([], "warmup")
    return report.warmup


@needs_gpu
def test_the_driver_and_nvml_agree_with_torch_and_nvidia_smi(machine):
    driver, gpus = machine.nvidia, machine.visible_gpus("nvidia")
    assert (driver.nvml_error, driver.cuda_error, driver.stalled) == (None, None, {})
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    assert driver.version == subprocess.check_output(query, text=True).split()[0]
    count, name, capability, total = json.loads(subprocess.check_output([sys.executable, "-c", ASK_TORCH]))
    assert (len(gpus), gpus[0].name, list(gpus[0].capability)) == (count, name, capability)
    assert gpus[0].total_bytes == pytest.approx(total, abs=64 * MIB)
    assert 0 < gpus[0].free_bytes <= gpus[0].total_bytes


@needs_gpu
def test_a_hidden_gpu_is_traced_to_the_variable():
    status, report = cli_report("--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (status, report["root_cause"]) == (1, "gpu.visible")
    assert "CUDA_VISIBLE_DEVICES" in str(finding(report, "gpu.visible"))


def test_the_snapshot_stands_for_the_machine(model):
    here = doctor.check(model, device=DEVICE, depth="static")
    there = doctor.check(model, device=DEVICE, depth="static", machine=RESULTS / "snapshot.json")
    assert there.root_cause is None
    assert there.memory.needed_bytes == here.memory.needed_bytes


@pytest.fixture(scope="class")
def worker():
    """Ends with the class, so that it holds no memory during the warm-ups."""
    with Worker(sys.executable, os.environ, Progress()) as shared:
        yield shared


class TestProbes:
    @pytest.mark.parametrize(
        ("module", "kind", "options"),
        [
            pytest.param("torch", "layers.matmul", {}, id="matmul"),
            pytest.param("torch", "quantized.fp8", {}, id="fp8"),
            pytest.param("torch", "attention.eager", {}, id="eager"),
            pytest.param("torch", "attention.sdpa", {}, id="sdpa"),
            pytest.param("torch", "attention.sdpa", {"backend": "FLASH_ATTENTION"}, id="sdpa-flash"),
            pytest.param("torch", "attention.sdpa", {"backend": "EFFICIENT_ATTENTION"}, id="sdpa-efficient", marks=needs_gpu),
            pytest.param("torch", "attention.sdpa", {"backend": "CUDNN_ATTENTION"}, id="sdpa-cudnn", marks=needs_gpu),
            pytest.param("bitsandbytes", "quantized.bitsandbytes", {"method": "nf4", "double_quant": False}, id="nf4"),
            pytest.param("bitsandbytes", "quantized.bitsandbytes", {"method": "fp4", "double_quant": True}, id="fp4"),
            pytest.param("bitsandbytes", "quantized.bitsandbytes", {"method": "int8", "double_quant": False}, id="int8"),
            pytest.param("triton", "compiled.add", {}, id="triton", marks=needs_gpu),
            pytest.param("xformers", "attention.xformers", {}, id="xformers", marks=needs_gpu),
            pytest.param("flash_attn", "attention.flash", {"module": "flash_attn"}, id="flash-attn-2", marks=needs_gpu),
            pytest.param("flash_attn_interface", "attention.flash", {"module": "flash_attn_interface"}, id="flash-attn-3", marks=needs_gpu),
            pytest.param("awq_ext", "quantized.awq", {"function": "awq_ext.gemm_forward_cuda"}, id="awq", marks=needs_gpu),
        ],
    )  # fmt: skip
    def test_a_kernel_is_within_its_tolerance(self, machine, worker, module, kind, options):
        require(module)
        if kind == "quantized.fp8" and not (IS_REHEARSAL or machine.visible_gpus("nvidia")[0].capability >= (8, 9)):
            pytest.skip("this GPU has no fp8")
        for dtype in ("float16", "bfloat16"):
            job = {"kind": kind, "device": TORCH_DEVICE, "dtype": dtype, "head_dim": 128, **options}
            result = worker.probe(kind, "gpu.kernels", job, 120)
            if result.skipped and "backend" in options:  # not every GPU has every one
                pytest.skip(result.skipped)
            assert (result.healthy, result.skipped) == (True, None), (dtype, result)


@pytest.fixture(scope="class")
def report(model, dtype, quantize):
    return check(model, dtype=dtype, quantize=quantize, max_total_tokens=TOKENS, batch_size=BATCH)


@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [("bfloat16", None), ("float32", None), ("bfloat16", "nf4"), ("float16", "int8")],
    scope="class",
)
class TestWarmUps:
    def test_it_answers_on_the_device_as_planned(self, report, dtype, quantize):
        warmup = assert_sound(report)
        assert (warmup.used.devices, warmup.used.dtype, warmup.used.quantization) == ((TORCH_DEVICE,), dtype, quantize)
        assert [(each.place, each.copies) for each in warmup.copying] == [("across", True), ("across-context", True)]

    def test_its_memory_is_as_predicted(self, report, quantize, request):
        memory, warmup = report.memory, report.warmup
        assert memory.weights_bytes == pytest.approx(warmup.used.weights_bytes, rel=0.01)
        if IS_REHEARSAL and quantize == "int8":
            request.applymarker(pytest.mark.xfail(reason="on the CPU, a long prefill in int8 is underestimated"))
        assert warmup.peak_memory_bytes <= memory.needed_bytes + memory.uncertainty_bytes
        # On a GPU, the peak is that of torch's allocator, which does not see CUDA's own memory.
        unseen = report.plan.memory[0].overhead_parts["runtime"]
        assert warmup.peak_memory_bytes >= memory.needed_bytes - unseen - memory.uncertainty_bytes

    def test_the_dry_run_counts_the_weights_that_the_load_holds(self, report, model, dtype, quantize):
        (dry_run,) = check(model, dtype=dtype, quantize=quantize, depth="dry-run").facts.dry_runs
        assert dry_run.outcome == "starts", dry_run
        assert dry_run.ranks[0].weights_bytes == pytest.approx(report.warmup.used.weights_bytes, rel=0.001)


def test_an_overflow_is_located_and_cured(seed, tmp_path):
    from tests.support import trained

    figures = SMALL | {"context": CONTEXT}
    weights = trained.grown(seed, figures)
    # A layer that adds nothing in the end, but whose values pass float16's largest on the way.
    for matrix in ("up_proj", "gate_proj"):
        weights[f"model.layers.4.mlp.{matrix}.weight"][0, 0] = 1000
    weights["model.layers.4.mlp.down_proj.weight"][:, 0] = 0
    report = check(trained.save(tmp_path, weights, figures), dtype="float16")
    assert report.root_cause == "dtype.overflow", report.findings
    assert "layers.4.mlp" in report.warmup.non_finite.module
    assert [trial.cured for trial in report.warmup.trials] == [True]


def test_running_out_of_memory_is_foreseen_and_recognised(machine, model, tmp_path):
    """Eager attention's scores alone are more than there is. A rehearsal has a limit, to spare the machine."""
    if IS_REHEARSAL:
        room, owner = 4 * GIB, "memory.ram"
        python = python_with(tmp_path, f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({room}, {room}))")
    else:
        room, owner, python = machine.visible_gpus("nvidia")[0].total_bytes, "memory.vram", sys.executable
    sequences = int(1.2 * room / (FIGURES["heads"] * CONTEXT**2 * 2)) + 1
    size = {"max_total_tokens": CONTEXT, "batch_size": sequences}
    report = check(model, python=python, dtype="bfloat16", attention="eager", ignore=owner, **size)
    assert report.memory.needed_bytes > room
    assert report.warmup.failure.cause == owner, report.warmup.failure


@needs_gpu
def test_a_70b_rehearsal(tmp_path):
    model = checkpoints.llama(tmp_path, checkpoints.LLAMA_70B)
    report = check(model, quantize="nf4", depth="probe", ignore="memory.vram")
    assert report.facts.probes.rehearsal.used.devices == (TORCH_DEVICE,)


@needs_gpu
def test_gpus_can_talk(machine):
    count = len(machine.visible_gpus("nvidia"))
    if count < 2:
        pytest.skip("there is one GPU")
    assert judged(check(num_shard=count)).statuses("gpu.peers") == {"pass"}


# These compile, so they come last: if the time runs out, all else has been kept.
@needs_gpu
@pytest.mark.parametrize(("attention", "module"), [("flash_attention_2", "flash_attn"), ("flex_attention", "triton")])
def test_other_attention_kernels(model, attention, module):
    require(module)
    assert assert_sound(check(model, attention=attention)).used.attention == attention


@needs_gpu
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_real_engine_and_its_own_kernels(model, engine):
    require(engine)
    assert assert_sound(check(model, engine=engine, max_total_tokens=TOKENS)).served.garbled == 0
