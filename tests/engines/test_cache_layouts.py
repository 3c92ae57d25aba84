"""Today's caches. The expected sizes are those that dry runs of vLLM 0.35.0 and SGLang 1.0.1 gave for these figures."""

import pytest

from doctor.facts import GIB
from doctor.memory.kv_cache import cache_cost
from doctor.models.shape import shape_of
from tests.support import checkpoints
from tests.support.checkpoints import LLAMA_8B
from tests.support.deploys import served

COMMON = {"vocab_size": 1000, "hidden_size": 4096, "num_attention_heads": 64}
SPARSE = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
TWO_KINDS_OF_HEADS = {
    "num_hidden_layers": 48,
    "hybrid_layer_pattern": [0, 1, 1, 1, 1, *[0, 1, 1, 1, 1, 1] * 7, 0],
    "sliding_window": 128,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    "head_dim": 192,
    "v_head_dim": 128,
}
WINDOWS = {
    "num_hidden_layers": 60,
    "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 10,
    "sliding_window": 1024,
    "num_key_value_heads": 16,
    "head_dim": 256,
}
WIDE_FULL_HEADS = WINDOWS | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
AS_TRANSFORMERS_SAVES_THEM = WINDOWS | {"per_layer_config": {"05": {"head_dim": 512, "num_key_value_heads": 4}}}
COMPRESSED = {
    "num_hidden_layers": 61,
    "compress_ratios": [128, *[128, 4] * 30, 0],
    "sliding_window": 128,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "index_head_dim": 128,
}


def shape(config):
    return shape_of(COMMON | config, {}, ())


@pytest.mark.parametrize(
    ("config", "element", "gpus", "step", "tokens", "per_token", "gib"),
    [
        (SPARSE, 2, 8, 8192, 163840, 78324, 11.951),
        (TWO_KINDS_OF_HEADS, 2, 4, 8192, 262144, 55680, 2.177),
        (WIDE_FULL_HEADS, 2, 2, 8192, 65536, 450560, 9.165),
        (AS_TRANSFORMERS_SAVES_THEM, 2, 2, 8192, 65536, 450560, 9.165),
        (COMPRESSED, 1, 8, 16384, 2**20, 479558, 19.968),
    ],
)
def test_a_cache_costs_what_vllm_counts(config, element, gpus, step, tokens, per_token, gib):
    cost = cache_cost(shape(config), element, tensor_parallel=gpus, pages_compressors=True, window_slack=2 * step)
    assert cost.per_token == pytest.approx(per_token, rel=0.01)
    assert cost.of_sequence(tokens) / GIB == pytest.approx(gib, rel=0.011)
    assert not shape(config).unknown_layout


def test_layers_that_share_a_cache_keep_none():
    plain = {"num_hidden_layers": 30, "num_key_value_heads": 2, "head_dim": 128}
    assert cache_cost(shape(plain | {"num_kv_shared_layers": 10}), 2).per_token == 20 * 2 * 2 * 128 * 2


@pytest.mark.parametrize(
    "config",
    [
        {"attn_type_list": [0, 0, 0, 1] * 2},
        {"linear_attn_config": {"kda_layers": [1, 2, 3, 5, 6, 7], "num_heads": 64, "head_dim": 64}},
    ],
)
def test_linear_attention_keeps_a_state_and_no_tokens(config):
    cost = cache_cost(shape({"num_hidden_layers": 8, **config}), 2)
    assert cost.per_token == 2 * 64 * 2 * 64 * 2
    assert cost.state_bytes == 6 * 64 * 64 * 64 * 4


@pytest.mark.parametrize("config", [{"swa_every": 4, "sliding_window": 128}, {"layer_types": ["folded"] * 32}])
def test_an_unknown_layout_is_named_and_counted_as_a_plain_one(tmp_path, config):
    folder = checkpoints.llama(tmp_path, LLAMA_8B, **config)
    result = served("vllm 0.19.0", "H100", folder)
    assert result.facts.plan.tightest.kv_bytes == 1 * GIB
    assert "layout is not known" in result.text("memory.vram")
    assert result.statuses("memory.vram") == {"pass"}


def test_sglang_gives_sliding_layers_a_smaller_pool_from_the_release_that_knows_the_model(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 16
    folder = checkpoints.llama(tmp_path, LLAMA_8B, layer_types=kinds, sliding_window=128)

    def per_token(release, flags=""):
        return served(f"sglang {release}", "H100", folder, flags).facts.plan.tightest.kv_bytes_per_token

    assert per_token("0.5.12") == per_token("1.0.1", "--disable-hybrid-swa-memory") == 2**17
    assert per_token("1.0.1") == round(2**16 * 1.8)
    assert per_token("1.0.1", "--swa-full-tokens-ratio 0.25") == 2**16 * 1.25


@pytest.fixture(params=["model.layers.32.", "mtp.layers.0."])
def predicting(request, tmp_path):
    """An 8B model with one more layer, and its own copy of the embedding, that predicts further tokens."""
    tensors, last = checkpoints.llama_tensors(**LLAMA_8B), "model.layers.31."
    extra = {name.replace(last, request.param): tensor for name, tensor in tensors.items() if name.startswith(last)}
    extra[f"{request.param}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    config = checkpoints.llama_config(**LLAMA_8B) | {"num_nextn_predict_layers": 1}
    return checkpoints.write(tmp_path, config, tensors | extra)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm 0.19.0", "--speculative-config.method mtp"),
        ("vllm 0.19.0", """--speculative-config '{"num_speculative_tokens": 1}'"""),
        ("sglang 0.5.16", "--speculative-algorithm EAGLE"),
    ],
)
def test_prediction_layers_count_only_under_speculation(predicting, engine, flags):
    plain, speculating = (served(engine, "H100", predicting, each).facts.plan for each in ("", flags))
    one_layer = 2 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096 + 2 * 4096)
    assert speculating.tightest.weights_bytes - plain.tightest.weights_bytes == one_layer
    assert speculating.tightest.kv_bytes_per_token == plain.tightest.kv_bytes_per_token * 33 / 32
    assert not speculating.memory_doubts


def test_a_vision_encoder_has_a_peak_and_can_be_left_out(tmp_path):
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "spatial_merge_size": 2, "hidden_act": "silu"}
    config = checkpoints.llama_config(**LLAMA_8B | {"context": 128000})
    config |= {"vision_config": vision, "model_type": "qwen2_5_vl"}
    tower = {"visual.blocks.0.mlp.up_proj.weight": ("BF16", [3420, 1280])}
    folder = checkpoints.write(tmp_path, config, checkpoints.llama_tensors(**LLAMA_8B) | tower)
    seeing, blind = (served("vllm 0.35.0", "H100", folder, each).facts.plan for each in ("", "--language-model-only"))
    assert seeing.tightest.overhead_parts["activations"] / GIB == pytest.approx(16.7, rel=0.03)
    assert blind.tightest.overhead_parts["activations"] < 2 * GIB
    assert seeing.tightest.weights_bytes - blind.tightest.weights_bytes == 3420 * 1280 * 2
    assert seeing.tightest.may_save_bytes > 14 * GIB
    assert not blind.memory_doubts
