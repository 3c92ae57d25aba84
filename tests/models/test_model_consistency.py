"""A checkpoint must agree with itself. Each broken one has a whole twin that stays quiet."""

import json

import pytest
from msgspec.structs import replace

from doctor.facts.dry_run import DryRun
from doctor.pipeline.checking import with_plan
from doctor.runners.dry_run.key import key_of
from tests.support import architectures, checkpoints, mutations, startable
from tests.support.checkpoints import LLAMA_8B, TINY, in_fp8, llama_config, llama_tensors
from tests.support.deploys import engine_stack, facts_of, judge, judge_facts, machine

DEEP = TINY | {"layers": 6, "hidden": 256, "intermediate": 512}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}, "torch_dtype": "float16"}
FP8 = {"quantization_config": startable.BLOCK_FP8}


def files(folder, command=""):
    software = engine_stack("vllm", "0.35.0") if command else None
    result = judge(machine("H100"), None if command else folder, software, command=command.format(folder))
    return result.statuses("model.files"), result.text("model.files")


def written(folder, tensors, **config):
    return checkpoints.write(folder, llama_config(**DEEP) | config, tensors)


def without(tensors, *parts):
    kept = {name: entry for name, entry in tensors.items() if not any(part in name for part in parts)}
    assert kept != tensors
    return kept


def with_experts(count=4, first=1):
    tensors = {}
    for name, entry in llama_tensors(**DEEP).items():
        if ".mlp." in name and int(name.split(".")[2]) >= first:
            tensors |= {name.replace(".mlp.", f".mlp.experts.{expert}."): entry for expert in range(count)}
            tensors[name.partition(".mlp.")[0] + ".mlp.gate.weight"] = ("BF16", [count, DEEP["hidden"]])
        else:
            tensors[name] = entry
    return tensors


PLAIN, MOE = llama_tensors(**DEEP), {"n_routed_experts": 4, "first_k_dense_replace": 1}
STORED = {
    "plain": (PLAIN, {}),
    "awq": (checkpoints.packed_in_4_bits(PLAIN), AWQ),
    "fp8": (in_fp8(PLAIN), FP8),
    "experts": (with_experts(), MOE),
    "fp8 experts": (in_fp8(with_experts()), MOE | FP8),
}


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(
    ("key", "value", "tensor"),
    [
        ("num_key_value_heads", 4, "k_proj"),
        ("num_key_value_heads", 1, "k_proj"),
        ("head_dim", 16, "_proj"),
        ("hidden_size", 512, "norm"),
        ("intermediate_size", 1024, "_proj"),
        ("vocab_size", 520, "embed_tokens"),
        ("vocab_size", 5, "embed_tokens"),
        ("num_hidden_layers", 7, "model.layers.6"),
        ("num_hidden_layers", 5, "model.layers.5"),
    ],
)
def test_a_figure_that_disagrees_is_named_with_its_tensor(tmp_path, stored, key, value, tensor):
    tensors, config = STORED[stored]
    tensors = {
        name: (kind, [513, 256] if shape == [512, 256] and "layers" not in name else shape)
        for name, (kind, shape) in tensors.items()
    }
    config = config | {"vocab_size": 513}
    assert files(written(tmp_path, tensors, **config))[0] == {"pass"}
    statuses, text = files(written(tmp_path, tensors, **config | {key: value}))
    assert statuses == {"fail"}
    assert f"{key} is {value:,}" in text
    assert tensor in text


@pytest.mark.parametrize(
    ("key", "value"), [("n_routed_experts", 8), ("n_routed_experts", 2), ("first_k_dense_replace", 2)]
)
def test_experts_that_are_not_where_the_config_says(tmp_path, key, value):
    statuses, text = files(written(tmp_path, with_experts(), **MOE | {key: value}))
    assert (statuses, key in text) == ({"fail"}, True)


