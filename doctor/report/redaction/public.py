"""The words and the hosts that redaction leaves alone. The lists are in doctor/data/public.toml."""

import functools
import re

# A number, a size, or the name of a card, a type or a build: 4096, 128k, 8x7b, h100, q4, fp16, sm90, cu121.
FIGURE = re.compile(r"[\d.,x]+([kmgt]i?)?b?|\d+(bit|ms|s)|([a-z]|fp|bf|nf|u?int|sm|cu|cp|py|gfx|mi|g[bh])\d+[a-z]?")


def is_common_word(word: str) -> bool:
    return word.lower() in _listed("words")


def is_figure(word: str) -> bool:
    return bool(FIGURE.fullmatch(word.lower()))


def is_public_host(host: str) -> bool:
    labels = host.lower().rstrip(".").split(".")
    return any(".".join(labels[-count:]) in _listed("domains") for count in (2, 3, 4))


@functools.cache
def _listed(name: str) -> frozenset[str]:
    from doctor.data import table  # which --help does not need

    return frozenset(table("public", dict[str, str])[name].split())
