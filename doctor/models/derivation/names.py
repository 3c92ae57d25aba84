"""Matches derived modules, under any alias, with the names, globs and `re:` patterns that quantizers list."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from doctor.models.figures import Underivable

EVERY_LINEAR = "Linear"
# A pattern that could backtrack for ever on a module's name.
CATASTROPHIC_REGEX = re.compile(r"\)[*+{]|([*+{][^*+{]*){5}|(\?[^?]*){12}|(\([^(]*){12}")
ONE_LAYER = re.compile(r"(?<![a-z_])(?:layers|h|blocks)\.(\d{1,9})(?:\.|$)")
ONE_EXPERT = re.compile(r"(?<=experts\.)\d+")
# What is derived as a plain tensor or not at all, and is a small part of a model.
NEGLIGIBLE = re.compile(
    r"norm|bias|vis(ion|ual)|audio|image|patch|projector|merger|mlp1|talker|mtp|nextn|eh_proj|embed|head|conv1d"
    r"|router|gate\W*$|index|compressor|A_log"
)
OF_MIXER = re.compile(r"attn|attention|mamba")
OF_ONE_MATRIX = re.compile(r"shared?_|_proj\w*\W*$")
OF_EXPERTS = re.compile(r"moe|(?<!shared_)(?<!share_)expert|\.\d+\..*\.\d+\.")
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


class Found(NamedTuple):
    modules: set[str]
    unmatched: dict[str, frozenset[str]]  # each pattern that names no module, with those that it may mean


class Modules:
    """The derived modules, in which expert 0 stands for all of its layer's."""

    def __init__(self, modules: Iterable[str], patterns: Iterable[str], experts: int) -> None:
        spellings = ModuleAliases({ONE_EXPERT.sub("0", pattern) for pattern in patterns})
        self._experts = experts
        self._spelled = {module: tuple(spellings.of(module)) for module in modules}
        self._by_layer: dict[str | None, list[str]] = {}
        for module in self._spelled:
            self._by_layer.setdefault(_layer_in(module), []).append(module)

    def find(self, patterns: Iterable[str]) -> Found:
        alike: dict[str, set[str]] = {}
        for pattern in patterns:
            alike.setdefault(ONE_EXPERT.sub("0", pattern), set()).add(pattern)
        found = Found(set(), {})
        for pattern, written in alike.items():
            is_of_some_experts = bool(ONE_EXPERT.search(pattern)) and len(written) < self._experts
            if not is_of_some_experts and (named := self._named(pattern)):
                found.modules.update(named)
            elif not NEGLIGIBLE.search(pattern) and (meant := self._may_mean(pattern)):
                found.unmatched[min(written)] = meant
        return found

    def _named(self, pattern: str) -> list[str]:
        if pattern == EVERY_LINEAR:
            return [module for module in self._spelled if module != "lm_head"]
        spelled = ((module, self._spelled[module]) for module in self._in_layer_of(pattern))
        if "*" in pattern or pattern.startswith("re:"):
            matches = _compiled(pattern).match
            return [module for module, names in spelled if any(map(matches, names))]
        part = f".{pattern.removesuffix('.weight').strip('.')}."
        return [module for module, names in spelled if any(part in f".{name}." for name in names)]

    def _may_mean(self, pattern: str) -> frozenset[str]:
        modules = self._in_layer_of(pattern)
        if OF_MIXER.search(pattern):
            return frozenset(filter(OF_MIXER.search, modules))
        if OF_ONE_MATRIX.search(pattern) and not OF_EXPERTS.search(pattern):
            return frozenset(module for module in modules if ".experts." not in module)
        return frozenset(modules)

    def _in_layer_of(self, pattern: str) -> Iterable[str]:
        layer = None if pattern.startswith("re:") else _layer_in(pattern)
        return self._spelled if layer is None else self._by_layer.get(layer, ())


def _layer_in(name: str) -> str | None:
    return found[1] if (found := ONE_LAYER.search(name)) else None


def _compiled(pattern: str) -> re.Pattern[str]:
    if not pattern.startswith("re:"):
        return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    if any(CATASTROPHIC_REGEX.search(branch) for branch in (pattern.split("|") if "(" not in pattern else [pattern])):
        raise Underivable(f"its quantization has a pattern that is too intricate to apply: {pattern[:80]}")
    try:
        return re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError) as error:
        raise Underivable(f"its quantization has a pattern that is not valid: {pattern[:80]}") from error


class ModuleAliases:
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