@pytest.mark.parametrize("stored", STORED)
def test_no_single_tensor_can_go_unnoticed(tmp_path, stored):
    tensors, config = STORED[stored]
    model = mutations.read(written(tmp_path, tensors, **config))
    verdicts = mutations.mutated_verdicts(tmp_path, model, drops=len(tensors))
    assert [name for kind, name, verdict in verdicts if "tensor" in kind and verdict != "fail"] == []


@pytest.mark.parametrize(
    ("stored", "lost", "named"),
    [
        ("plain", ["layers.3.self_attn.o_proj"], "model.layers.3.self_attn.o_proj.weight is missing"),
        ("plain", ["layers.2.", "layers.3."], "only layers 0-1,4-5"),
        ("plain", ["down_proj"], "model.layers.0.mlp.down_proj is missing"),
        ("plain", ["layers.0.mlp.up_proj", "layers.1.mlp.up_proj"], "1 more like it"),
        ("plain", ["v_proj"], "model.layers.0.self_attn.v_proj is missing"),
        ("plain", ["k_proj", "v_proj"], "LlamaAttention needs it"),
        ("plain", ["gate_proj"], "model.layers.0.mlp.gate_proj is missing"),
        ("plain", ["post_attention_layernorm"], "model.layers.0.post_attention_layernorm is missing"),
        ("experts", ["mlp.gate."], "model.layers.1.mlp.gate is missing"),
        ("experts", ["gate_proj", "up_proj"], "experts.0.gate_proj"),
        ("awq", ["scales"], ".scales is missing"),
        ("awq", ["qzeros"], ".qzeros is missing"),
        ("awq", ["o_proj.qweight"], "o_proj.qweight is missing"),
        ("fp8", ["scale_inv"], ".weight_scale_inv is missing"),
        ("fp8", ["o_proj.weight_scale_inv"], "o_proj.weight_scale_inv is missing"),
        ("plain", ["layers.", "embed_tokens"], "no such layer"),
        ("plain", ["lm_head"], "tie_word_embeddings is false"),
        ("fp8", ["layers.4.mlp.up_proj.weight_scale_inv"], "layers.4.mlp.up_proj.weight_scale_inv is missing"),
        ("experts", ["layers.5.mlp.experts.3."], "model.layers.5.mlp.experts.3 is missing"),
        ("experts", ["layers.4.mlp.experts", "layers.5.mlp.experts"], "model.layers.4.mlp.experts is missing"),
    ],
)
def test_what_is_missing_is_named(tmp_path, stored, lost, named):
    tensors, config = STORED[stored]
    statuses, text = files(written(tmp_path, without(tensors, *lost), **config))
    assert statuses == {"fail"}
    assert named in text


def test_a_shard_that_is_gone_from_disk_and_index(tmp_path):
    index = checkpoints.llama(tmp_path, LLAMA_8B, shards=4) / "model.safetensors.index.json"
    shard = "model-00002-of-00004.safetensors"
    listed = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {name: file for name, file in listed.items() if file != shard}}))
    (tmp_path / shard).unlink()
    statuses, text = files(tmp_path)
    assert "fail" in statuses
    assert shard in text


def one_layer_unquantized(stored):
    tensors, config = STORED[stored]
    return without(tensors, "layers.3.") | {name: entry for name, entry in PLAIN.items() if "layers.3." in name}, config


def resized(parts, shape):
    return {name: (kind, shape if any(part in name for part in parts) else old) for name, (kind, old) in PLAIN.items()}


