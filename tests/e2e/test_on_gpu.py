"""The CUDA paths, on real hardware: `make test-gpu`. Each warm-up adds a line to gpu-measurements.jsonl."""

import json
from pathlib import Path

import pytest

import doctor
from tests.support import checkpoints
from tests.support.deploys import SMOL, judged, own_stack

pytestmark = pytest.mark.gpu
RECORD = Path("gpu-measurements.jsonl")


@pytest.fixture(scope="module", autouse=True)
def gpus():
    report = doctor.check(device="cuda", depth="static")
    assert report.verdict != "fail", [finding.summary for finding in report.findings if finding.blocks]
    return report.facts.machine.visible_gpus("nvidia")


def recorded(report):
    warmup = report.warmup
    assert report.root_cause is None, [finding for finding in report.findings if finding.blocks]
    line = {"gpu": report.plan.gpus[0].name, "engine": f"{report.plan.engine} {report.plan.engine_version}"}
    line |= {"dtype": report.plan.dtype, "quantize": report.request.quantize, "tokens": report.plan.max_total_tokens}
    line |= {"predicted": warmup.predicted_memory_bytes, "measured": warmup.peak_memory_bytes}
    line |= {"predicted_weights": report.memory.weights_bytes, "weights": warmup.used and warmup.used.weights_bytes}
    with RECORD.open("a") as file:
        print(json.dumps(line), file=file)
    return warmup


@pytest.mark.parametrize("quantize", [None, "nf4", "fp4", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_warm_up_stays_on_the_gpu_and_within_the_prediction(dtype, quantize):
    report = doctor.check(SMOL, device="cuda", dtype=dtype, quantize=quantize, max_total_tokens=4096, batch_size=4)
    warmup = recorded(report)
    assert (warmup.used.devices, warmup.used.quantization) == (("cuda:0",), quantize)
    assert warmup.peak_memory_bytes <= report.memory.needed_bytes + report.memory.uncertainty_bytes


@pytest.mark.parametrize(("attention", "package"), [("flash_attention_2", "flash-attn"), ("flex_attention", "triton")])
def test_other_attention_kernels(attention, package):
    if package not in own_stack().packages:
        pytest.skip(f"{package} is not installed")
    assert recorded(doctor.check(SMOL, device="cuda", attention=attention)).used.attention == attention


def test_a_70b_rehearsal(tmp_path):
    report = doctor.check(
        checkpoints.llama(tmp_path, checkpoints.LLAMA_70B), quantize="nf4", depth="probe", ignore="memory.vram"
    )
    assert report.facts.probes.rehearsal.used.devices == ("cuda:0",)


def test_gpus_can_talk(gpus):
    if len(gpus) < 2:
        pytest.skip("there is one GPU")
    assert judged(doctor.check(num_shard=len(gpus))).statuses("gpu.peers") == {"pass"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_real_engine(engine):
    if engine not in own_stack().engines:
        pytest.skip(f"{engine} is not installed")
    assert recorded(doctor.check(SMOL, engine=engine, max_total_tokens=2048)).served.garbled == 0
