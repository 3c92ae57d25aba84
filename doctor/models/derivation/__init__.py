"""The tensors that a config implies, so that a model whose weights are not at hand can be sized."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.facts.model import Model, Shape, SizeDoubt, TensorGroup
from doctor.models.derivation import feed_forward, mixers, towers, uncertainty
from doctor.models.derivation.packings import packings
from doctor.models.derivation.storage import Shapes, Weights, is_quantizable, prefixed
from doctor.models.derivation.unread import TrackedConfig, unread_sizes
from doctor.models.figures import Underivable
from doctor.models.shape import shape_of
from doctor.models.stated import Stated

UNLIKE_LAYERS = r"^(num_hidden_groups|num_layers_per_stack|block_repeats|no_op|replace_with_linear|ffn_mult)$"


def derived_weights(model: Model, shape: Shape) -> tuple[tuple[TensorGroup, ...], tuple[SizeDoubt, ...]]:
    """Gives tensors under Llama's names, and the doubts. Raises Underivable when the config says too little."""
    config = TrackedConfig(model.config)
    stated = Stated.of(replace(model, config=config))
    # Described again, so that the keys behind the shape count as read.
    shape_of(config, model.implementation.defaults if model.implementation else {}, ())
    _refuse_unsizable(stated, shape)
    modules = {name: sides for part in _parts(stated, shape) for name, sides in part.items() if all(sides)}
    experts = feed_forward.experts(stated, shape)
    quantizable = (name for name, sides in modules.items() if is_quantizable(name, sides))
    packed, unmatched = packings(model.config, quantizable, experts)
    weights = Weights(modules, packed, shape.dtype, experts)
    sizes = weights.bytes_by_module()
    doubts = (
        *uncertainty.of_patterns(weights, sizes, unmatched),
        *uncertainty.of_unread_sizes(weights, sizes, dict(unread_sizes(config))),
        *uncertainty.of_unstated(sizes, stated, shape),
        *uncertainty.of_towers(sizes),
    )
    return weights.groups(), doubts


def _refuse_unsizable(stated: Stated, shape: Shape) -> None:
    if shape.task == "other":
        raise Underivable("it is not a text model")
    if stated.has_key_like(UNLIKE_LAYERS) or shape.model_type.startswith("zamba"):
        raise Underivable("its layers share weights, or each has a design of its own")
    needed = {"hidden_size": shape.hidden, "num_hidden_layers": len(shape.layers), "vocab_size": shape.vocab}
    if unstated := [key for key, value in needed.items() if not value]:
        raise Underivable(f"it does not state {unstated[0]}")


def _parts(stated: Stated, shape: Shape) -> Iterator[Shapes]:
    depth = len(shape.layers)
    yield _ends(stated, shape)
    for layer in range(depth):
        yield prefixed(f"model.layers.{layer}", _layer(stated, shape, layer))
    for extra in range(min(stated.number("num_nextn_predict_layers", "mtp_num_hidden_layers"), depth)):
        joint: Shapes = {"eh_proj": (shape.hidden, 2 * shape.hidden)}
        block = mixers.attention(stated, shape, depth - 1) | feed_forward.block(stated, shape, depth - 1)
        yield prefixed(f"model.layers.{depth + extra}", joint | block)
    if shape.task == "encoder-decoder":
        for layer in range(min(stated.number("encoder_layers", "num_layers") or depth, towers.MAX_LAYERS)):
            block = mixers.attention(stated, shape, 0) | feed_forward.block(stated, shape, 0)
            yield prefixed(f"model.encoder.layers.{layer}", block)
    yield from towers.towers(stated.config, shape.hidden)


def _ends(stated: Stated, shape: Shape) -> Shapes:
    ends: Shapes = {"model.embed_tokens": (shape.vocab, shape.hidden), "model.norm": (shape.hidden,)}
    # A config leaves the key out where the embedding is tied, which was once the default for all.
    if shape.task != "encoder" and stated.get("tie_word_embeddings") is False and not shape.tied:
        ends["lm_head"] = (shape.vocab, shape.hidden)
    if width := stated.number("hidden_size_per_layer_input"):
        rows = stated.number("vocab_size_per_layer_input") or shape.vocab
        ends["model.embed_tokens_per_layer"] = (rows, len(shape.layers) * width)
    learns_positions = stated.get("n_positions", "type_vocab_size") and not stated.has_key_like("rope|rotary|relative")
    if learns_positions and shape.context:
        ends["model.embed_positions"] = (shape.context, shape.hidden)
    return ends


def _layer(stated: Stated, shape: Shape, layer: int) -> Shapes:
    kind = shape.layers[layer]
    modules: Shapes = {"input_layernorm": (shape.hidden,)}
    if "state" in kind:
        modules |= mixers.recurrent(stated, shape)
    if kind not in ("state", "none"):
        modules |= mixers.attention(stated, shape, layer)
    if shape.task == "encoder-decoder":
        modules |= prefixed("cross", mixers.attention(stated, shape, layer))
    # Where some layers are a feed-forward block alone, the others have none. Nor do Mamba's own.
    is_mixer_alone = "none" in shape.layers or (stated.number("state_size") and set(shape.layers) == {"state"})
    if kind == "none" or not is_mixer_alone:
        modules |= {"post_attention_layernorm": (shape.hidden,)} | feed_forward.block(stated, shape, layer)
    return modules
