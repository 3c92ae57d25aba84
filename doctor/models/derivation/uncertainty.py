"""What a config says that the derivation did not understand, and how far that can move the weights."""

import re
from collections.abc import Iterator, Sequence

from doctor.facts.model import Shape, SizeDoubt
from doctor.models.derivation import feed_forward, towers
from doctor.models.derivation.packings import UnmatchedPattern
from doctor.models.derivation.storage import Weights
from doctor.models.stated import Stated

NAMES_SHOWN = 3
NEGLIGIBLE_SHARE = 0.03  # well within the doubt that all derived weights have

EMBEDDING = "model.embed_tokens"
LAYERS, ROUTED = r"^model\.(encoder\.)?layers\.", r"\.experts\."
FEED_FORWARD, UNROUTED = rf"\.mlp\.|{ROUTED}", r"\.mlp\.(?!experts\.)"
MIXERS = r"\.(self_attn|linear_attn|mamba|conv)\."
# The words of a key, and the modules that it is taken to shape. The first that fits decides.
PARTS = {
    r"shared?_expert|dense": UNROUTED,
    r"expert|moe": FEED_FORWARD,
    r"att(n|ention)|head|lora|index|mamba|ssm|linear|(^|_)(q|k|v|qk|kv)_": MIXERS,
    r"ffn|mlp|intermediate": FEED_FORWARD,
    r"emb|vocab": r"embed|lm_head",
}
NARROWS = re.compile(r"latent|rank|groups")
# Judgements, as factors on those modules. Published latent spaces are a half or a quarter of the model's width.
NARROWER, EITHER_WAY = (1 / 8, 1.25), (1 / 2, 2.0)
Sizes = dict[str, int]  # the bytes of each module, as derived


def of_patterns(weights: Weights, derived: Sizes, unmatched: Sequence[UnmatchedPattern]) -> Iterator[SizeDoubt]:
    """Bounds the size under unmatched patterns: each module that one may mean is packed as derived, or as it says."""
    least, most = dict(derived), dict(derived)
    for modules, packing in {(each.modules, each.packing) for each in unmatched}:
        for module in modules:
            other = weights.bytes_as(module, packing)
            least[module], most[module] = min(least[module], other), max(most[module], other)
    names = _listed([each.pattern for each in unmatched if each.modules])
    reason = f"It is not known which modules its quantization means by {names}"
    yield from _doubt(reason, sum(derived.values()), sum(least.values()), sum(most.values()))


def of_unread_sizes(weights: Weights, derived: Sizes, sizes: dict[str, float]) -> Iterator[SizeDoubt]:
    least: dict[str, float] = dict(derived)
    most = dict(least)
    for key, size in sizes.items():
        part = next((part for words, part in PARTS.items() if re.search(words, key)), None)
        shaped = [module for module in derived if part and re.search(part, module)]
        low, high = _factors(key, size, weights, is_placed=bool(shaped))
        for module in shaped or filter(re.compile(LAYERS).search, derived):
            least[module] = min(least[module], low * derived[module])
            most[module] = max(most[module], high * derived[module])
    reason = f"The config's {_listed(list(sizes))} may change the weights in a way that is not modelled"
    yield from _doubt(reason, sum(derived.values()), sum(least.values()), sum(most.values()))


def _factors(key: str, size: float, weights: Weights, is_placed: bool) -> tuple[float, float]:
    vocab, hidden = weights.modules[EMBEDDING]
    if "vocab" in key:  # a further table, whose rows an n-gram model may state as a multiple of the vocabulary
        return 1, 1 + (size if "ratio" in key else size / vocab)
    if "rank" in key and not is_placed:  # thin matrices beside each of a layer's own
        return 1, 1 + size / hidden
    if re.search(r"experts$|num_expert$", key) and "share" not in key:  # further copies of the block
        return EITHER_WAY[0], 1 + size / max(weights.experts, 1)
    return NARROWER if NARROWS.search(key) else EITHER_WAY


def of_unstated(derived: Sizes, stated: Stated, shape: Shape) -> Iterator[SizeDoubt]:
    """Bounds the size by what a model's code decides where its config is silent."""
    total = sum(derived.values())
    if shape.task != "encoder" and stated.get("tie_word_embeddings") is None:
        reason = "The config does not say whether the head shares the embedding's weights"
        yield from _doubt(reason, total, total, total + derived[EMBEDDING])
    if feed_forward.is_gate_guessed(stated):
        gates, ups = (sum(derived[name] for name in derived if name.endswith(end)) for end in ("gate_proj", "up_proj"))
        reason = "The config does not say whether the feed-forward blocks have a gate"
        yield from _doubt(reason, total, total - gates, total - gates + ups)


def of_towers(derived: Sizes) -> Iterator[SizeDoubt]:
    total = sum(derived.values())
    encoders = sum(size for module, size in derived.items() if module.startswith(tuple(towers.SECTIONS.values())))
    least, most = (total + (factor - 1) * encoders for factor in EITHER_WAY)
    yield from _doubt("Its image or audio encoder is taken for a plain transformer", total, least, most)


def _doubt(reason: str, derived: float, least: float, most: float) -> Iterator[SizeDoubt]:
    if most - least > NEGLIGIBLE_SHARE * derived:
        yield SizeDoubt(reason, least / derived, most / derived)


def _listed(names: Sequence[str]) -> str:
    others = len(names) - NAMES_SHOWN
    return ", ".join(name[:80] for name in names[:NAMES_SHOWN]) + (f" and {others} more" if others > 0 else "")
