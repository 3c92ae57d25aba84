"""Real models with real kernels, on the CPU."""

import json
import shutil

import pytest

import doctor
from tests.support.deploys import SMOL, judged
from tests.support.faults import python_patching

pytestmark = pytest.mark.live


def warm(model, **settings):
    return doctor.check(model, **{"device": "cpu", "dtype": "float32"} | settings)


def altered_copy(folder, change):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOL, name), folder)
    weights = {name: tensor.clone() for name, tensor in load_file(hf_hub_download(SMOL, "model.safetensors")).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_nf4_really_runs_in_nf4():
    report = doctor.check(SMOL, quantize="nf4", device="cpu")
    used = report.warmup.used
    assert (report.verdict, report.depth_reached) == ("pass", "warmup")
    assert (used.quantization, used.quantized_modules, used.dtype, used.attention) == ("nf4", 210, "bfloat16", "sdpa")
    assert "Paris" in report.warmup.samples[0].text
    assert report.memory.weights_bytes == pytest.approx(used.weights_bytes, rel=0.01)
    assert report.warmup.peak_memory_bytes <= report.memory.needed_bytes + report.memory.uncertainty_bytes


@pytest.mark.parametrize(
    ("model", "settings", "loaded_as"),
    [
        ("openai-community/gpt2", {"attention": "eager"}, "GPT2LMHeadModel"),
        ("distilbert/distilgpt2", {"quantize": "fp4"}, "GPT2LMHeadModel"),
        ("google/flan-t5-small", {"quantize": "int8"}, "T5ForConditionalGeneration"),
        ("distilbert/distilbert-base-uncased", {}, "DistilBertForMaskedLM"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", {}, "Idefics3ForConditionalGeneration"),
    ],
)
def test_each_kind_of_model_passes(model, settings, loaded_as):
    report = warm(model, **settings)
    assert (report.verdict, report.warmup.used.model_class) == ("pass", loaded_as), report.findings
    assert report.warmup.used.attention == settings.get("attention", "sdpa")
    assert report.memory.weights_bytes == pytest.approx(report.warmup.used.weights_bytes, rel=0.01)


def test_an_adapter_on_a_bin_checkpoint(tmp_path):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    base.config.save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "base")
    torch.save(base.state_dict(), tmp_path / "base/pytorch_model.bin")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    config = tmp_path / "lora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / "base")}))
    report = warm(tmp_path / "lora")
    assert report.verdict == "pass", report.findings
    assert report.memory.weights_bytes == pytest.approx(report.warmup.used.weights_bytes, rel=1e-4)


def test_a_nan_in_one_weight_is_located(tmp_path):
    name = "model.layers.5.self_attn.o_proj.weight"
    result = judged(warm(altered_copy(tmp_path, lambda weights: weights[name][3].fill_(float("nan")))))
    assert result.root_cause == "warmup.output"
    assert f"The weight {name}" in result.text("warmup.output")


def test_finite_nonsense_is_caught(tmp_path):
    def reverse_rows(weights):
        weights.update({name: tensor.flip(0) for name, tensor in weights.items() if "down_proj" in name})

    report = warm(altered_copy(tmp_path, reverse_rows))
    assert (report.root_cause, report.warmup.non_finite) == ("warmup.output", None)
    assert [each.copies for each in report.warmup.copying] == [False, False]


def test_a_weight_that_the_checkpoint_lacks_is_not_made_up_silently(tmp_path):
    result = judged(warm(altered_copy(tmp_path, lambda weights: weights.pop("model.layers.9.mlp.up_proj.weight"))))
    assert result.root_cause == "model.files"
    assert "layers.9.mlp.up_proj" in result.text("model.files")


def test_an_overflow_is_located_and_its_cure_is_found(tmp_path):
    report = warm(
        altered_copy(tmp_path, lambda weights: weights["model.layers.11.mlp.down_proj.weight"].mul_(3)), dtype="float16"
    )
    found = next(finding for finding in report.findings if finding.blocks)
    assert (found.id, "layers.11" in found.summary) == ("dtype.overflow", True)
    assert [(trial.change, trial.cured) for trial in report.warmup.trials] == [("--dtype bfloat16", True)]
    assert "--dtype bfloat16" in found.fix.command


def test_a_kernel_that_fails_only_on_long_input_needs_the_length_and_is_cured_by_another(tmp_path):
    sdpa = "torch.nn.functional.scaled_dot_product_attention"
    python = python_patching(
        tmp_path, f"real = {sdpa}; {sdpa} = lambda q, *a, **k: real(q, *a, **k) / (q.shape[2] < 200)"
    )
    report = warm(SMOL, python=python, max_total_tokens=256)
    assert (report.root_cause, [trial.change for trial in report.warmup.trials]) == (
        "warmup.output",
        ["--attention eager"],
    )


def test_float16_headroom_and_the_asked_length_are_reported():
    warmup = warm("sentence-transformers/all-MiniLM-L6-v2", dtype="float16", max_total_tokens=128, batch_size=2).warmup
    assert warmup.longest_prefill == 127
    assert 5 < warmup.float16_peak.value < 65504
    assert warmup.predicted_memory_bytes == pytest.approx(warmup.peak_memory_bytes, rel=0.5)


def test_layers_that_the_config_leaves_out_are_not_dropped_silently(tmp_path):
    config = altered_copy(tmp_path, lambda weights: None) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 29}))
    assert "model.layers.29" in judged(warm(tmp_path)).text("model.files")
