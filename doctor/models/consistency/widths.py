"""The width of each projection, against the figures of the config that decide it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from doctor.facts.model import FileProblem, Shape
from doctor.models import keys
from doctor.models.consistency.inventory import LayerStack, Member, contradicted
from doctor.models.consistency.variation import LayerVariation
from doctor.models.headers import FLOATS
from doctor.models.stated import Figure, Stated

ATTENTION = r"(self_attn|self_attention|attn|attention|attention\.self|mixer|layer\.0\.SelfAttention)\."
FEED_FORWARD = r"(mlp\.|feed_forward\.|mixer\.|layer\.[12]\.DenseReluDense\.)?"
EXPERT = r"(\w+\.)?experts\.0\."
# Under these settings the model's code computes the width that the config seems to state.
COMPUTED_WIDTH = r"multiple_of|ffn_mult|auto_adjust|block_configs|bottleneck"
INTO_HIDDEN = re.compile(r"((o|down)_proj|wo|\.o|4h_to_h)$")
VALUES_IN_AN_ELEMENT = {"I8": (1, 2), "U8": (2,), "I32": (4, 8), "U32": (4, 8)}
MAX_VARIANTS = 64


class Rule(NamedTuple):
    modules: str  # a regular expression for their names within a layer
    widths: set[int]  # any of which agrees with the config
    figures: tuple[Figure | None, ...]
    certain: bool = True
    usual: int | None = None  # some layer must have this one, where the config states others for some kinds


class Projection(NamedTuple):
    member: Member
    width: int  # of the side that is not the hidden size
    layers: list[int]


ByModule = dict[str, list[Projection]]


def widths_against_config(
    stack: LayerStack, stated: Stated, shape: Shape, variation: LayerVariation, hidden: int
) -> Iterator[FileProblem]:
    """Gives one problem for attention and one for each kind of feed-forward block, at most."""
    by_module = _projections(stack, len(shape.layers) or stack.depth, hidden)
    attention = _latent_rules(stated) if stated.figure("kv_lora_rank") else _attention_rules(stated, shape)
    for rules in (attention, _dense_rules(stated), _expert_rules(stated)):
        problems = (problem for rule in rules for problem in _against(rule, by_module, stack, variation))
        if first := next(problems, None):
            yield first


def _projections(stack: LayerStack, depth: int, hidden: int) -> ByModule:
    found: ByModule = defaultdict(list)
    for members, layers in stack.kinds_within(depth):
        for member in sorted(members):
            module = member.name.rpartition(".")[0]
            if member.name.endswith("experts.down_proj") and len(member.shape) == 3:  # all experts in one tensor
                module, width = f"{module}.0.down_proj", _plain_width(member, hidden)
            else:
                width = _width(member, hidden) if len(member.shape) == 2 else None
            if width:
                found[module].append(Projection(member, width, layers))
    return found


def _width(member: Member, hidden: int) -> int | None:
    module, _, parameter = member.name.rpartition(".")
    rows, columns = member.shape
    if parameter == "weight" and (member.dtype in FLOATS or member.dtype.startswith("F8")):
        return rows if module.endswith("_b_proj") and columns > 1 else _plain_width(member, hidden)
    if INTO_HIDDEN.search(module):
        return None  # the side that matters is packed, by a factor that only the method knows
    return _packed_width(member, module, parameter, hidden)


def _packed_width(member: Member, module: str, parameter: str, hidden: int) -> int | None:
    rows, columns = member.shape
    if parameter == "scales":  # of GPTQ and AWQ, which have a row for each group of inputs
        return columns if rows < columns and hidden % max(rows, 1) == 0 else None
    if parameter == "weight" and member.dtype == "U8" and columns == 1:  # bitsandbytes: flat, two values to a byte
        return None if module.endswith("_b_proj") else rows * 2 // hidden
    packs_inputs = any(columns * values == hidden for values in VALUES_IN_AN_ELEMENT.get(member.dtype, ()))
    return rows if parameter in ("weight", "weight_packed") and packs_inputs else None


def _plain_width(member: Member, hidden: int) -> int | None:
    """Gives the side that is not the hidden size. It may be either, as Conv1D and stacked experts are transposed."""
    rows, columns = member.shape[-2:]
    if member.dtype in VALUES_IN_AN_ELEMENT:
        return None
    return {rows: columns, columns: rows}.get(hidden)


def _against(rule: Rule, by_module: ByModule, stack: LayerStack, variation: LayerVariation) -> Iterator[FileProblem]:
    for module in sorted(filter(re.compile(rule.modules).fullmatch, by_module)):
        alike = by_module[module]
        odd = [each for each in alike if each.width not in rule.widths]
        odd_layers = {layer for each in odd for layer in each.layers}
        agreeing = _layers_if_usual(alike, rule.usual) - odd_layers
        if odd and not (agreeing and variation.explains(odd_layers, agreeing, module)):
            name = stack.name_of(odd[0].layers[0], odd[0].member.name)
            figures = " and ".join(str(figure) for figure in rule.figures if figure)
            certain = rule.certain and (not agreeing or len(rule.widths) == 1 or len(odd_layers) == 1)
            yield contradicted(f"{figures}, but {name} is {odd[0].width:,} wide: {list(odd[0].member.shape)}", certain)


def _layers_if_usual(alike: list[Projection], usual: int | None) -> set[int]:
    if usual and all(each.width != usual for each in alike):
        return set()
    return {layer for each in alike for layer in each.layers}


def _products(*factors: set[int]) -> set[int]:
    products = {1}
    for choices in factors:
        products = {product * choice for product in products for choice in sorted(choices)[:MAX_VARIANTS]}
    return products


def _attention_rules(stated: Stated, shape: Shape) -> Iterator[Rule]:
    heads, kv_heads, head_dim = (stated.figure(*names) for names in (keys.HEADS, keys.KV_HEADS, keys.HEAD_DIM))
    if heads is None:
        return
    sizes = {shape.head_dim} if head_dim else {shape.head_dim, shape.hidden // heads.value}
    sizes |= stated.numbers_like(r"^(?!index|linear|mamba|qk_)\w*head_(dim|size)$|^d_kv$|kv_channels")
    queries = _products({heads.value} | stated.numbers_like(r"attention_heads"), sizes)
    size_is_known = head_dim is not None or stated.knows_defaults
    figures: tuple[Figure | None, ...] = (heads, head_dim or stated.figure(*keys.HIDDEN))
    yield Rule(ATTENTION + "(o_proj|o)", queries, figures, size_is_known)
    # A gated attention holds the gate in the queries' matrix.
    yield Rule(ATTENTION + "(q_proj|q)", _products(queries, {1, 2}), figures, size_is_known)
    if kv_heads is None and not stated.knows_defaults:
        return
    groups = {shape.kv_heads} | stated.numbers_like(r"(key_value|kv)_(n_)?heads|query_groups")
    if kv_heads is None:
        kv_heads = Figure(keys.KV_HEADS[0], shape.kv_heads, is_default=True)
    values = _products(groups, sizes)
    figures = (kv_heads, Figure("the size of a head", shape.head_dim))
    yield Rule(ATTENTION + "(k_proj|k)", values, figures, usual=kv_heads.value * shape.head_dim)
    yield Rule(ATTENTION + "(v_proj|v)", values, figures)
    has_linear_layers = "state" in shape.layers or stated.has_key_like("attn_type_list")
    fused = {query + 2 * value for query in queries for value in (values | queries if has_linear_layers else values)}
    yield Rule(
        ATTENTION + "(qkv_proj|query_key_value|c_attn|Wqkv|W_pack|wqkv)", fused, (heads, kv_heads), size_is_known
    )


def _latent_rules(stated: Stated) -> Iterator[Rule]:
    names = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent, query, plain, rotated, value = (stated.figure(name) for name in names)
    heads = stated.figure(*keys.HEADS)
    if query:
        yield Rule(ATTENTION + "q_a_proj", {query.value}, (query,))
    if latent and rotated:
        yield Rule(ATTENTION + "kv_a_proj_with_mqa", {latent.value + rotated.value}, (latent, rotated))
    if heads and plain and rotated:
        sizes = {plain.value + rotated.value + gate for gate in (0, value.value if value else 0)}
        yield Rule(ATTENTION + "q_b_proj", _products({heads.value}, sizes), (heads, plain, rotated))
    if heads and plain and value:
        yield Rule(ATTENTION + "kv_b_proj", {heads.value * (plain.value + value.value)}, (heads, plain, value))


def _feed_forward_widths(stated: Stated) -> set[int]:
    return stated.numbers_like(r"intermediate|ffn_(hidden|dim)|^d_ff$|n_inner|mlp_(dim|hidden)")


def _dense_rules(stated: Stated) -> Iterator[Rule]:
    figure = stated.figure(*keys.INTERMEDIATE)
    if figure and not stated.has_key_like(COMPUTED_WIDTH):
        widths = _feed_forward_widths(stated)
        plain = FEED_FORWARD + r"(down_proj|gate_proj|wo|wi_0|dense_4h_to_h)|intermediate\.dense"
        yield Rule(plain, widths, (figure,))
        yield Rule(FEED_FORWARD + "(gate_up_proj|up_proj|c_fc|fc1)", _products(widths, {1, 2}), (figure,))


def _expert_rules(stated: Stated) -> Iterator[Rule]:
    if figure := stated.figure(*keys.EXPERT_INTERMEDIATE) or stated.figure(*keys.INTERMEDIATE):
        widths = {figure.value} if figure.key in keys.EXPERT_INTERMEDIATE else _feed_forward_widths(stated)
        yield Rule(EXPERT + "(down_proj|gate_proj|up_proj|w1|w3)", widths, (figure,))
