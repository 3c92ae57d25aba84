"""A config's figures under one set of names. Configs nest them, rename them and omit those that have defaults."""

import re
from typing import Any

from doctor.facts import LayerKind, Shape, StoredQuantization, Task, TensorGroup

Config = dict[str, Any]

TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
# Published configs rely on these class defaults. They count only where transformers' own cannot be read.
FAMILY_DEFAULTS: dict[str, Config] = {
    "gemma2": {"sliding_window_pattern": 2, "head_dim": 256},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131072,
        "head_dim": 256,
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "cohere2": {"sliding_window_pattern": 4},
    "falcon": {"max_position_embeddings": 2048, "multi_query": True},
}
LAYER_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("sliding_attention", "chunked_attention", "local"), "sliding"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "none"),
    "hybrid": "full+state",
}
STORED_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LEARNED_POSITIONS = re.compile(r"(wpe|embed_positions|(?<!vision_model\.)embeddings\.position_embeddings)\.weight$")
MAX_LAYERS = 10_000


class BadConfig(ValueError):
    pass


def text_section(config: Config) -> Config:
    for key in TEXT_SECTIONS:
        if isinstance(config.get(key), dict):
            return text_section(config[key])
    return config


class _Figures:
    """The file's value under any of a figure's names wins over a default."""

    def __init__(self, *layers: Config) -> None:
        self._layers = layers

    def get(self, *names: str) -> Any:
        for layer in self._layers:
            if present := [layer[name] for name in names if name in layer]:
                return next((value for value in present if value is not None), None)
        return None

    def number(self, *names: str) -> int:
        value = self.get(*names)
        if isinstance(value, list):  # by layer
            value = max((item for item in value if isinstance(item, int)), default=None)
        if value is not None and (not isinstance(value, int | float) or not -1 <= value < 2**62):
            name = next(name for name in names if self.get(name) is not None)
            raise BadConfig(f"{name} is {value!r}, where a positive number belongs")
        return max(int(value or 0), 0)


