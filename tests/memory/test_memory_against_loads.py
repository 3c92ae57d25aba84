"""Predictions from headers, against the tensors that transformers really holds."""

import pytest

from tests.support import loads
from tests.support.deploys import facts_of, machine, own_stack

pytestmark = pytest.mark.live

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 512,
}
SMALL |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "llama": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mistral": {"sliding_window": 64},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "num_experts_per_tok": 2},
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "falcon": {"multi_query": True, "num_key_value_heads": None},
}
TOKENS = 256


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_and_cache_of_each_kind_of_layer(tmp_path, family, quantize):
    import torch
    import transformers

    options = {key: value for key, value in (SMALL | FAMILIES[family]).items() if value is not None}
    config = transformers.AutoConfig.for_model(family, **options)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    settings = {"device": "cpu", "quantize": quantize, "max_total_tokens": TOKENS}
    predicted = facts_of(machine(), tmp_path, own_stack(), **settings).plan.tightest

    weights, cache = loads.measure(tmp_path, "causal", "bfloat16", quantize, 0 if quantize else TOKENS)
    assert predicted.weights_bytes == pytest.approx(weights, rel=0.01)
    if not quantize:
        assert predicted.kv_bytes == pytest.approx(cache, rel=0.02)
