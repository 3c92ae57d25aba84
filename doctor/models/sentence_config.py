"""The length that a sentence-transformers model states beside its config.json."""

from doctor.facts.model import SentenceLimit
from doctor.models.checkpoint import CheckpointReader
from doctor.models.source import Source

FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def sentence_limit(source: Source) -> SentenceLimit | None:
    """Damage to this file is not noted, since most loaders never open it."""
    names = (f"sentence_{family}_config.json" for family in FAMILIES)
    name = next((each for each in names if each in source.names), None)
    tokens = (CheckpointReader(source).json(name) or {}).get("max_seq_length") if name else None
    return SentenceLimit(name, tokens) if name and isinstance(tokens, int) and 0 < tokens < 2**40 else None
