"""Static rules for the transformers engine. Each broken deploy has a healthy twin."""

import pytest
from msgspec.structs import replace

from doctor.facts import GIB
from doctor.facts.machine import Holder, Ram, Space
from doctor.facts.model import Download
from doctor.facts.runs import Likelihood, Sample, Warmup
from tests.support import checkpoints
from tests.support.deploys import IVY_BRIDGE, facts_of, gpu, judge, judge_facts, machine, stack

FLASH = {"flash-attn": "2.8.3"}


def test_a_cpu_only_torch_explains_what_follows_from_it(llama_8b):
    result = judge(machine("A10G"), llama_8b, stack(cuda=None), quantize="nf4")
    assert result.root_cause == "gpu.visible"
    assert {f.id: f.caused_by for f in result.findings if f.blocks} == {
        "gpu.visible": None,
        "bitsandbytes.build": "gpu.visible",
    }
    assert judge(machine("A10G"), llama_8b, quantize="nf4").verdict == "pass"


def test_an_ignored_failure_blocks_nothing_and_explains_nothing(llama_8b):
    result = judge(machine("A10G"), llama_8b, stack(cuda=None), quantize="nf4", ignore=["gpu.visible:torch"])
    assert result.root_cause == "bitsandbytes.build"
    assert result.statuses("gpu.visible") == {"fail"}


@pytest.mark.parametrize(
    ("card", "settings", "words"),
    [
        ("T4", {"dtype": "float16"}, "compute capability 8.0"),
        ("A10G", {"dtype": "float32"}, "not float32"),
        ("A10G", {"device": "cpu"}, "does not run on the CPU"),
    ],
)
def test_flash_attention_limits(tiny, card, settings, words):
    software = stack(packages=FLASH)
    result = judge(machine(card), tiny, software, attention="flash_attention_2", **settings)
    assert result.root_cause == "attention.supported"
    assert words in result.text("attention.supported")
    assert judge(machine("A10G"), tiny, software, attention="flash_attention_2").verdict == "pass"


def test_flash_attention_must_be_installed_or_fetchable(tiny):
    without = judge(machine("A10G"), tiny, stack(packages={"kernels": None}), attention="fa2")
    assert without.root_cause == "engine.packages"
    assert judge(machine("A10G"), tiny, attention="fa2").statuses("attention.supported") == {"warn"}


def test_an_architecture_without_sdpa_is_planned_as_eager(tmp_path):
    folder = checkpoints.llama(tmp_path, model_type="gpt_oss", head_dim=16)
    assert judge(machine("H100"), folder).facts.plan.attention.name == "eager"
    assert judge(machine("H100"), folder, attention="sdpa").root_cause == "attention.supported"


def test_bfloat16_before_ampere_is_emulated(tiny):
    assert judge(machine("T4"), tiny).statuses("dtype.supported") == {"warn"}
    assert judge(machine("A10G"), tiny).statuses("dtype.supported") == {"pass"}


@pytest.mark.parametrize(
    ("config", "status"),
    [({"model_type": "gemma2"}, "fail"), ({}, "warn"), ({"torch_dtype": "float16"}, "pass")],
)
def test_float16_overflow(tmp_path, config, status):
    folder = checkpoints.llama(tmp_path, **config)
    assert judge(machine("A10G"), folder, dtype="half").statuses("dtype.overflow") == {status}


@pytest.mark.parametrize(
    ("version", "cuda", "env", "status", "file"),
    [
        ("0.50.2", (12, 8), {}, "pass", "cuda128"),
        ("0.50.2", (12, 9), {}, "warn", "cuda128"),
        ("0.50.2", (12, 0), {}, "warn", "cuda121"),
        ("0.49.2", (12, 9), {}, "fail", "cuda129"),
        ("0.49.2", (12, 9), {"BNB_CUDA_VERSION": "126"}, "pass", "cuda126"),
        ("0.49.2", (12, 8), {"BNB_CUDA_VERSION": ""}, "pass", "cuda128"),
        ("0.50.2", (12, 8), {"BNB_CUDA_VERSION": ""}, "fail", "cuda"),
        ("0.50.2", (12, 8), {"BNB_CUDA_VERSION": "12.4"}, "fail", "cuda12.4"),
        ("0.50.2", (12, 8), {"BNB_CUDA_VERSION": "122"}, "fail", "cuda122"),
    ],
)
def test_bitsandbytes_library_choice(tiny, version, cuda, env, status, file):
    result = judge(machine("A10G"), tiny, stack(cuda, {"bitsandbytes": version}, env=env), quantize="nf4")
    assert result.statuses("bitsandbytes.build") == {status}
    assert result.facts.plan.bitsandbytes.file == f"libbitsandbytes_{file}.so"


def test_bitsandbytes_on_a_cpu_without_avx2(tiny):
    old = machine(flags=IVY_BRIDGE)
    assert "AVX2" in judge(old, tiny, stack(cuda=None), device="cpu", quantize="nf4").text("cpu.instructions")
    assert judge(old, tiny, stack(cuda=None), device="cpu").verdict == "pass"


@pytest.mark.parametrize(
    ("packages", "words"),
    [
        ({"bitsandbytes": None}, "bitsandbytes is not installed"),
        ({"bitsandbytes": "0.43.0"}, "needs >=0.46.1"),
        ({"accelerate": None}, "accelerate is not installed"),
        ({"tokenizers": "0.15.0"}, "importing transformers needs"),
        ({"torch": "2.1.0"}, "torch 2.1.0 is installed"),
    ],
)
def test_packages_that_transformers_enforces(tiny, packages, words):
    result = judge(machine("A10G"), tiny, stack(packages=packages), quantize="nf4")
    assert result.root_cause == "engine.packages"
    assert words in result.text("engine.packages")


