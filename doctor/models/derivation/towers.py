"""Vision and audio encoders, each taken for a plain transformer with a projector."""

from collections.abc import Iterator

from doctor.models import keys
from doctor.models.derivation.storage import Shapes, prefixed
from doctor.models.figures import Config
from doctor.models.stated import Stated

SECTIONS = {"vision_config": "vision_tower", "audio_config": "audio_tower"}
MAX_LAYERS = 1000


def towers(config: Config, text_hidden: int) -> Iterator[Shapes]:
    holder = thinker if isinstance(thinker := config.get("thinker_config"), dict) else config
    for key, name in SECTIONS.items():
        if isinstance(section := holder.get(key), dict):
            yield from (prefixed(name, part) for part in _tower(Stated(section), text_hidden))


def _tower(stated: Stated, text_hidden: int) -> Iterator[Shapes]:
    number = stated.number
    hidden = number("embed_dim", *keys.HIDDEN)
    width = number(*keys.INTERMEDIATE, "encoder_ffn_dim") or 4 * hidden
    is_gated = stated.get("hidden_act") == "silu" or "gemma4" in str(stated.get("model_type"))
    block: Shapes = {
        "qkv": (3 * hidden, hidden),
        "proj": (hidden, hidden),
        "fc1": (2 * width if is_gated else width, hidden),
        "fc2": (hidden, width),
    }
    for layer in range(min(number("depth", "encoder_layers", *keys.LAYERS), MAX_LAYERS)):
        yield prefixed(f"layers.{layer}", block)
    merged = hidden * (number("spatial_merge_size") or 1) ** 2
    yield {"merger.fc1": (merged, merged), "merger.fc2": (text_hidden, merged)}
