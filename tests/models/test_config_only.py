"""A what-if sizes a model from its config alone."""

import json

import pytest

import doctor
from doctor.models.shape import shape_of
from tests.support import architectures, checkpoints, mutations, startable
from tests.support.deploys import judge, judged, machine

CONFIG_8B = checkpoints.llama_config(**checkpoints.LLAMA_8B)


def config_only(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def what_if(model, gpu="H100"):
    return doctor.check(str(model), gpu=gpu, engine="vllm")


def test_it_is_sized_as_the_weights_would_be_and_says_so(tmp_path, llama_8b):
    report = what_if(config_only(tmp_path, CONFIG_8B))
    assert report.memory.weights_bytes == what_if(llama_8b).memory.weights_bytes
    assert (report.verdict, report.facts.model.checkpoint.derived) == ("warn", True)
    assert "The weights were not seen" in judged(report).text("model.files")
    assert what_if(tmp_path / "config.json").memory == report.memory
    assert not what_if(llama_8b).facts.model.checkpoint.derived


def test_one_that_is_too_large_fails_on_memory(tmp_path):
    assert what_if(config_only(tmp_path, checkpoints.llama_config(**checkpoints.LLAMA_70B))).root_cause == "memory.vram"


def test_an_override_changes_what_is_derived(tmp_path):
    command = f"vllm serve {config_only(tmp_path, CONFIG_8B)} --hf-overrides '{{\"vocab_size\": 256}}'"
    saved = what_if(tmp_path).memory.weights_bytes - doctor.check(command=command, gpu="H100").memory.weights_bytes
    assert saved == 2 * (128256 - 256) * 4096 * 2


def test_a_real_deploy_still_needs_its_weights(tmp_path):
    result = judge(machine("H100"), config_only(tmp_path, CONFIG_8B))
    assert result.root_cause == "model.files"
    assert "model.safetensors" in result.text("model.files")


def test_no_engine_takes_the_path_of_a_config(tmp_path):
    command = f"vllm serve {config_only(tmp_path, CONFIG_8B)}/config.json"
    assert doctor.check(command=command, gpu="H100").root_cause == "model.access"


def test_a_download_that_lost_its_shards_is_not_taken_for_a_config(tmp_path):
    for shard in checkpoints.llama(tmp_path, shards=2).glob("*.safetensors"):
        shard.unlink()
    assert what_if(tmp_path).root_cause == "model.files"


def test_a_hub_repository_with_only_a_config(tmp_path, hub, monkeypatch):
    hub.repos["acme/plan"] = config_only(tmp_path / "plan", CONFIG_8B)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    assert what_if("acme/plan").memory.weights_bytes == what_if(tmp_path / "plan").memory.weights_bytes


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "acme"}, "cannot size"),
        (CONFIG_8B | {"quantization_config": {"quant_method": "aqlm"}}, "aqlm, is not known"),
        (CONFIG_8B | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:(.*)*x"]}}, "too intricate"),
    ],
)
def test_a_config_that_tells_too_little_is_not_guessed_at(tmp_path, config, words):
    result = judged(what_if(config_only(tmp_path, config)))
    assert result.root_cause == "model.files"
    assert words in result.text("model.files")


@pytest.mark.parametrize(
    "write", [startable.awq, startable.fp8, startable.mixtral, lambda at: startable.deepseek(at, num_hidden_layers=5)]
)
def test_quantized_and_mixed_models(tmp_path, write):
    folder = write(tmp_path / "whole")
    assert abs(mutations.error_of_derived_weights(folder, mutations.read(folder), tmp_path / "config")) < 0.005


@pytest.mark.parametrize("listed", ["model.layers.1.mlp", "model.layers.1.mlp*", "re:.*layers\\.1\\.mlp\\..*"])
def test_modules_that_a_quantizer_left_alone(tmp_path, listed):
    def weights(**exceptions):
        declared = {"quantization_config": startable.BLOCK_FP8 | exceptions}
        return what_if(config_only(tmp_path, CONFIG_8B | declared)).memory.weights_bytes

    assert weights(ignore=[listed]) - weights() == pytest.approx(3 * 4096 * 14336, rel=0.001)


@pytest.mark.parametrize(
    "name", ["JambaForCausalLM", "Qwen3_5ForCausalLM", "Mamba2ForCausalLM", "GptOssForCausalLM", "GPT2LMHeadModel"]
)
def test_against_what_transformers_builds(tmp_path, name):
    folder = checkpoints.write(tmp_path / "whole", *architectures.saved(name))
    assert abs(mutations.error_of_derived_weights(folder, mutations.read(folder), tmp_path / "config")) < 0.01


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("NemotronHForCausalLM", {"moe_latent_size": 512}),
        ("KimiLinearForCausalLM", {"num_local_experts": 2, "num_experts_per_tok": 1}),
        ("Gemma4ForCausalLM", {"use_double_wide_mlp": True, "num_kv_shared_layers": 18}),
    ],
)
def test_variants_against_what_transformers_builds(tmp_path, name, config):
    folder = checkpoints.write(tmp_path / "whole", *architectures.saved(name, config))
    assert abs(mutations.error_of_derived_weights(folder, mutations.read(folder), tmp_path / "config")) < 0.03


@pytest.mark.parametrize(
    ("quantization", "status"),
    [
        ({"quant_algo": "FP8", "ignore": ["model.layers"]}, "fail"),
        ({"quant_algo": "FP8"}, "pass"),
        ({"quant_algo": "FP8", "ignore": ["model.pool"]}, "warn"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.pool": {"quant_algo": "FP8"}}}, "warn"),
    ],
)
def test_what_is_not_understood_gives_neither_a_failure_nor_a_pass(tmp_path, quantization, status):
    config = checkpoints.llama_config(**checkpoints.LLAMA_70B) | {"quantization_config": quantization}
    report = doctor.check(str(config_only(tmp_path, config)), gpu="H200", engine="vllm", max_total_tokens=65536)
    assert set(judged(report).statuses("memory.vram")) == {status}
    assert ("model.pool" in judged(report).text("memory.vram")) == (status == "warn")


def test_the_outer_configs_head_size_is_not_the_text_models():
    text = {"hidden_size": 3584, "num_attention_heads": 28, "num_hidden_layers": 2}
    assert shape_of({"head_dim": 1280, "text_config": text}, {}, ()).head_dim == 128