def test_quantization_must_agree_with_the_checkpoint(tiny, tmp_path):
    software = stack(packages={"gptqmodel": "5.0.0"})
    awq = checkpoints.llama(tmp_path / "awq", stored="awq")
    assert judge(machine("A10G"), tiny, software, quantize="awq").root_cause == "quant.checkpoint"
    assert judge(machine("A10G"), awq, software, quantize="nf4").root_cause == "quant.checkpoint"
    assert judge(machine("A10G"), awq, software, quantize="awq").verdict == "pass"
    assert judge(machine("A10G"), awq, software).facts.plan.quantization.method == "awq"


def test_fp8_on_an_old_gpu_is_counted_as_dequantized(tmp_path):
    tensors = {"model.layers.0.mlp.up_proj.weight": ("F8_E4M3", [1024, 1024])}
    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] = ("F32", [8, 8])
    config = checkpoints.llama_config(**checkpoints.TINY) | {"quantization_config": {"quant_method": "fp8"}}
    folder = checkpoints.write(tmp_path, config, tensors)
    old, new = judge(machine("A100"), folder), judge(machine("H100"), folder)
    assert (old.statuses("quant.supported"), old.facts.plan.tightest.weights_bytes) == ({"warn"}, 2 * 1024**2)
    assert (new.statuses("quant.supported"), new.facts.plan.tightest.weights_bytes) == ({"pass"}, 1024**2 + 256)


def test_an_unknown_architecture(tmp_path):
    result = judge(machine("A10G"), checkpoints.llama(tmp_path, model_type="llama9"))
    assert result.root_cause == "model.architecture"


def test_a_length_past_the_limit_fails_only_where_it_would_crash(tiny, tmp_path):
    assert judge(machine("A10G"), tiny, max_total_tokens="8k").statuses("model.context") == {"warn"}
    config = {"model_type": "gpt2", "n_positions": 1024, "vocab_size": 9, "n_embd": 8, "n_head": 1, "n_layer": 1}
    shapes = {"wpe.weight": [1024, 8], "wte.weight": [9, 8], "h.0.ln_1.weight": [8]}
    gpt2 = checkpoints.write(tmp_path / "gpt2", config, {name: ("F32", shape) for name, shape in shapes.items()})
    assert judge(machine("A10G"), gpt2, max_total_tokens=1025).root_cause == "model.context"
    assert judge(machine("A10G"), gpt2).facts.plan.max_total_tokens == 1024


def test_vram_is_judged_against_what_is_free_and_names_the_holder(llama_8b):
    busy = machine(gpu("A10G", used_mib=12000, holders=(Holder(4242, "vllm", 12000 << 20),)))
    result = judge(busy, llama_8b)
    assert result.root_cause == "memory.vram"
    assert "vllm (pid 4242" in result.text("memory.vram")
    assert judge(busy, llama_8b, assume_idle=True).verdict == "pass"
    assert judge(busy, llama_8b, quantize="nf4").verdict == "pass"


def test_an_estimate_that_straddles_the_limit_only_warns(llama_8b):
    needed = judge(machine("A10G"), llama_8b).facts.plan.tightest.needed_bytes
    for free, status in ((needed + GIB, "pass"), (needed + 1, "warn"), (needed - 1, "warn"), (needed - GIB, "fail")):
        assert judge(machine(gpu("A10G", free_bytes=free)), llama_8b).statuses("memory.vram") == {status}


def test_two_small_gpus_hold_what_one_cannot(llama_8b):
    assert judge(machine("T4", "T4"), llama_8b).root_cause == "memory.vram"
    assert judge(machine("T4", "T4"), llama_8b, num_shard=2).statuses("memory.vram") == {"pass"}


def test_a_container_limit_stops_a_cpu_deploy_but_not_a_gpu_one(llama_8b):
    ram = Ram(total_bytes=8 * GIB, available_bytes=8 * GIB, limited_by="cgroup v2")
    assert "cgroup v2" in judge(machine(ram=ram), llama_8b, device="cpu").text("memory.ram")
    assert judge(machine("A10G", ram=ram), llama_8b).verdict == "pass"


@pytest.mark.parametrize(
    ("disk", "status"),
    [
        (Space("/c", 99 * GIB, 9 * GIB), "fail"),
        (Space("/c", 99 * GIB, 99 * GIB, False), "fail"),
        (Space("/c", 99 * GIB, 99 * GIB), "pass"),
    ],
)
def test_the_download_must_fit_in_the_cache(llama_8b, disk, status):
    facts = facts_of(machine("A10G", disk=disk), llama_8b)
    remote = replace(facts.model.checkpoint, source="hub", download=Download("acme/8b", None, (), 15 * GIB))
    assert judge_facts(replace(facts, model=replace(facts.model, checkpoint=remote))).statuses("memory.disk") == {
        status
    }


@pytest.mark.parametrize(
    ("text", "loss", "status"), [("\n" * 12, 3.0, "pass"), ("\n" * 12, 10.0, "fail"), (" the" * 12, 3.0, "fail")]
)
def test_blank_lines_are_left_to_the_likelihood(tiny, text, loss, status):
    samples = (Sample(prompt="?", text=text, tokens=12, distinct_tokens=1),) * 3
    warmup = Warmup(samples=samples, likelihood=Likelihood(loss=loss, chance=10.8))
    assert judge_facts(replace(facts_of(machine(), tiny), warmup=warmup), "warmup").statuses("warmup.output") == {
        status
    }