def shape_of(config: Config, defaults: Config, tensors: tuple[TensorGroup, ...]) -> Shape:
    text = text_section(config)
    figures = _Figures(text, config, defaults, FAMILY_DEFAULTS.get(str(text.get("model_type")), {}))
    number = figures.number
    _refuse_empty_sizes(text, defaults)
    hidden = number("hidden_size", "n_embd", "d_model", "dim", "n_embed")
    heads = number("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")
    head_dim = number("head_dim", "d_kv", "kv_channels", "attention_head_dim") or (hidden // heads if heads else 0)
    latent = number("kv_lora_rank")
    if latent:
        head_dim = number("qk_nope_head_dim") + number("qk_rope_head_dim")
    window = number("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
    window = 0 if figures.get("use_sliding_window") is False else window
    rope = _rope(figures)
    layers = _layers(figures, window, heads)
    state, convolution = _state_elements(figures, hidden) if any("state" in kind for kind in layers) else (0, 0)
    return Shape(
        model_type=str(config.get("model_type") or ""),
        architectures=architectures(config),
        task=_task(config, figures),
        dtype=_dtype(figures, tensors),
        layers=layers,
        hidden=hidden,
        intermediate=number("intermediate_size", "ffn_hidden_size", "ffn_dim", "d_ff", "n_inner") or 4 * hidden,
        heads=heads,
        kv_heads=_kv_heads(figures, heads),
        head_dim=head_dim,
        value_dim=number("v_head_dim") or head_dim,
        vocab=number("vocab_size", "padded_vocab_size"),
        experts=number("num_local_experts", "n_routed_experts", "num_experts"),
        active_experts=number("num_experts_per_tok", "experts_per_token", "moe_topk"),
        expert_intermediate=number("moe_intermediate_size") or number("intermediate_size"),
        tied=figures.get("tie_word_embeddings") is True,
        context=_context(figures),
        learned_positions=any(LEARNED_POSITIONS.search(group.name) for group in tensors),
        rope_type=str(kind) if (kind := rope.get("rope_type", "type")) else None,
        rope_factor=float(rope.get("factor")) if rope.number("factor") else 1.0,
        rope_original_context=rope.number("original_max_position_embeddings") or None,
        sliding_window=window if "sliding" in layers else None,
        latent_dim=latent + number("qk_rope_head_dim") if latent else None,
        state_elements=state,
        convolution_elements=convolution,
    )


def _refuse_empty_sizes(text: Config, defaults: Config) -> None:
    for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
        if name in text and not text[name] and defaults.get(name) and "mamba" not in str(text.get("model_type")):
            raise BadConfig(f"{name} is {text[name]!r}, where a positive number belongs")


def _context(figures: _Figures) -> int | None:
    stated = figures.get("model_max_length")
    if isinstance(stated, int) and 0 < stated < 2**40:  # tokenizers write 1e30 for "no limit"
        return stated
    limit = min(filter(None, (figures.number(key) for key in CONTEXT_KEYS)), default=None)
    # Their positions start after the padding token's.
    return limit - 2 if limit and re.search("roberta|camembert", str(figures.get("model_type"))) else limit


def architectures(config: Config) -> tuple[str, ...]:
    listed = config.get("architectures") or []
    if not isinstance(listed, list):
        raise BadConfig(f"architectures is {listed!r}, where a list belongs")
    return tuple(map(str, listed))


def _task(config: Config, figures: _Figures) -> Task:
    name = next(iter(architectures(config)), "")
    generates = name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatModel"))
    hears = any(key in config for key in ("num_mel_bins", "conv_stride", "input_feat_per_channel"))
    if hears or name == "VisionEncoderDecoderModel" or not figures.get("vocab_size", "padded_vocab_size"):
        return "other"
    if any(key in config for key in ("vision_config", "visual", "vision_tower_config")):
        return "vision-language" if generates else "other"
    if figures.get("is_encoder_decoder") and (generates or not name or name.endswith("WithLMHeadModel")):
        return "encoder-decoder"
    return "causal" if generates or not name or "AutoModelForCausalLM" in auto_map(config) else "encoder"


def auto_map(config: Config) -> dict[str, Any]:
    return found if isinstance(found := config.get("auto_map"), dict) else {}


def _dtype(figures: _Figures, tensors: tuple[TensorGroup, ...]) -> str:
    if (declared := figures.get("dtype", "torch_dtype")) in STORED_DTYPES.values():
        return str(declared)
    floats = [group for group in tensors if group.dtype in STORED_DTYPES]
    return STORED_DTYPES[max(floats, key=lambda group: group.bytes).dtype] if floats else "float32"


def _rope(figures: _Figures) -> _Figures:
    rope = figures.get("rope_scaling", "rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else {}
    original = {"original_max_position_embeddings": figures.get("original_max_position_embeddings")}
    return _Figures(rope if isinstance(rope, dict) else {}, original)


def _kv_heads(figures: _Figures, heads: int) -> int:
    grouped = figures.get("new_decoder_architecture") or figures.get("n_head_kv")
    if figures.get("multi_query") and not grouped:
        return 1
    if isinstance(attention := figures.get("attn_config"), dict):
        return _Figures(attention).number("kv_n_heads") or heads
    return figures.number("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num") or heads


def _layers(figures: _Figures, window: int, heads: int) -> tuple[LayerKind, ...]:
    number = figures.number
    count = number("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    listed = figures.get("layer_types", "layers_block_type", "hybrid_override_pattern")
    if not isinstance(listed, list | str | None):
        raise BadConfig(f"layer_types is {listed!r}, where a list belongs")
    if count > MAX_LAYERS:
        raise BadConfig(f"it claims {count:,} layers")

    def kind(layer: int) -> LayerKind:
        if isinstance(listed, list | str) and listed:
            found = LAYER_KINDS.get(str(listed[layer % len(listed)]), "full")
            return "full" if found == "sliding" and not window else found
        if period := number("attn_layer_period"):
            return "full" if layer % period == number("attn_layer_offset") else "state"
        if period := number("full_attention_interval"):
            return "state" if (layer + 1) % period else "full"
        if isinstance(indices := figures.get("attn_layer_indices", "full_attn_idxs"), list):
            return "full" if layer in indices else "state"
        if number("mamba_d_state", "state_size"):
            return "full+state" if heads and number("mamba_d_state") else "state"
        if not window or (figures.get("use_sliding_window") and layer < number("max_window_layers")):
            return "full"
        period = figures.get("sliding_window_pattern", "no_rope_layer_interval")
        return "full" if isinstance(period, int) and period and (layer + 1) % period == 0 else "sliding"

    return tuple(kind(layer) for layer in range(count or len(listed or ())))


def _state_elements(figures: _Figures, hidden: int) -> tuple[int, int]:
    """The recurrent state, and the inputs that the convolution remembers."""
    number = figures.number
    if value_heads := number("linear_num_value_heads"):
        key_dim, values = number("linear_key_head_dim"), value_heads * number("linear_value_head_dim")
        channels = 2 * number("linear_num_key_heads") * key_dim + values
        return values * key_dim, channels * number("linear_conv_kernel_dim")
    state = number("mamba_d_state", "state_size", "ssm_state_size")
    inner = number("mamba_d_ssm") or number("mamba_num_heads") * number("mamba_head_dim")
    inner = inner or (number("mamba_expand", "expand") or 1) * hidden
    channels = inner + 2 * number("mamba_n_groups", "n_groups") * state
    return inner * state, channels * number("mamba_d_conv", "conv_kernel", "conv_L_cache")


def stored_quantization(config: Config) -> StoredQuantization | None:
    declared = _Figures(config, text_section(config)).get("quantization_config", "compression_config")
    if not declared:
        return None
    if not isinstance(declared, dict):
        raise BadConfig(f"quantization_config is {declared!r}, where an object belongs")
    if declared.get("load_in_4bit"):
        kind, double = str(declared.get("bnb_4bit_quant_type", "fp4")), bool(declared.get("bnb_4bit_use_double_quant"))
        return StoredQuantization(method=kind, bits=4, double_quant=double)
    if declared.get("load_in_8bit"):
        return StoredQuantization(method="int8", bits=8)
    groups = declared.get("config_groups")
    scheme = next(iter(groups.values())) if isinstance(groups, dict) and groups else None
    weights = scheme.get("weights") if isinstance(scheme, dict) else None
    figures = _Figures(declared, weights if isinstance(weights, dict) else {})
    return StoredQuantization(
        method=str(declared.get("quant_method") or "undeclared").lower(),
        bits=figures.number("bits", "w_bit", "num_bits") or None,
        group_size=figures.number("group_size", "q_group_size") or None,
        block_size=figures.number("weight_block_size") or None,
        symmetric=figures.get("sym", "symmetric") is not False,
    )
