"""A config's figures under one set of names."""

import re
from typing import Any

from doctor.facts.model import KvHeads, Shape, Task, TensorGroup, VisionEncoder
from doctor.models import keys
from doctor.models import layers as layout
from doctor.models.figures import BadConfig, Config, Figures, text_section
from doctor.models.headers import DTYPE_NAMES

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
LEARNED_POSITIONS = re.compile(r"(wpe|embed_positions|(?<!vision_model\.)embeddings\.position_embeddings)\.weight$")
SINKS = re.compile(r"\.(sinks|attn_sink|attention_sink_bias)$")


def shape_of(config: Config, defaults: Config, tensors: tuple[TensorGroup, ...]) -> Shape:
    text = text_section(config)
    family = FAMILY_DEFAULTS.get(str(text.get("model_type")), {})
    figures = Figures(text, config, defaults, family)
    number = figures.number
    _refuse_empty_sizes(text, defaults)
    hidden = number(*keys.HIDDEN)
    heads = number(*keys.HEADS)
    # Beside a text model that states its own width, the outer config's heads are those of another part.
    of_heads = Figures(text, defaults, family) if Figures(text).get(*keys.HIDDEN) else figures
    head_dim, latent_dim = _head_sizes(figures, of_heads.number(*keys.HEAD_DIM), hidden, heads)
    window = _window(figures)
    rope = _rope(figures)
    unknown = layout.unknown_layout(text, figures)
    layers = layout.layer_kinds(figures, window, heads, is_known=not unknown)
    is_recurrent = any("state" in kind for kind in layers)
    state, convolution = layout.state_elements(figures, hidden, heads, head_dim) if is_recurrent else (0, 0)
    usual = KvHeads(_kv_heads(figures, heads), head_dim, number("v_head_dim") or head_dim)
    return Shape(
        model_type=str(config.get("model_type") or ""),
        architectures=architectures(config),
        task=_task(config, figures),
        dtype=_dtype(figures, tensors),
        layers=layers,
        hidden=hidden,
        intermediate=number(*keys.INTERMEDIATE) or 4 * hidden,
        heads=heads,
        kv_heads=usual.count,
        head_dim=head_dim,
        value_dim=usual.value_dim,
        vocab=number("vocab_size", "padded_vocab_size"),
        experts=number(*keys.EXPERTS),
        active_experts=number(
            "num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts", "num_experts_per_token"
        ),
        expert_intermediate=number(*keys.EXPERT_INTERMEDIATE) or number("intermediate_size"),
        tied=figures.get("tie_word_embeddings") is True,
        context=_context(figures),
        learned_positions=any(LEARNED_POSITIONS.search(group.name) for group in tensors),
        rope_type=str(kind) if (kind := rope.get("rope_type", "type")) else None,
        rope_factor=float(rope.get("factor")) if rope.number("factor") else 1.0,
        rope_original_context=rope.number("original_max_position_embeddings") or None,
        sliding_window=window if "sliding" in layers else None,
        latent_dim=latent_dim,
        state_elements=state,
        convolution_elements=convolution,
        full_heads=layout.full_heads(figures, usual),
        sliding_heads=layout.sliding_heads(figures, usual),
        layers_sharing_cache=number("num_kv_shared_layers"),
        index_dim=number("index_head_dim"),
        compression=layout.compression(figures, len(layers)),
        has_sinks=any(SINKS.search(group.name) for group in tensors),
        unknown_layout=unknown,
        vision=_vision(figures.section("vision_config"), number("mm_tokens_per_image")),
    )


def _head_sizes(figures: Figures, stated: int, hidden: int, heads: int) -> tuple[int, int | None]:
    """Gives the size of a head, and that of the cached latent under latent attention."""
    if latent := figures.number("kv_lora_rank"):
        rotated = figures.number("qk_rope_head_dim")
        return figures.number("qk_nope_head_dim") + rotated, latent + rotated
    return stated or (hidden // heads if heads else 0), None


def _refuse_empty_sizes(text: Config, defaults: Config) -> None:
    for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
        if name in text and not text[name] and defaults.get(name) and "mamba" not in str(text.get("model_type")):
            raise BadConfig(f"{name} is {text[name]!r}, where a positive number belongs")


def _window(figures: Figures) -> int:
    window = figures.number("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
    return 0 if figures.get("use_sliding_window") is False else window


def _context(figures: Figures) -> int | None:
    stated = figures.get("model_max_length")
    if isinstance(stated, int) and 0 < stated < 2**40:  # tokenizers write 1e30 for "no limit"
        return stated
    limit = min(filter(None, (figures.number(key) for key in CONTEXT_KEYS)), default=None)
    # Their positions start after the padding token's.
    return limit - 2 if limit and re.search("roberta|camembert", str(figures.get("model_type"))) else limit


def architectures(config: Config) -> tuple[str, ...]:
    return tuple(config.get("architectures") or ())


def _task(config: Config, figures: Figures) -> Task:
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
    return config.get("auto_map") or {}


def _dtype(figures: Figures, tensors: tuple[TensorGroup, ...]) -> str:
    if (declared := figures.get("dtype", "torch_dtype")) in DTYPE_NAMES.values():
        return str(declared)
    floats = [group for group in tensors if group.dtype in DTYPE_NAMES]
    return DTYPE_NAMES[max(floats, key=lambda group: group.bytes).dtype] if floats else "float32"


def _rope(figures: Figures) -> Figures:
    rope = figures.get("rope_scaling", "rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else {}
    original = {"original_max_position_embeddings": figures.get("original_max_position_embeddings")}
    return Figures(rope if isinstance(rope, dict) else {}, original)


def _kv_heads(figures: Figures, heads: int) -> int:
    grouped = figures.get("new_decoder_architecture") or figures.get("n_head_kv")
    if figures.get("multi_query") and not grouped:
        return 1
    if isinstance(attention := figures.get("attn_config"), dict):
        return Figures(attention).number("kv_n_heads") or heads
    return figures.number(*keys.KV_HEADS) or heads


def _vision(vision: Figures, tokens_per_image: int) -> VisionEncoder | None:
    hidden = vision.number("embed_dim", "hidden_size", "width")
    if not hidden:
        return None
    merged = vision.number("spatial_merge_size", "pooling_kernel_size") ** 2
    patches = (vision.number("image_size") // max(vision.number("patch_size"), 1)) ** 2
    return VisionEncoder(
        hidden=hidden,
        intermediate=vision.number("intermediate_size") or 4 * hidden,
        is_gated=vision.get("hidden_act") == "silu",
        patches_per_token=merged or max(patches // (tokens_per_image or patches or 1), 1),
        keeps_resolution=bool(vision.number("spatial_merge_size")),
    )
