import json
import os
import pickle
import zipfile

import pytest

from tests.support import checkpoints
from tests.support.deploys import judge, machine, stack

SHARD = "model-00002-of-00003.safetensors"


def on_cpu(folder, **settings):
    return judge(machine(), folder, device="cpu", **settings)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (SHARD, lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (SHARD, lambda path: os.truncate(path, 40), "inside its header"),
        (SHARD, lambda path: os.truncate(path, path.stat().st_size + 1), "appended"),
        (SHARD, zero, "is zeroed"),
        (SHARD, os.unlink, "is missing"),
        (SHARD, lambda path: path.write_bytes(b""), "is empty"),
        (SHARD, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "lfs pull"),
        (SHARD, lambda path: path.write_text("<!DOCTYPE html><p>Sign in"), "web page"),
        (SHARD, lambda path: path.write_bytes(b"\xff" * 64), "the limit is"),
        ("model.safetensors.index.json", os.unlink, "no index"),
        ("model.safetensors.index.json", lambda p: p.write_text('{"weight_map": {"a": "../x"}}'), "outside its folder"),
        ("tokenizer.json", os.unlink, "no other tokenizer file"),
        ("tokenizer.json", lambda path: path.write_text('{"model": {"vocab'), "is truncated"),
        ("config.json", os.unlink, "is missing"),
        ("config.json", lambda path: path.write_text('{\n"a": 1,\n}'), "line 3"),
        ("config.json", lambda path: path.write_text("[]"), "JSON object"),
        ("config.json", lambda path: path.write_text(path.read_text(), encoding="utf-8-sig"), "byte order mark"),
        ("config.json", lambda path: path.write_text(path.read_text(), encoding="utf-16"), "not UTF-8"),
        ("config.json", lambda path: path.write_text('{"hidden_size": "big"}'), "hidden_size is"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, name, damage, words):
    folder = checkpoints.llama(tmp_path / "my modèle", shards=3)
    assert on_cpu(folder).verdict == "pass"
    damage(folder / name)
    result = on_cpu(folder)
    assert result.root_cause == "model.files"
    assert name in result.text("model.files")
    assert words in result.text("model.files")


def test_a_mistyped_folder_suggests_its_neighbour(tiny):
    result = on_cpu(tiny.with_name("tinny"))
    assert result.root_cause == "model.access"
    assert "Did you mean tiny?" in result.text("model.access")
    assert "Name the folder" in on_cpu(tiny / "config.json").text("model.access")


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_checkpoints_are_read_without_torch_and_count_tied_weights_once(tiny, zipped):
    import torch

    (tiny / "model.safetensors").unlink()
    embedding, file = torch.zeros(512, 64, dtype=torch.bfloat16), tiny / "pytorch_model.bin"
    state = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding}
    state["model.layers.0.mlp.up_proj.weight"] = torch.nn.Parameter(torch.zeros(128, 64))
    torch.save(state, file, _use_new_zipfile_serialization=zipped)
    assert on_cpu(tiny).facts.plan.tightest.weights_bytes == (512 + 128) * 64 * 2
    os.truncate(file, file.stat().st_size - 100)
    assert "is truncated" in on_cpu(tiny).text("model.files")


def test_a_pickle_never_runs_what_it_names(tiny, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tiny / "model.safetensors").unlink()
    with zipfile.ZipFile(tiny / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": MakesAFolder()}))
    assert on_cpu(tiny).facts.model.tensors == ()
    assert not (tmp_path / "ran").exists()


def test_an_adapter_is_judged_with_its_base(tiny, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny)}))
    checkpoints.write_safetensors(adapter / "adapter_model.safetensors", {"q_proj.lora_A.weight": ("F32", [8, 64])})
    added = on_cpu(adapter).facts.plan.tightest.weights_bytes - on_cpu(tiny).facts.plan.tightest.weights_bytes
    assert added == 8 * 64 * 4
    assert "peft" in on_cpu(adapter, software=stack(packages={"peft": None})).text("engine.packages")
    tiny.rename(tmp_path / "moved")
    assert "base model" in on_cpu(adapter).text("model.access")


def test_remote_code_must_be_trusted_and_present(tmp_path):
    folder = checkpoints.llama(tmp_path, model_type="acme", auto_map={"AutoConfig": "acme.AcmeConfig"})
    assert "--trust-remote-code" in on_cpu(folder).text("model.architecture")
    assert "acme.py is missing" in on_cpu(folder, trust_remote_code=True).text("model.files")
    (folder / "acme.py").write_text("raise SystemExit('a static check ran it')")
    assert on_cpu(folder, trust_remote_code=True).verdict == "pass"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_hidden_layers": 3}, "the weights have 2"),
        ({"hidden_size": 128}, "the weights' is 64"),
        ({"vocab_size": 600}, "the weights have 512"),
        ({"quantization_config": {"quant_method": "awq"}}, "no tensor is stored that way"),
        ({"num_attention_heads": 0}, "a positive number belongs"),
        ({"layer_types": 3}, "a list belongs"),
        ({"rope_scaling": {"factor": float("inf")}}, "a positive number belongs"),
    ],
)
def test_a_config_that_is_not_the_weights_own(tmp_path, change, words):
    assert words in judge(machine(), checkpoints.llama(tmp_path, **change)).text("model.files").replace("\\", "")


def test_a_shard_that_was_copied_over_another(tmp_path):
    first, second = sorted(checkpoints.llama(tmp_path, shards=2).glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    assert f"{second.name} does not belong" in judge(machine(), tmp_path).text("model.files")


def test_an_adapter_for_another_model(tmp_path, tiny):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny)}))
    checkpoints.write_safetensors(
        tmp_path / "adapter_model.safetensors", {"h.0.c_attn.lora_A.weight": ("F32", [8, 64])}
    )
    assert "adapts c_attn" in judge(machine(), tmp_path).text("model.files")


def test_half_a_tokenizer(tiny):
    (tiny / "tokenizer.json").rename(tiny / "vocab.json")
    assert "merges.txt is missing" in judge(machine(), tiny).text("model.files")
