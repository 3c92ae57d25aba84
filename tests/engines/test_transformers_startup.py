"""The dry run of transformers, in the installed release. Each child takes many jobs, so it imports only once."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import doctor
from doctor.process import Child
from tests.support import checkpoints
from tests.support.deploys import SMOL

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(sys.platform != "linux", reason="the dry run needs Linux"),
]

DRIVER = Path(doctor.__file__).parent / "engines" / "transformers" / "startup"
GIB = 1 << 30
H100 = {"name": "H100", "capability": [9, 0], "total_bytes": 80 * GIB, "free_bytes": 80 * GIB, "context_bytes": GIB}
ABSENT = object()
PLAIN_LOAD = {
    "revision": None,
    "adapter": None,
    "tokenizer": SMOL,
    "task": "causal",
    "trust_remote_code": False,
    "dtype": "bfloat16",
    "attention": None,
    "quantize": None,
    "double_quant": False,
}


class DryRuns:
    def __init__(self, scratch, gpu):
        self.scratch, self.gpu, self.child = str(scratch), gpu, None

    def __call__(self, model, gpus=1, **settings):
        devices = [f"cuda:{index}" for index in range(gpus)] if self.gpu else ["cpu"]
        job = {
            "job": "dry_run",
            "driver": str(DRIVER),
            "program": [],
            "load": PLAIN_LOAD | {"model": str(model), "devices": devices} | settings,
            "control_load": None,
            "folder": self.scratch,
            "scratch": self.scratch,
            "gpus": [self.gpu] * gpus if self.gpu else [],
            "trust_remote_code": settings.get("trust_remote_code", False),
        }
        if self.child:
            self.child.send(job)
        else:
            self.child = Child.in_target(sys.executable, job, {})
        answers = [event for event in self.child.events(120) if event["event"] == "answer"]
        assert answers, "\n".join(self.child.log)
        return answers[0]

    def close(self):
        if self.child:
            self.child.close()


def fetched(model):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


@pytest.fixture(scope="module")
def smol():
    return fetched(SMOL)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, smol):
    runs = DryRuns(tmp_path_factory.mktemp("scratch"), None)
    yield runs
    runs.close()


@pytest.fixture(scope="module")
def on_h100(tmp_path_factory, smol):
    runs = DryRuns(tmp_path_factory.mktemp("scratch"), H100)
    yield runs
    runs.close()


def edited(source, folder, changes, file="config.json"):
    for path in source.iterdir():
        if path.name != file:
            (folder / path.name).symlink_to(path)
    content = json.loads((source / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: value for key, value in content.items() if value is not ABSENT}))
    return folder


def really_loaded_bytes(model, **settings):
    from kernels_probe import loading

    loaded, _ = loading.load(PLAIN_LOAD | {"folder": str(model), "devices": ["cpu"]} | settings)
    return loading.really_used(loaded)["weights_bytes"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_key_value_heads": ABSENT}, "k_proj"),
        ({"num_attention_heads": 7}, "attention heads"),
        ({"intermediate_size": 1024}, "down_proj"),
        ({"vocab_size": 50000}, "embed_tokens"),
        ({"rms_norm_eps": "1e-05"}, "rms_norm_eps"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"pad_token_id": 60000}, "Padding_idx"),
        ({"torch_dtype": "bf16"}, "bf16"),
        ({"num_hidden_layers": [30]}, "num_hidden_layers"),
        ({"max_position_embeddings": None}, "max_position_embeddings"),
    ],
)
def test_a_config_that_crashes_the_load_is_refused(on_cpu, smol, tmp_path, changes, words):
    answer = on_cpu(edited(smol, tmp_path, changes))
    assert answer["outcome"] == "refused"
    assert words in answer["error"]["message"]


def test_an_unknown_tokenizer_class_is_refused_where_nothing_can_replace_it(on_cpu, smol, tmp_path):
    folder = edited(smol, tmp_path, {"tokenizer_class": "FutureTokenizer"}, "tokenizer_config.json")
    assert on_cpu(SMOL, tokenizer=str(folder))["outcome"] == "starts"  # transformers falls back to tokenizer.json
    for name in ("tokenizer.json", "vocab.json", "merges.txt"):
        (folder / name).unlink(missing_ok=True)
    answer = on_cpu(SMOL, tokenizer=str(folder))
    assert (answer["outcome"], answer["stage"]) == ("refused", "tokenizer")


@pytest.mark.parametrize(
    "settings", [{}, {"quantize": "nf4"}, {"quantize": "fp4", "double_quant": True}, {"quantize": "int8"}]
)
def test_weights_take_what_a_real_load_holds(on_cpu, on_h100, tiny, settings):
    for dry_run in (on_cpu, on_h100):
        answer = dry_run(tiny, **settings)
        assert answer["outcome"] == "starts"
        assert answer["ranks"][0]["weights_bytes"] == really_loaded_bytes(tiny, **settings)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (SMOL, "causal"),
        ("distilbert/distilgpt2", "causal"),
        ("google/flan-t5-small", "encoder-decoder"),
        ("sentence-transformers/all-MiniLM-L6-v2", "encoder"),
    ],
)
def test_a_healthy_model_starts(on_h100, model, task):
    fetched(model)
    answer = on_h100(model, tokenizer=model, task=task)
    assert (answer["outcome"], answer["stage"], answer["unloaded_weights"]) == ("starts", "request", [])
    assert not [gap for gap in answer["gaps"] if "forward pass" in gap]


def test_no_size_is_given_where_values_decide_whether_matrices_are_tied(on_cpu, tmp_path):
    answer = on_cpu(checkpoints.llama(tmp_path, tie_word_embeddings=True))
    assert (answer["outcome"], answer["ranks"]) == ("starts", [])


def test_a_large_model_needs_enough_gpus(on_cpu, on_h100, tmp_path):
    llama_70b = checkpoints.llama(tmp_path, checkpoints.LLAMA_70B)
    assert on_h100(llama_70b)["error"]["out_of_memory"]
    assert on_h100(llama_70b, gpus=2)["outcome"] == "starts"
    assert on_h100(llama_70b, quantize="nf4")["outcome"] == "starts"
    assert on_cpu(llama_70b)["ranks"][0]["weights_bytes"] > 130 * GIB


def test_a_missing_weight_is_named(on_cpu, tmp_path):
    tensors = checkpoints.llama_tensors(**checkpoints.LLAMA_70B)
    del tensors["lm_head.weight"]
    answer = on_cpu(checkpoints.write(tmp_path, checkpoints.llama_config(**checkpoints.LLAMA_70B), tensors))
    assert (answer["outcome"], answer["unloaded_weights"]) == ("starts", ["lm_head.weight"])


def test_a_shard_that_is_cut_short_is_refused(on_cpu, tiny):
    shard = tiny / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    answer = on_cpu(tiny)
    assert (answer["outcome"], answer["error"]["type"]) == ("refused", "SafetensorError")


def test_a_pickled_checkpoint_starts(on_cpu, tiny):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(tiny / "model.safetensors"), tiny / "pytorch_model.bin")
    (tiny / "model.safetensors").unlink()
    assert on_cpu(tiny)["outcome"] == "starts"


@pytest.mark.parametrize(("stored_rank", "outcome"), [(8, "starts"), (4, "refused")])
def test_an_adapter_must_fit(on_h100, tiny, tmp_path, stored_rank, outcome):
    config = {"peft_type": "LORA", "r": 8, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": [stored_rank, 64], "B": [64, stored_rank]}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": ("F32", shape)
        for layer in range(2)
        for side, shape in shapes.items()
    }
    checkpoints.write_safetensors(tmp_path / "adapter_model.safetensors", tensors)
    assert on_h100(tiny, adapter=str(tmp_path))["outcome"] == outcome


def test_a_model_that_was_not_fetched_is_unknown(on_cpu):
    assert on_cpu("acme/never-fetched")["outcome"] == "unknown"


def test_a_models_code_is_not_run_without_trust(on_cpu, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "custom")
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    answer = on_cpu(folder)
    assert answer["outcome"] == "refused"
    assert "trust_remote_code" in answer["error"]["message"]


def test_a_dtype_that_was_not_named_is_the_librarys_choice(on_cpu, smol):
    assert on_cpu(smol, dtype="float32", names_dtype=False)["dtype"] == "bfloat16"
    assert on_cpu(smol, dtype="float32", names_dtype=True)["dtype"] == "float32"


@pytest.mark.parametrize(
    ("template", "outcome"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refused"),
        ("{% for message in messages %}", "refused"),
        ("{{ 'Hi' if messages[0].role == 'system' else raise_exception('No system message') }}", "starts"),
    ],
)
def test_the_chat_template_must_take_some_plain_chat(on_cpu, smol, tiny, tmp_path, template, outcome):
    (folder := tmp_path / "tokenizer").mkdir()
    edited(smol, folder, {"chat_template": template}, "tokenizer_config.json")
    answer = on_cpu(tiny, tokenizer=str(folder))
    assert (answer["outcome"], answer["stage"]) == (outcome, "request")


OWN_MODEL = """
import os, signal
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    def generate(self, **inputs):
        {}
        return super().generate(**inputs)
"""


@pytest.mark.parametrize(
    ("statement", "outcome", "words"),
    [
        ("self.config.rope_theta", "refused", "no attribute 'rope_theta'"),
        ("assert not self.lm_head.weight.any()", "starts", "AssertionError"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "starts", "it crashed"),
    ],
)
def test_a_first_pass_is_refused_only_for_what_values_cannot_change(on_cpu, tiny, statement, outcome, words):
    config = json.loads((tiny / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (tiny / "config.json").write_text(json.dumps(config))
    (tiny / "own.py").write_text(OWN_MODEL.format(statement))
    answer = on_cpu(tiny, trust_remote_code=True)
    assert (answer["outcome"], answer["stage"]) == (outcome, "request")
    assert words in json.dumps([answer["error"], answer["gaps"]])
