"""An adapter that a server is given, against the model that it serves."""

import json

import pytest

from tests.support import checkpoints, startable
from tests.support.deploys import served

FLAGS = {"vllm 0.36.0": "--enable-lora --lora-modules", "sglang 1.0.1": "--enable-lora --lora-paths"}
VLLM, SGLANG = FLAGS


def statuses(engine, model, folder, module, width=4096, flags=""):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    halves = {f"{module}.lora_A.weight": ("BF16", [8, width]), f"{module}.lora_B.weight": ("BF16", [width, 8])}
    checkpoints.write_safetensors(folder / "adapter_model.safetensors", halves)
    judged = served(engine, "H100", model, f"{FLAGS[engine]} mine={folder} {flags}")
    return [finding.status for finding in judged.findings if finding.id == "model.files"]


@pytest.mark.parametrize(
    ("engine", "module", "status"),
    [
        (VLLM, "base_model.model.model.layers.0.self_attn.o_proj", "pass"),
        (VLLM, "model.layers.0.self_attn.o_proj", "pass"),
        (VLLM, "base_model.model.model.layers.0.self_attn.dense", "fail"),
        (VLLM, "base_model.model.model.layers.0.attention.o_proj", "fail"),
        (VLLM, "base_model.model.model.language_model.layers.0.self_attn.o_proj", "fail"),
        (VLLM, "base_model.model.layers.0.self_attn.o_proj", "fail"),
        (VLLM, "base_model.model.model.layers.40.self_attn.o_proj", "fail"),
        (SGLANG, "base_model.model.model.layers.0.self_attn.o_proj", "pass"),
        (SGLANG, "base_model.model.model.layers.0.self_attn.dense", "fail"),
    ],
)
def test_an_adapter_must_match_a_layer(llama_8b, tmp_path, engine, module, status):
    assert statuses(engine, llama_8b, tmp_path / "a", module) == [status]


def test_an_adapter_of_another_width_fails(llama_8b, tmp_path):
    assert statuses(VLLM, llama_8b, tmp_path / "a", "model.layers.0.self_attn.o_proj", width=2048) == ["fail"]


def test_an_embedder_takes_an_adapter_that_was_trained_without_the_head(llama_8b, tmp_path):
    module = "base_model.model.layers.0.self_attn.o_proj"
    assert statuses(VLLM, llama_8b, tmp_path / "a", module, flags="--runner pooling") == ["pass"]


def test_stacked_experts_have_other_names_than_the_checkpoints(tmp_path):
    model = startable.mixtral(tmp_path / "model")
    assert statuses(VLLM, model, tmp_path / "a", "base_model.model.model.layers.0.mlp.experts") == ["pass"]
