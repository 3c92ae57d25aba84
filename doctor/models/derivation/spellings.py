"""The names that published checkpoints have for a module that is derived under Llama's name."""

import itertools
import re
from collections.abc import Iterable, Iterator

PREFIXES = (
    *("model.language_model", "language_model.model", "language_model", "thinker.model", "llm.model", "model.llm"),
    *("model.text_model", "model.decoder", "backbone", "transformer"),
)
SYNONYMS = {
    "lm_head": ("head", "output_layer", "embed_out"),
    "layers": ("h",),
    "self_attn": ("attn", "attention", "self_attention", "mixer"),
    "linear_attn": ("self_attn",),
    "mamba": ("mixer",),
    "mlp": ("block_sparse_moe", "feed_forward", "ffn", "mixer"),
    "experts": ("moe.experts",),
    "shared_experts": ("shared_expert", "shared_mlp"),
    "gate_proj": ("w1", "gate_up_proj"),
    "up_proj": ("w3", "gate_up_proj"),
    "down_proj": ("w2",),
    "q_proj": ("wq", "qkv_proj", "query_key_value"),
    "k_proj": ("wk", "qkv_proj", "query_key_value"),
    "v_proj": ("wv", "qkv_proj", "query_key_value"),
    "o_proj": ("wo", "out_proj"),
    "q_a_proj": ("wq_a",),
    "q_b_proj": ("wq_b",),
    "kv_proj": ("wkv",),
    "o_a_proj": ("wo_a",),
    "o_b_proj": ("wo_b",),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
    **dict.fromkeys(("in_proj_a", "in_proj_b"), ("in_proj_ba",)),
}


class Spellings:
    """Keeps to the words that a quantization's own patterns use, since those are the checkpoint's."""

    def __init__(self, patterns: Iterable[str]) -> None:
        text = " ".join(patterns).replace("\\", "")
        used = _words(text)
        self._prefixes = ["model.", "", *(f"{each}." for each in PREFIXES if _words(each) - {"model"} <= used)]
        self._synonyms = {word: [each for each in others if _words(each) <= used] for word, others in SYNONYMS.items()}
        # Where experts have a block of their own name, `mlp` means the dense layers alone.
        self._has_sparse_block = "block_sparse_moe" in text and "mlp.experts" not in text

    def of(self, module: str) -> Iterator[str]:
        inner = module.removeprefix("model.")
        if self._has_sparse_block:
            inner = re.sub(r"mlp(?=\.(shared_)?expert)", "block_sparse_moe", inner)
        for name in {inner, inner.replace("experts.0.", "experts.")}:  # experts may be stacked in one tensor
            for parts in itertools.product(*((part, *self._synonyms.get(part, ())) for part in name.split("."))):
                yield from (prefix + ".".join(parts) for prefix in self._prefixes)


def _words(text: str) -> set[str]:
    """Drops the digits, as a pattern may write w1 as w[123]."""
    return set(re.findall(r"[a-z_]+", text))
