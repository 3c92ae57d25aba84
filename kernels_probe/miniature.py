"""A model's config at its real widths, with one layer of each kind, a small vocabulary and a few experts."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]

VOCABULARY, EXPERTS, ACTIVE_EXPERTS = 1024, 4, 2
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth")
OTHER_STACKS = ("num_decoder_layers", "encoder_layers", "decoder_layers")
EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")
CEILINGS = {
    **dict.fromkeys(("vocab_size", "padded_vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(EXPERT_COUNTS, EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token"), ACTIVE_EXPERTS),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", *OTHER_STACKS), 1),
    **dict.fromkeys(("num_nextn_predict_layers", "num_kv_shared_layers"), 0),
}
SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
# Kinds of layer that alternate by a rule, rather than by a list. With these values, two layers show both.
PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 0}
PERIODS.update(full_attention_interval=2, sliding_window_pattern=2, decoder_sparse_step=2, interleave_moe_layer_step=2)


def cut(config: Config, row_block: int | None = None) -> Config:
    """Shrinks a config. Where a kernel takes rows in blocks of `row_block`, experts go only in whole blocks."""
    small = {key: _cut_value(key, value, row_block) for key, value in config.items()}
    for key in LAYER_COUNTS:
        if type(config.get(key)) is int:
            small.update(_layers(config, key))
    return small


def _cut_value(key: str, value: Any, row_block: int | None) -> Any:
    if isinstance(value, dict) and key.endswith("config"):
        return cut(value, row_block)
    if type(value) is int and key in EXPERT_COUNTS and row_block:
        return min(value, row_block + value % row_block)  # a router has a row for each expert
    if type(value) is int and key in CEILINGS:
        return min(value, CEILINGS[key])
    if key in SPECIAL_TOKENS and value is not None:
        return value if type(value) is int and value < VOCABULARY else 1
    return value


def _layers(config: Config, key: str) -> Config:
    count, periodic = config[key], _periods(config)
    lists = {name: value for name, value in config.items() if isinstance(value, list) and len(value) == count > 4}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    if len(kept) == 1 < count and (periodic or config.get("first_k_dense_replace")):
        kept.append(1)
    return {key: len(kept), **periodic, **{name: [value[layer] for layer in kept] for name, value in lists.items()}}


def _periods(config: Config) -> Config:
    periods = {name: value for name, value in PERIODS.items() if type(config.get(name)) is int and config[name] > 1}
    return periods | {name: PERIODS[name] for name in ("attn_layer_offset", "expert_layer_offset") if name in config}
