"""What each layer of a model keeps between tokens, as its config says."""

import re

from doctor.facts.model import KvHeads, LayerKind
from doctor.models import keys
from doctor.models.figures import BadConfig, Config, Figures

MAX_LAYERS = 10_000
NAMED_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("full_attention", "attention", "global", "*"), "full"),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "local"), "sliding"),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "sliding"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "none"),
    "hybrid": "full+state",
}
# Each of these keys lists a word or a number for each layer.
LISTS: dict[str, dict[str, LayerKind]] = {
    **dict.fromkeys(("layer_types", "layers_block_type", "hybrid_override_pattern"), NAMED_KINDS),
    "hybrid_layer_pattern": {"0": "full", "1": "sliding"},
    "attn_type_list": {"0": "state", "1": "full"},
}
# A key with such a name says how the cache is laid out. Unless it is one that is read, the layout is not known.
LAYOUT_KEY = re.compile(
    r"(^|_)(swa|ssm|kda|cla|nsa|dsa|lightning|compress\w*|indexer|hybrid|mixer|hisparse)(_|$)|^index_|^block_configs$"
    r"|(sparse|linear|local|global|full)_att|att\w*_(types?|pattern|layers|period|interval)$|kv_(shar|reuse)"
)
READ_KEY = re.compile(
    r"layer_types|hybrid_(override|layer)_pattern|attn_type_list|attn_layer_period|full_attention_interval"
    r"|full_attn_idxs|linear_attn_config|compress_rat(io|e)s|global_attn_every_n_layers"
    r"|num_kv_shared_layers|index_(head_dim|n_heads|topk)"
    r"|swa_(num_\w+_heads|(v_)?head_dim)|(mamba_)?(d_)?ssm(_state_size)?"
    r"|.*(rope|theta|bias|dtype|scale|eps|dropout|norm|multiplier|factor).*"  # they change no size
)


def layer_kinds(figures: Figures, window: int, heads: int, is_known: bool) -> tuple[LayerKind, ...]:
    """Gives each layer's kind. Under a layout that is not known, none is taken to have the sliding window."""
    count = figures.number(*keys.LAYERS)
    if count > MAX_LAYERS:
        raise BadConfig(f"it claims {count:,} layers")
    if listed := _listed(figures):
        words, kinds = listed
        found = (kinds.get(words[layer % len(words)], "full") for layer in range(count or len(words)))
        return tuple("full" if kind == "sliding" and not window else kind for kind in found)
    window = window if is_known else 0
    return tuple(
        _recurrent_or_not(figures, layer, heads) or _sliding_or_not(figures, layer, window) for layer in range(count)
    )


def _listed(figures: Figures) -> tuple[list[str], dict[str, LayerKind]] | None:
    for key, kinds in LISTS.items():
        if not isinstance(listed := figures.get(key), list | str | None):
            raise BadConfig(f"{key} is {listed!r}, where a list belongs")
        if listed:
            return list(map(str, listed)), kinds
    return None


def _recurrent_or_not(figures: Figures, layer: int, heads: int) -> LayerKind | None:
    """Gives None for a model with no recurrent layers."""
    number = figures.number
    if period := number("attn_layer_period"):
        return "full" if layer % period == number("attn_layer_offset") else "state"
    if period := number("full_attention_interval"):
        return "state" if (layer + 1) % period else "full"
    if isinstance(indices := figures.get("attn_layer_indices", "full_attn_idxs"), list):
        return "full" if layer in indices else "state"
    if isinstance(ordinals := figures.section("linear_attn_config").get("kda_layers"), list):
        return "state" if layer + 1 in ordinals else "full"
    if number("mamba_d_state", "state_size"):
        return "full+state" if heads and number("mamba_d_state") else "state"
    return None


def _sliding_or_not(figures: Figures, layer: int, window: int) -> LayerKind:
    if not window or (figures.get("use_sliding_window") and layer < figures.number("max_window_layers")):
        return "full"
    period = figures.get("sliding_window_pattern", "no_rope_layer_interval", "global_attn_every_n_layers")
    if isinstance(period, str) and period:  # such as LLLG, for local and global
        return "full" if period[layer % len(period)] == "G" else "sliding"
    return "full" if isinstance(period, int) and period and (layer + 1) % period == 0 else "sliding"


def unknown_layout(text: Config, figures: Figures) -> tuple[str, ...]:
    """Names the keys, and the kinds of layer, that shape the cache in a way that is not modelled."""
    named = [key for key, value in text.items() if value and LAYOUT_KEY.search(key) and not READ_KEY.fullmatch(key)]
    if any(own.keys() - {"head_dim", "num_key_value_heads"} for own in _own_figures(figures)):
        named.append("per_layer_config")
    words, kinds = _listed(figures) or ([], {})
    return (*named, *sorted(set(words) - kinds.keys()))


def _own_figures(figures: Figures) -> list[Config]:
    by_layer = figures.get("per_layer_config")
    return [own for own in by_layer.values() if isinstance(own, dict)] if isinstance(by_layer, dict) else []


def full_heads(figures: Figures, usual: KvHeads) -> KvHeads | None:
    """Gives the full layers' own heads, which Gemma 4 makes fewer and wider. transformers saves them by layer."""
    own = Figures(*_own_figures(figures))
    width = own.number("head_dim") or figures.number("global_head_dim")
    fewer = figures.number("num_global_key_value_heads") if figures.get("attention_k_eq_v") else 0
    return KvHeads(own.number("num_key_value_heads") or fewer or usual.count, width, width) if width else None


def sliding_heads(figures: Figures, usual: KvHeads) -> KvHeads | None:
    heads = KvHeads(
        figures.number("swa_num_key_value_heads") or usual.count,
        figures.number("swa_head_dim") or usual.key_dim,
        figures.number("swa_v_head_dim") or usual.value_dim,
    )
    return None if heads == usual else heads


def compression(figures: Figures, layers: int) -> tuple[int, ...]:
    ratios = figures.get("compress_ratios")
    if ratios is None and (listed := _listed(figures)):  # as transformers writes the same
        ratios = [figures.section("compress_rates").number(word) for word in listed[0]]
    if not isinstance(ratios, list | None) or not all(isinstance(ratio, int) for ratio in ratios or ()):
        raise BadConfig(f"compress_ratios is {ratios!r}, where a list of numbers belongs")
    return tuple(ratios[:layers]) if ratios and any(ratios) else ()


def state_elements(figures: Figures, hidden: int, heads: int, head_dim: int) -> tuple[int, int]:
    """Gives the recurrent state of one layer, and the inputs that its convolution remembers."""
    number, delta = figures.number, figures.section("linear_attn_config").number
    if value_heads := number("linear_num_value_heads"):
        key_dim, values = number("linear_key_head_dim"), value_heads * number("linear_value_head_dim")
        channels = 2 * number("linear_num_key_heads") * key_dim + values
        return values * key_dim, channels * number("linear_conv_kernel_dim")
    if width := delta("num_heads") * delta("head_dim"):
        return width * delta("head_dim"), 3 * width * delta("short_conv_kernel_size")
    if figures.get("attn_type_list"):
        return heads * head_dim * head_dim, 0
    state = number("mamba_d_state", "state_size", "ssm_state_size")
    inner = number("mamba_d_ssm") or number("mamba_num_heads") * number("mamba_head_dim")
    inner = inner or (number("mamba_expand", "expand") or 1) * hidden
    channels = inner + 2 * number("mamba_n_groups", "n_groups") * state
    return inner * state, channels * number("mamba_d_conv", "conv_kernel", "conv_L_cache")