NEXT_TOKEN_LAYER = llama_tensors(**DEEP | {"layers": 7}) | {"model.layers.6.eh_proj.weight": ("BF16", [256, 512])}
ONE_FULL_LAYER = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"] + ["sliding_attention"] * 2}
FUSED = without(PLAIN, "q_proj", "k_proj", "v_proj")
FUSED |= {f"model.layers.{layer}.self_attn.qkv_proj.weight": ("BF16", [512, 256]) for layer in range(6)}
DESIGNS = {
    "a tied head": (without(PLAIN, "lm_head"), {"tie_word_embeddings": True}),
    "a layer that predicts extra tokens": (NEXT_TOKEN_LAYER, {}),
    "gated attention": (resized(["q_proj"], [512, 256]), {}),
    "fused attention": (FUSED, {}),
    "transposed matrices": ({name: (k, s[::-1] if "_proj" in name else s) for name, (k, s) in PLAIN.items()}, {}),
    "shared keys": (without(PLAIN, "5.self_attn.k_proj", "5.self_attn.v_proj"), {"num_kv_shared_layers": 1}),
    "keys for values": (without(PLAIN, "3.self_attn.v_proj"), ONE_FULL_LAYER),
    "a width for each layer": (
        resized(["2.mlp.up_proj"], [64, 256]),
        {"intermediate_size": [512, 512, 64] + [512] * 3},
    ),
    "a padded vocabulary": (PLAIN, {"vocab_size": 500, "pad_vocab_size_multiple": 64}),
    "keys for values in every layer": (without(PLAIN, "v_proj"), {"model_type": "acme", "attention_k_eq_v": True}),
    "no gate": (without(PLAIN, "gate_proj"), {"model_type": "arcee", "architectures": ["ArceeForCausalLM"]}),
    "a gate within up_proj": (
        without(resized(["up_proj"], [1024, 256]), "gate_proj"),
        {"model_type": "acme", "hidden_act": "silu"},
    ),
    "one layer not in AWQ": one_layer_unquantized("awq"),
    "one layer not in FP8": one_layer_unquantized("fp8"),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_is_no_damage(tmp_path, design):
    tensors, config = DESIGNS[design]
    assert files(written(tmp_path, tensors, **config))[0] == {"pass"}


def test_an_embedder_needs_no_head(tmp_path):
    (written(tmp_path, without(PLAIN, "lm_head")) / "modules.json").write_text("[]")
    assert files(tmp_path)[0] == {"pass"}


def test_an_alphabet_needs_no_merges(tiny):
    (tiny / "tokenizer.json").rename(tiny / "vocab.json")
    (tiny / "preprocessor_config.json").write_text("{}")
    assert files(tiny)[0] == {"pass"}


def test_weaker_evidence_only_warns(tmp_path):
    assert files(written(tmp_path, PLAIN, vocab_size=500))[0] == {"warn"}
    own_code = {"model_type": "acme", "auto_map": {"AutoConfig": "acme.Config"}, "intermediate_size": 1024}
    assert files(written(tmp_path, PLAIN, **own_code))[0] == {"warn"}


def test_without_its_source_a_model_is_judged_by_the_parts_that_it_has(tmp_path):
    unknown = {"model_type": "acme", "hidden_act": "silu"}
    assert files(written(tmp_path, without(PLAIN, "v_proj"), **unknown))[0] == {"fail"}
    normed = PLAIN | {f"model.layers.{layer}.self_attn.k_norm.weight": ("BF16", [64]) for layer in range(6)}
    assert "k_proj is missing" in files(written(tmp_path, without(normed, "k_proj"), **unknown))[1]
    biased = PLAIN | {f"model.layers.{layer}.self_attn.v_proj.bias": ("BF16", [128]) for layer in range(6)}
    assert "v_proj.weight is missing" in files(written(tmp_path, without(biased, "v_proj.weight"), **unknown))[1]
    assert files(written(tmp_path, without(PLAIN, "gate_proj"), **unknown))[0] == {"warn"}


def renamed(tensors, **names):
    return {".".join(names.get(part, part) for part in name.split(".")): entry for name, entry in tensors.items()}


@pytest.mark.parametrize("lost", ["w1", "w2", "w3"])
def test_a_matrix_that_every_expert_of_mixtral_lacks(tmp_path, lost):
    tensors = renamed(with_experts(first=0), mlp="block_sparse_moe", gate_proj="w1", down_proj="w2", up_proj="w3")
    config = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
    assert files(written(tmp_path, tensors, **config))[0] == {"pass"}
    statuses, text = files(written(tmp_path, without(tensors, lost), **config))
    assert (statuses, f"experts.0.{lost} is missing" in text) == ({"fail"}, True)


def test_a_norm_that_only_the_source_tells_of(tmp_path):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 64}
    assert "self_attn.k_norm is missing" in files(written(tmp_path, PLAIN, **config))[1]


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("mxfp4", {"experts.down_proj_scales": "U8", "experts.down_proj_blocks": "U8"}),
        ("modelopt", {"extra.weight": "U8", "extra.weight_scale": "F8_E4M3", "extra.weight_scale_2": "F32"}),
    ],
)
def test_each_part_of_a_four_bit_float_is_needed(tmp_path, method, parts):
    stored = {f"model.layers.{n}.mlp.{part}": (kind, [8]) for n in range(6) for part, kind in parts.items()}
    for lost in parts:
        tensors = PLAIN | {name: entry for name, entry in stored.items() if not name.endswith(lost)}
        text = files(written(tmp_path, tensors, quantization_config={"quant_method": method}))[1]
        assert f"{lost}: {method} stores it" in text


