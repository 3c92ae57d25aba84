"""A layer's feed-forward block: dense, or a mixture of experts."""

import re

from doctor.facts.model import Shape
from doctor.models import keys
from doctor.models.derivation.storage import Shapes, prefixed
from doctor.models.stated import Stated, by_layer

ACTIVATIONS = ("feed_forward_proj", "mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function")
UNGATED = re.compile(r"gelu(_new|_fast|_python)?|relu2?|xielu|quick_gelu|gelu_pytorch_tanh")
# No key says whether a block has a gate. These families settle it, whatever their activation suggests.
GATED_FAMILIES = re.compile(r"gemma|modernbert|bitnet|grok|zamba|nomic|deepseek|step3|llama|mi[sx]tral|qwen")
UNGATED_FAMILIES = re.compile(r"falcon$|bloom|mpt|distilbert|rwkv")
JOINT_WIDTH_FAMILIES = ("moshi", "recurrent_gemma")  # their width is that of the gate and its input together
SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "share_expert_dim",
)
EXPERT_INPUT = ("moe_latent_size", "routed_expert_hidden_size")


def experts(stated: Stated, shape: Shape) -> int:
    return shape.experts or stated.number(*keys.EXPERTS)


def block(stated: Stated, shape: Shape, layer: int) -> Shapes:
    dense = _dense_width(stated, shape, layer)
    if experts(stated, shape) < 2 or stated.get("is_moe") is False or not _has_experts(stated, layer):
        return prefixed("mlp", _matrices(stated, shape.hidden, dense))
    width = stated.number(*keys.EXPERT_INTERMEDIATE) or shape.expert_intermediate or shape.intermediate
    sharing = stated.number("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    shared = stated.number(*SHARED_WIDTH) or width * sharing
    modules: Shapes = {"mlp.gate": (experts(stated, shape), shape.hidden)}
    if latent := stated.number(*EXPERT_INPUT):  # the routed experts work in a narrower space
        modules |= {"mlp.fc1_latent_proj": (latent, shape.hidden), "mlp.fc2_latent_proj": (shape.hidden, latent)}
    routed = prefixed("experts.0", _matrices(stated, latent or shape.hidden, width))
    if stated.get("enable_moe_block"):  # beside the dense block, and not within it
        modules |= routed | prefixed("mlp", _matrices(stated, shape.hidden, dense))
    else:
        modules |= prefixed("mlp", routed)
    if stated.get("interleave_moe_layer_step"):  # Llama 4 always has one shared expert
        shared = width
    shared_name = "mlp.shared_expert" if stated.number(SHARED_WIDTH[0]) else "mlp.shared_experts"
    return modules | prefixed(shared_name, _matrices(stated, shape.hidden, shared))


def _dense_width(stated: Stated, shape: Shape, layer: int) -> int:
    dense = by_layer(stated.get("intermediate_size"), layer) or shape.intermediate
    dense = stated.number("intermediate_size_mlp", "dense_intermediate_size", "decoder_ffn_dim") or dense
    if stated.get("block_auto_adjust_ff_dim"):  # the width that an ungated block of as many weights would have
        dense = dense * 2 // 3
    if stated.get("use_double_wide_mlp") and layer >= len(shape.layers) - shape.layers_sharing_cache:
        dense *= 2
    return dense // 2 if shape.model_type in JOINT_WIDTH_FAMILIES else dense


def _matrices(stated: Stated, inputs: int, width: int) -> Shapes:
    modules: Shapes = {"up_proj": (width, inputs), "down_proj": (inputs, width)}
    return modules | {"gate_proj": (width, inputs)} if _is_gated(stated) else modules


def _is_gated(stated: Stated) -> bool:
    family = str(stated.get("model_type"))
    if GATED_FAMILIES.search(family):
        return True
    return not (UNGATED_FAMILIES.match(family) or UNGATED.fullmatch(str(stated.get(*ACTIVATIONS))))


def is_gate_guessed(stated: Stated) -> bool:
    """Tells whether the gate is a guess. An ungated activation settles it only for families that transformers knows."""
    family, activation = str(stated.get("model_type")), stated.get(*ACTIVATIONS)
    if GATED_FAMILIES.search(family) or UNGATED_FAMILIES.match(family):
        return False
    return activation is None or ("gelu" in str(activation) and not stated.knows_defaults)


def _has_experts(stated: Stated, layer: int) -> bool:
    get, number = stated.get, stated.number
    for key in ("mlp_layer_types", "hybrid_override_pattern", "layers_block_type"):
        if isinstance(kinds := get(key), list | str) and layer < len(kinds) and kinds[layer] in ("dense", "mlp", "-"):
            return False
    if isinstance(frequency := get("moe_layer_freq"), list):
        return bool(by_layer(frequency, layer))
    if isinstance(listed := get("moe_layers"), list):
        return layer in listed
    if isinstance(listed := get("mlp_only_layers"), list) and layer in listed:
        return False
    if period := number("expert_layer_period"):
        return layer % period == number("expert_layer_offset")
    step = number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    first = number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    return layer >= first and (layer + 1) % step == 0 and layer % (number("moe_layer_freq") or 1) == 0
