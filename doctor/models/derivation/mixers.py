"""The matrices with which a layer mixes tokens: attention in its several forms, or a recurrent block."""

import math

from msgspec.structs import astuple

from doctor.facts.model import Shape
from doctor.models.derivation.storage import Shapes, prefixed
from doctor.models.stated import Stated, by_layer

GATED_QUERIES = ("qwen3_next", "qwen3_5", "afmoe")


def attention(stated: Stated, shape: Shape, layer: int) -> Shapes:
    if stated.number("kv_lora_rank"):
        modules = _latent(stated, shape)
    elif stated.number("o_lora_rank"):
        modules = _compressed(stated, shape, layer)
    else:
        modules = _grouped(stated, shape, layer)
    if (heads := stated.number("index_n_heads")) and (size := stated.number("index_head_dim")):
        queries = stated.number("q_lora_rank") or shape.hidden
        modules |= {"indexer.wq_b": (heads * size, queries), "indexer.wk": (size, shape.hidden)}
    return prefixed("self_attn", modules)


def _grouped(stated: Stated, shape: Shape, layer: int) -> Shapes:
    hidden, heads = shape.hidden, shape.heads
    is_full = shape.layers[layer] == "full"
    own = shape.full_heads if is_full else shape.sliding_heads
    kv_heads, key_size, value_size = astuple(own) if own else (shape.kv_heads, shape.head_dim, shape.value_dim)
    is_gated = stated.get("attn_output_gate") or shape.model_type.startswith(GATED_QUERIES)
    modules: Shapes = {
        "q_proj": (heads * key_size * (2 if is_gated else 1), hidden),
        "k_proj": (kv_heads * key_size, hidden),
        "v_proj": (kv_heads * value_size, hidden),
        "o_proj": (hidden, heads * value_size),
    }
    if is_full and stated.get("attention_k_eq_v"):
        del modules["v_proj"]
    return modules


def _latent(stated: Stated, shape: Shape) -> Shapes:
    hidden, heads = shape.hidden, shape.heads
    latent, plain, rotated = map(stated.number, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"))
    queries: Shapes = {"q_proj": (heads * (plain + rotated), hidden)}
    if rank := stated.number("q_lora_rank"):
        queries = {"q_a_proj": (rank, hidden), "q_b_proj": (heads * (plain + rotated), rank)}
    return queries | {
        "kv_a_proj_with_mqa": (latent + rotated, hidden),
        "kv_b_proj": (heads * (plain + shape.value_dim), latent),
        "o_proj": (hidden, heads * shape.value_dim),
    }


def _compressed(stated: Stated, shape: Shape, layer: int) -> Shapes:
    """Gives attention whose queries and outputs both pass through a low rank, and whose keys a compressor pools."""
    hidden, size = shape.hidden, stated.number("head_dim")
    rank, outputs = stated.number("q_lora_rank"), stated.number("o_lora_rank")
    return {
        "q_a_proj": (rank, hidden),
        "q_b_proj": (shape.heads * size, rank),
        "kv_proj": (size, hidden),
        "o_a_proj": (outputs, shape.heads * size),
        "o_b_proj": (hidden, outputs * stated.number("o_groups")),
        "compressor": (2 * size if by_layer(stated.get("compress_ratios"), layer) else 0, hidden),
    }


def recurrent(stated: Stated, shape: Shape) -> Shapes:
    number, hidden = stated.number, shape.hidden
    if heads := number("linear_num_value_heads"):  # a gated delta net
        keys = number("linear_num_key_heads") * number("linear_key_head_dim")
        values = heads * number("linear_value_head_dim")
        inputs = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
        modules: Shapes = {name: (rows, hidden) for name, rows in inputs.items()}
        return prefixed("linear_attn", modules | {"out_proj": (hidden, values)})
    delta = Stated(section if isinstance(section := stated.get("linear_attn_config"), dict) else {})
    inner = delta.number("num_heads") * delta.number("head_dim")
    if inner := inner or number("linear_num_heads") * number("linear_head_dim"):  # Kimi's delta attention
        names = ("q_proj", "k_proj", "v_proj", *(["g_proj"] if delta.get("use_full_rank_gate") else []))
        return prefixed("self_attn", dict.fromkeys(names, (inner, hidden)) | {"o_proj": (hidden, inner)})
    if state := number("mamba_d_state", "state_size", "ssm_state_size"):
        return prefixed("mamba", _mamba(stated, hidden, state))
    if number("conv_L_cache"):
        return {"conv.in_proj": (3 * hidden, hidden), "conv.out_proj": (hidden, hidden)}
    inner = shape.heads * shape.head_dim or hidden  # linear attention: queries, keys, values and a gate
    return {"linear_attn.in_proj": (4 * inner, hidden), "linear_attn.out_proj": (hidden, inner)}


def _mamba(stated: Stated, hidden: int, state: int) -> Shapes:
    number = stated.number
    inner = number("mamba_d_ssm") or number("mamba_num_heads") * number("mamba_head_dim")
    inner = inner or (number("mamba_expand", "expand") or 2) * hidden
    if groups := number("mamba_n_groups", "n_groups", "mamba_ngroups"):  # Mamba-2 projects its state from the input
        return {"in_proj": (2 * inner + 2 * groups * state, hidden), "out_proj": (hidden, inner)}
    rank = number("mamba_dt_rank", "time_step_rank") or math.ceil(hidden / 16)
    return {
        "in_proj": (2 * inner, hidden),
        "x_proj": (rank + 2 * state, inner),
        "dt_proj": (inner, rank),
        "out_proj": (hidden, inner),
    }