def words(method, group=128):
    return checkpoints.packed_in_4_bits(PLAIN, method, group)


def packed(group):
    tensors = without(PLAIN, "_proj")
    for name in PLAIN.keys() - tensors.keys():
        rows, columns = PLAIN[name][1]
        tensors[f"{name}_packed"] = ("I32", [rows, columns // 8])
        tensors[f"{name}_scale"] = ("BF16", [rows, columns // group])
    return tensors


def declaring(method, **settings):
    return {"quant_method": method, "bits": 4, "group_size": 128} | settings


def compressed(*groups, **more):
    weights = ({"weights": {"num_bits": 4, "type": "int", "group_size": group, **more}} for group in groups)
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(weights))}


def with_mlp_of(others, tensors):
    return without(tensors, ".mlp.") | {name: entry for name, entry in others.items() if ".mlp." in name}


BLOCKS = startable.BLOCK_FP8
SHARDED_SCALES = {name: ("F32", [3, 2]) for name in in_fp8(PLAIN) if name.endswith("q_proj.weight_scale_inv")}
MIXED = with_mlp_of(words("gptq", 32), words("gptq"))
PACKINGS = {
    "another group": (words("awq"), declaring("awq", group_size=64), "fail"),
    "groups declared as none": (words("gptq"), declaring("gptq", group_size=-1), "fail"),
    "other bits": (words("gptq"), declaring("gptq", bits=8), "fail"),
    "other bits without groups": (words("gptq", -1), declaring("gptq", bits=8, group_size=-1), "fail"),
    "GPTQ as AWQ": (words("gptq"), declaring("awq"), "fail"),
    "AWQ as GPTQ": (words("awq"), declaring("gptq"), "fail"),
    "AWQ as FP8": (words("awq"), BLOCKS, "fail"),
    "smaller blocks": (in_fp8(PLAIN), BLOCKS | {"weight_block_size": [64, 64]}, "fail"),
    "larger blocks": (in_fp8(PLAIN, 64), BLOCKS, "fail"),
    "undeclared blocks": (in_fp8(PLAIN), {"quant_method": "fp8"}, "fail"),
    "another compressed group": (packed(128), compressed(64), "fail"),
    "asymmetric without zeros": (packed(128), compressed(128, symmetric=False), "fail"),
    "asymmetric GPTQ without zeros": (without(words("gptq"), "qzeros"), declaring("gptq", sym=False), "fail"),
    "symmetric GPTQ without zeros": (without(words("gptq"), "qzeros"), declaring("gptq", sym=True), "warn"),
    "an undeclared override": (MIXED, declaring("gptq"), "warn"),
    "a declared override": (MIXED, declaring("gptq", dynamic={"+:.*mlp.*": {"group_size": 32}, "-:x": {}}), "pass"),
    "symmetric AWQ": (without(words("awq"), "qzeros"), declaring("awq", zero_point=False), "pass"),
    "no groups": (words("gptq", -1), declaring("gptq", group_size=-1), "pass"),
    "a layout for one kernel": (words("gptq"), declaring("awq", version="GEMV"), "pass"),
    "two compressed groups": (with_mlp_of(packed(32), packed(128)), compressed(128, 32), "pass"),
    "blocks by shard": (in_fp8(PLAIN) | SHARDED_SCALES, BLOCKS, "pass"),
}


@pytest.mark.parametrize("case", PACKINGS)
def test_the_declared_quantization_against_the_shapes(tmp_path, case):
    tensors, declared, status = PACKINGS[case]
    assert files(written(tmp_path, tensors, quantization_config=declared))[0] == {status}


def test_settings_in_a_file_of_their_own_are_compared_too(tmp_path):
    settings = written(tmp_path, words("gptq")) / "quantize_config.json"
    settings.write_text('{"bits": 4, "group_size": 128}')
    assert files(tmp_path)[0] == {"pass"}
    settings.write_text('{"bits": 8, "group_size": 128}')
    assert "which is gptq in 4 bits with groups of 128" in files(tmp_path)[1]


def test_the_config_is_judged_as_the_command_overrides_it(tmp_path):
    command = "vllm serve {0} --hf-overrides '{{\"num_key_value_heads\": %d}}'"
    folder = written(tmp_path, PLAIN, num_key_value_heads=4)
    assert files(folder, command % 2)[0] == {"pass"}
    statuses, text = files(written(tmp_path, PLAIN), command % 4)
    assert (statuses, "overrides" in text) == ({"fail"}, True)


def test_weights_that_the_engine_never_reads_need_not_agree(tmp_path):
    folder = written(tmp_path, PLAIN, num_hidden_layers=2)
    assert "fail" not in files(folder, "vllm serve {0} --load-format dummy")[0]


def test_a_dry_run_that_starts_withdraws_nothing(tmp_path):
    folder = written(tmp_path, without(PLAIN, "3.self_attn.k_proj"))
    facts = facts_of(machine("H100"), None, engine_stack("vllm", "0.35.0"), command=f"vllm serve {folder}")
    facts = with_plan(facts.request, replace(facts, dry_runs=(DryRun(key=key_of(facts), outcome="starts"),)))
    assert facts.dry_run.starts
    assert judge_facts(facts).root_cause == "model.files"


def test_an_adapter_of_another_width(tmp_path, tiny):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny)}))
    for width, status in ((64, "pass"), (96, "fail")):
        tensors = {"base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight": ("F32", [8, width])}
        checkpoints.write_safetensors(tmp_path / "adapter_model.safetensors", tensors)
        assert files(tmp_path)[0] == {status}


