"""Sparse checkpoints that a real engine can start: each has a working tokenizer and a published model's figures."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import checkpoints
from tests.support.checkpoints import LLAMA_8B, llama_config, llama_tensors

QWEN_7B = dict(hidden=3584, intermediate=18944, layers=28, heads=28, kv_heads=4, vocab=152064, context=32768)  # noqa: C408
SMALL = dict(hidden=2048, intermediate=5632, layers=6, heads=32, kv_heads=4, vocab=32000, context=2048)  # noqa: C408
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0},
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}  # fmt: skip
BLOCK = 128
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def write(folder, config, tensors, shards=1):
    checkpoints.write(folder, config | {"bos_token_id": 0, "eos_token_id": 1}, tensors, shards)
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def llama(folder, figures=LLAMA_8B, without=None, **config):
    tensors = {name: entry for name, entry in llama_tensors(**figures).items() if name != without}
    return write(folder, llama_config(**figures) | config, tensors)


def awq(folder):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    config = llama_config(**LLAMA_8B) | {"torch_dtype": "float16", "quantization_config": settings}
    return write(folder, config, checkpoints.packed_in_4_bits(llama_tensors(**LLAMA_8B)))


def fp8(folder):
    config = llama_config(**LLAMA_8B) | {"quantization_config": BLOCK_FP8}
    return write(folder, config, checkpoints.in_fp8(llama_tensors(**LLAMA_8B)))


def qwen(folder):
    tensors = llama_tensors(**QWEN_7B)
    projections = {
        name: shape for name, (_, shape) in tensors.items() if name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
    }
    tensors |= {name.replace(".weight", ".bias"): ("BF16", shape[:1]) for name, shape in projections.items()}
    config = llama_config(**QWEN_7B) | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    return write(folder, config, tensors)


def mixtral(folder):
    tensors = {name: entry for name, entry in llama_tensors(**SMALL).items() if ".mlp." not in name}
    up = [SMALL["intermediate"], SMALL["hidden"]]
    for layer in range(SMALL["layers"]):
        block = f"model.layers.{layer}.block_sparse_moe"
        tensors[f"{block}.gate.weight"] = ("BF16", [8, SMALL["hidden"]])
        for name, shape in {"w1": up, "w2": up[::-1], "w3": up}.items():
            tensors |= {f"{block}.experts.{expert}.{name}.weight": ("BF16", shape) for expert in range(8)}
    experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 8}
    return write(folder, llama_config(**SMALL) | experts, tensors)


def deepseek(folder, shards=1, **changes):
    config = DEEPSEEK_V3 | changes | {"quantization_config": BLOCK_FP8}
    hidden, table = config["hidden_size"], [config["vocab_size"], config["hidden_size"]]
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": [hidden]}
    biases = {}
    for layer in range(config["num_hidden_layers"]):
        has_experts = layer >= config["first_k_dense_replace"]
        shapes |= {
            f"model.layers.{layer}.{name}": shape for name, shape in _deepseek_layer(config, has_experts).items()
        }
        if has_experts:
            biases[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = ("F32", [config["n_routed_experts"]])
    tensors = checkpoints.in_fp8({f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()})
    return write(folder, config, tensors | biases, shards)


def _deepseek_layer(config, has_experts):
    hidden, heads, query, latent = (
        config[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_a_proj": [query, hidden],
        "self_attn.q_a_layernorm": [query],
        "self_attn.q_b_proj": [heads * (plain + rotated), query],
        "self_attn.kv_a_proj_with_mqa": [latent + rotated, hidden],
        "self_attn.kv_a_layernorm": [latent],
        "self_attn.kv_b_proj": [heads * (plain + value), latent],
        "self_attn.o_proj": [hidden, heads * value],
    }
    blocks, up = ["mlp"], [config["intermediate_size"], hidden]
    if has_experts:
        blocks = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(config["n_routed_experts"]))]
        up = [config["moe_intermediate_size"], hidden]
        shapes["mlp.gate"] = [config["n_routed_experts"], hidden]
    for block in blocks:
        shapes |= {f"{block}.gate_proj": up, f"{block}.up_proj": up, f"{block}.down_proj": up[::-1]}
    return shapes


def adapter(folder, rank=16):
    folder.mkdir(parents=True)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 32, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    halves = {"A": [rank, LLAMA_8B["hidden"]], "B": [LLAMA_8B["hidden"], rank]}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": ("BF16", shape)
        for layer in range(LLAMA_8B["layers"])
        for half, shape in halves.items()
    }
    checkpoints.write_safetensors(folder / "adapter_model.safetensors", tensors)
    return folder


BUILDERS = {
    "llama": llama,
    "small": functools.partial(llama, figures=SMALL),
    "long_llama": functools.partial(llama, max_position_embeddings=131072),
    "awq": awq,
    "fp8": fp8,
    "qwen": qwen,
    "mixtral": mixtral,
    "deepseek": functools.partial(deepseek, num_hidden_layers=4, n_routed_experts=32),
    "adapter": adapter,
    "lacks_a_norm": functools.partial(llama, without="model.layers.3.input_layernorm.weight"),
    "lacks_a_projection": functools.partial(llama, without="model.layers.3.mlp.down_proj.weight"),
    "unknown_activation": functools.partial(llama, hidden_act="wiggle"),
}


class Shelf(dict):
    """Builds each checkpoint when its name is first looked up, as in `"vllm serve {llama}".format_map(shelf)`."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, name):
        return self.setdefault(name, BUILDERS[name](self.folder / name))
