"""The keys of a config that look like sizes, and that nothing read."""

import re
from collections.abc import Iterator
from typing import Any

from doctor.models import keys
from doctor.models.figures import Config, text_section
from doctor.models.stated import LARGEST_FIGURE

SIZE = re.compile(r"(^|_)(size|dim|width|(low)?rank|heads?|experts?|layers?|blocks|groups|(dim|proj)_factor)s?(_|$)")
# Sizes of no matrix, of a slight one, or of one that is not loaded.
NEGLIGIBLE = re.compile(
    r"window|chunk|kernel|conv|block_size|patch|rope|rotary|position|top_?k|per_tok|_ids?$|_idx|indices|beam|batch"
    r"|mtp|nextn|hash|expert_group|every_n|^(ep|tp|qk_head|unpadded_vocab)_|image|vision|audio|classifier|pooler"
    r"|norm|multiplier|router|capacity|zero_expert|_base$|time_step|per_layer_input|^mamba_(n_heads|d_head)$"
)
TAKEN_AS_UNIFORM = (*keys.HEADS, *keys.KV_HEADS, *keys.EXPERTS, *keys.EXPERT_INTERMEDIATE)


class TrackedConfig(dict[str, Any]):
    """A config, with its text section, that notes which keys are looked up."""

    def __init__(self, config: Config) -> None:
        text = text_section(config)
        super().__init__({key: TrackedConfig(each) if _leads_to(each, text) else each for key, each in config.items()})
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def _leads_to(value: Any, text: Config) -> bool:
    return isinstance(value, dict) and text_section(value) is text


def unread_sizes(config: TrackedConfig) -> Iterator[tuple[str, float]]:
    """Yields each with its largest value. One that repeats a figure of the same kind tells nothing new."""
    text = text_section(config)
    read = {*keys.KV_HEADS, *(text.read if isinstance(text, TrackedConfig) else ())}  # multi_query overrules those
    sizes = {key: found for key, value in text.items() if (found := _sizes_in(value))}
    understood = {key for key in read & sizes.keys() if len(sizes[key]) == 1 or key not in TAKEN_AS_UNIFORM}
    known = {(_kind(key), size) for key in understood for size in sizes[key]}
    for key in sorted(sizes.keys() - understood):
        is_repeated = all((_kind(key), size) in known for size in sizes[key])
        if SIZE.search(key) and not NEGLIGIBLE.search(key) and not is_repeated:
            yield key, max(sizes[key])


def _sizes_in(value: Any) -> set[float]:
    values = value if isinstance(value, list) else [value]
    return {each for each in values if type(each) in (int, float) and 0 < each < LARGEST_FIGURE}


def _kind(key: str) -> tuple[str, ...]:
    return tuple(key.split("_")[-2:])