def test_a_pickle_keeps_every_name_of_a_shared_tensor(tiny):
    import torch

    (tiny / "model.safetensors").unlink()
    state = {name: torch.zeros(shape) for name, (_, shape) in llama_tensors(**TINY).items()}
    state["model.layers.1.mlp.up_proj.weight"] = state["model.layers.0.mlp.up_proj.weight"]
    torch.save(state, tiny / "pytorch_model.bin")
    assert files(tiny)[0] == {"pass"}


@pytest.mark.parametrize(
    "name",
    [
        *("GPT2LMHeadModel", "Phi3ForCausalLM", "JambaForCausalLM", "GptOssForCausalLM", "MiniCPM3ForCausalLM"),
        *("Gemma4ForConditionalGeneration", "Qwen3_5ForConditionalGeneration", "MllamaForConditionalGeneration"),
        *("ModernBertForMaskedLM", "BertForMaskedLM", "T5ForConditionalGeneration"),
        *("AXK1ForCausalLM", "HYV3ForCausalLM"),  # their tensors move as they are loaded
    ],
)
def test_what_transformers_saves_passes_until_it_is_broken(tmp_path, name):
    folder = checkpoints.write(tmp_path / name, *architectures.saved(name))
    model = mutations.read(folder)
    assert model.problems == ()
    verdicts = {kind: verdict for kind, _, verdict in mutations.mutated_verdicts(folder, model)}
    for kind in ("one shard of eight dropped", "the last shard alone", "layers doubled", "hidden size doubled"):
        assert verdicts[kind] == "fail", kind
