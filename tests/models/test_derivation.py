"""Weights that are derived from a config: quantizers' names for modules, and the doubt over what is not understood."""

import math

import pytest

from doctor.facts.model import Model
from doctor.models.derivation import derived_weights
from doctor.models.shape import shape_of

LAYERS, HIDDEN, EXPERTS, WIDTH = 2, 1024, 16, 512
MIXTURE = {
    "model_type": "acme",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": 2048,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_attention_heads": 8,
    "num_hidden_layers": LAYERS,
    "tie_word_embeddings": False,
    "vocab_size": 1024,
}
ROUTED, ATTENTION = LAYERS * EXPERTS * 3 * WIDTH * HIDDEN, LAYERS * 4 * HIDDEN**2
NVFP4_BYTES, MXFP8_BYTES = 9 / 16, 33 / 32
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def derived(quantization=None, **changes):
    config = MIXTURE | changes | {"quantization_config": quantization}
    return derived_weights(Model(id="m", config=config), shape_of(config, {}, ()))


def size(result, part=""):
    return sum(group.bytes * group.count for group in result[0] if part in group.name)


def bounds(result):
    factors = [(doubt.least, doubt.most) for doubt in result[1]]
    return tuple(size(result) * math.prod(side) for side in zip(*factors, strict=True))


def layered(algorithms, **others):
    layers = {
        name.format(layer=layer, expert=expert): {"quant_algo": algorithm}
        for name, algorithm in algorithms.items()
        for layer in range(LAYERS)
        for expert in range(EXPERTS)
    }
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} | others


