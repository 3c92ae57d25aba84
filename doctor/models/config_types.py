"""Refuses a config whose values are of the wrong type, before anything computes with them."""

import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from doctor.models import keys
from doctor.models.figures import BadConfig, Config, text_section

NAMES_ITS_MODEL = ("model_type", "architectures", "auto_map")
ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
SIZES = (
    *(*keys.HIDDEN, *keys.LAYERS, *keys.HEADS, *keys.KV_HEADS, *keys.HEAD_DIM, *keys.VOCABULARY),
    *(*keys.INTERMEDIATE, *keys.EXPERTS, *keys.EXPERT_INTERMEDIATE, "max_position_embeddings"),
)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**62


def _is_size(value: Any) -> bool:
    """Tells whether a value is a size. Some families state one for each layer, and write 0 or -1 for none."""
    items = value if isinstance(value, list) else [value]
    return all(item is None or (_is_number(item) and item >= -1 and item == math.floor(item)) for item in items)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


Expected = dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]]
IN_A_MODEL: Expected = {
    SIZES: ("a positive number", _is_size),
    ("rope_theta",): ("a positive number", lambda value: isinstance(value, list | dict) or _is_number(value)),
    ("model_type",): ("a name", lambda value: isinstance(value, str)),
    ("architectures",): ("a list", _is_names),
    (*ROPE_SECTIONS, "auto_map", "text_config", "vision_config"): ("an object", lambda value: isinstance(value, dict)),
}
IN_ROPE: Expected = {
    ("factor", "original_max_position_embeddings"): ("a positive number", lambda each: _is_number(each) and each >= 0),
    ("rope_type", "type"): ("a name", lambda value: isinstance(value, str)),
}


def refuse_wrong_types(config: Config) -> None:
    for section in (config, text_section(config)):
        _expect(section, IN_A_MODEL, "")
        for name, rope in _rope_sections(section):
            _expect(rope, IN_ROPE, f"{name}.")


def refuse_nameless(config: Config) -> None:
    if not any(config.get(key) for key in NAMES_ITS_MODEL):
        raise BadConfig("it has neither model_type nor architectures, so no loader can tell what to build")


def _rope_sections(section: Config) -> Iterator[tuple[str, Config]]:
    for name in ROPE_SECTIONS:
        if rope := section.get(name):
            yield name, rope
            yield from ((f"{name}.{kind}", each) for kind, each in rope.items() if isinstance(each, dict))


def _expect(section: Config, expected: Expected, prefix: str) -> None:
    for names, (kind, fits) in expected.items():
        for name in names:
            if section.get(name) is not None and not fits(section[name]):
                raise BadConfig(f"{prefix}{name} is {reprlib.repr(section[name])}, where {kind} belongs")