@pytest.mark.parametrize("key", ["moe_latent_size", "routed_expert_hidden_size"])
def test_experts_that_work_in_a_latent_space(key):
    result = derived(**{key: HIDDEN // 4})
    assert size(result, ".experts.") == 2 * ROUTED // 4
    assert size(result, "latent_proj") == 2 * LAYERS * 2 * HIDDEN * HIDDEN // 4


@pytest.mark.parametrize(
    "names",
    [
        ["layers.{layer}.ffn.experts"],
        ["thinker.model.layers.{layer}.mlp.experts"],
        ["backbone.layers.{layer}.mixer.experts.{expert}"],
        [f"model.layers.{{layer}}.feed_forward.experts.{name}" for name in ("gate_up_proj", "down_proj")],
        [f"language_model.model.layers.{{layer}}.block_sparse_moe.experts.{{expert}}.w{n}" for n in (1, 2, 3)],
        [r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$"],
    ],
)
def test_each_family_s_name_for_its_experts(names):
    result = derived(layered(dict.fromkeys(names, "NVFP4")))
    assert (size(result, ".experts."), size(result, "self_attn")) == (ROUTED * NVFP4_BYTES, 2 * ATTENTION)
    assert not result[1]


def test_experts_beside_a_dense_block_are_not_passed_over_with_it():
    ignored = [f"model.language_model.layers.{layer}.mlp*" for layer in range(LAYERS)]
    result = derived(NVFP4 | {"ignore": ignored}, enable_moe_block=True)
    assert size(result, ".experts.") == ROUTED * NVFP4_BYTES
    assert size(result, "mlp.up_proj") == 2 * LAYERS * 2048 * HIDDEN


def test_nor_are_those_in_a_block_of_another_name():
    result = derived(NVFP4 | {"ignore": ["re:.*mlp.*", "re:.*block_sparse_moe.gate"]}, first_k_dense_replace=1)
    assert size(result, ".experts.") == ROUTED / LAYERS * NVFP4_BYTES


def test_what_a_second_quantizer_passed_over_is_still_fp8():
    result = derived(layered({"layers.{layer}.ffn.experts": "NVFP4"}, quant_method="fp8", ignore=["*.attn.*"]))
    assert size(result, "self_attn") == pytest.approx(ATTENTION, rel=0.001)


def test_mxfp8_has_a_scale_for_32_values():
    assert size(derived(layered({"model.layers.{layer}.self_attn": "MXFP8"})), "self_attn") == ATTENTION * MXFP8_BYTES


@pytest.mark.parametrize(
    ("overrides", "bytes_each"),
    [
        ({"dynamic": {"-:.*attn.*": {}}}, 2),
        ({"dynamic": {"+:.*attn.*": {"bits": 8}}}, 1),
        ({"extra_config": {"self_attn": {"bits": 16}}}, 2),
    ],
)
def test_settings_for_single_modules(overrides, bytes_each):
    assert size(derived(GPTQ | overrides), "self_attn") == pytest.approx(ATTENTION * bytes_each, rel=0.03)


def test_a_target_that_is_not_understood_can_only_save():
    result = derived(layered({"model.layers.{layer}.pool.units": "NVFP4"}))
    least, most = bounds(result)
    assert least <= size(derived(layered({"experts": "NVFP4"}))) < most == size(result)
    assert "model.layers.0.pool.units" in result[1][0].reason


@pytest.mark.parametrize("ignored", ["*.pool.*", "mlp.experts.0", "mlp.experts.3"])
def test_an_exception_that_is_not_understood_can_only_add(ignored):
    result = derived(NVFP4 | {"ignore": [ignored]})
    assert bounds(result) == pytest.approx((size(derived(NVFP4)), size(derived())))


def test_the_doubt_keeps_to_the_layer_and_the_part_that_are_named():
    least, most = bounds(derived(NVFP4 | {"ignore": ["model.layers.1.self_attn.odd_proj"]}))
    assert most - least == pytest.approx(ATTENTION / LAYERS * (2 - NVFP4_BYTES))


def test_names_of_slight_or_absent_parts_raise_no_doubt():
    assert not derived(NVFP4 | {"ignore": ["model.visual*", "mtp*", "model.layers.9.mlp", "re:.*router$", ""]})[1]


def test_a_size_that_nothing_reads_puts_its_part_in_doubt():
    result = derived(expert_latent_dim=HIDDEN // 4)
    least, most = bounds(result)
    assert least < size(derived(moe_latent_size=HIDDEN // 4)) < size(result) < most < 1.25 * size(result)
    assert "expert_latent_dim" in result[1][0].reason


def test_a_size_of_attention_leaves_the_experts_out_of_doubt():
    result = derived(text_config=MIXTURE | {"attention_inner_dim": 4096})
    assert bounds(result) == pytest.approx((size(result) - ATTENTION, size(result) + 2 * ATTENTION))


def test_experts_under_an_unknown_key_are_within_the_doubt():
    assert bounds(derived(num_experts=None, n_pooled_experts=EXPERTS))[1] > size(derived())


def test_a_further_table_can_only_add():
    result = derived(ngram_vocab_size=100_000)
    least, most = bounds(result)
    assert least == size(result) < size(result) + 2 * 100_000 * HIDDEN <= most


def test_widths_that_differ_by_expert_are_in_doubt():
    assert "moe_intermediate_size" in derived(moe_intermediate_size=[WIDTH, 64])[1][0].reason


def test_keys_that_repeat_a_figure_or_shape_no_matrix_raise_no_doubt():
    assert not derived(swa_num_attention_heads=8, layer_norm_eps=1e-5, chunk_size=128, num_experts_per_tok=2)[1]


def test_what_only_the_model_s_code_knows():
    assert bounds(derived(hidden_act=None)) == pytest.approx((size(derived(hidden_act="relu2")), size(derived())))
    tied, untied = (size(derived(vocab_size=100_000, tie_word_embeddings=tie)) for tie in (True, False))
    assert bounds(derived(vocab_size=100_000, tie_word_embeddings=None)) == pytest.approx((tied, untied))


def test_an_encoder_s_design_is_in_doubt():
    result = derived(architectures=["AcmeForCausalLM"], vision_config={"hidden_size": 512, "depth": 8})
    assert bounds(result)[1] == pytest.approx(size(result) + size(result, "vision_tower"))
