"""The tensors before and after the layers: the embedding, the last norm and the head."""

import re
from collections.abc import Iterator

from doctor.facts.model import FileProblem, Shape
from doctor.models import keys
from doctor.models.consistency.inventory import OTHER_PART, Inventory, LayerStack, absent, contradicted
from doctor.models.headers import FLOATS, Tensor
from doctor.models.stated import Figure, Stated

EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings?|tok_embeddings|embed_in|embeddings?|embed|shared)\.\w+$"
)
HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer|head|output)\.\w+$")
OTHER_HEAD = re.compile(r"(^|\.)(score|classifier|v_head)\.")
LAYER_NORM = re.compile(r"[0-9]\.(input_layernorm|post_attention_layernorm|ln_1|norm)\.weight$")
TIED = "tie_word_embeddings"
MAX_PADDING, PADDED_TO = 1024, 64


class OuterTensors:
    def __init__(self, inventory: Inventory, stack: LayerStack, stated: Stated) -> None:
        self._stack, self._stated = stack, stated
        self._needs_no_head = inventory.embeds or any(OTHER_HEAD.search(tensor.name) for tensor in inventory.loose)
        self._loose = [tensor for tensor in inventory.loose if not OTHER_PART.search(tensor.name)]
        self._embeddings = [tensor for tensor in self._loose if EMBEDDING.search(tensor.name)]
        self._heads = [tensor for tensor in self._loose if HEAD.search(tensor.name)]

    def against_hidden_size(self, hidden: Figure) -> Iterator[FileProblem]:
        """Compares the hidden size with the norms, which are never packed. An embedding may be narrower."""
        norms = _norm_shapes(self._stack)
        shapes = norms | {table.name: table.shape for table in _tables(self._embeddings) if table.dtype in FLOATS}
        has_that_side = any(hidden.value in member.shape for member in self._stack.members)
        if shapes and (norms or not has_that_side) and all(shape[-1] != hidden.value for shape in shapes.values()):
            name = max(shapes, key=lambda name: (shapes[name][-1], name))
            yield contradicted(f"{hidden}, and the weights' is {shapes[name][-1]:,}: {name} is {list(shapes[name])}")

    def against_vocabulary(self) -> Iterator[FileProblem]:
        vocabulary, embeddings = self._stated.figure(*keys.VOCABULARY), _tables(self._embeddings)
        if vocabulary is None or not embeddings:
            return
        sizes = self._stated.numbers_like(r"vocab_size$|^embedding_size$")
        heads = [head for head in _tables(self._heads) if "lm_head" in head.name]
        largest = [max(tables, key=lambda table: table.shape[0]) for tables in filter(None, (embeddings, heads))]
        short = [table for table in largest if table.shape[0] < vocabulary.value and table.shape[0] not in sizes]
        if not short and any(table.shape[0] in sizes for table in (*embeddings, *heads)):
            return
        if short or not self._stated.has_key_like(r"pad_vocab|vocab.*(multiple|divisible)"):
            yield self._wrong_rows((short or largest)[0], vocabulary)

    def _wrong_rows(self, table: Tensor, vocabulary: Figure) -> FileProblem:
        rows = table.shape[0]
        is_round = rows % PADDED_TO == 0 or "auto_map" in self._stated.config  # its own code may pad as it likes
        may_be_padding = 0 < rows - vocabulary.value < MAX_PADDING and is_round
        return contradicted(f"{vocabulary}, and the weights have {rows:,}: {table.name}", not may_be_padding)

    def absences(self, shape: Shape) -> Iterator[FileProblem]:
        model = self._stack.name.rpartition(".")[0]
        prefix = f"{model}." if model else ""
        yield from self._missing_table(shape, prefix)
        norms_first = any(member.name == "input_layernorm.weight" for member in self._stack.members)
        if norms_first and not any(re.search(r"norm|ln_", tensor.name, re.I) for tensor in self._loose):
            yield absent(f"{prefix}norm.weight", "no norm follows the last layer")

    def _missing_table(self, shape: Shape, prefix: str) -> Iterator[FileProblem]:
        stated = self._stated
        vocabulary = stated.figure(*keys.VOCABULARY)
        tables = [each for each in self._loose if vocabulary and max(each.shape, default=0) >= vocabulary.value]
        is_untied = self._is_untied()
        is_embedded = self._embeddings or any(not (is_untied and HEAD.search(table.name)) for table in tables)
        if vocabulary and not is_embedded:
            yield absent(f"{prefix}embed_tokens.weight", f"{vocabulary}, and no tensor embeds that many tokens")
        elif is_untied and prefix and len(tables) == 1 and self._lacks_head(shape):
            why = "tie_word_embeddings is false, so the embedding cannot stand in for it"
            # Releases differ on whether the text model heeds a key that stands outside its own section.
            yield absent("lm_head.weight", why, certain=stated.text is stated.config or TIED in stated.text)

    def _is_untied(self) -> bool:
        sections = (self._stated.text, self._stated.config)
        stated = [section[TIED] for section in sections if TIED in section]
        return not any(stated) if stated else self._stated.get(TIED) is False

    def _lacks_head(self, shape: Shape) -> bool:
        generates = bool(shape.architectures) and shape.task in ("causal", "vision-language", "encoder-decoder")
        return generates and not (self._heads or self._needs_no_head)


def _norm_shapes(stack: LayerStack) -> dict[str, tuple[int, ...]]:
    norms: dict[str, tuple[int, ...]] = {
        stack.name_of(layers[0], member.name): member.shape
        for members, layers in stack.kinds.items()
        for member in members
        if len(member.shape) == 1 and re.search(r"(norm|ln)\w*\.weight$", member.name, re.I)
    }
    return {name: shape for name, shape in norms.items() if LAYER_NORM.search(name)} or norms


def _tables(tensors: list[Tensor]) -> list[Tensor]:
    """Keeps those with a row for each token. bitsandbytes flattens what it quantizes."""
    return [each for each in tensors if each.name.endswith(".weight") and len(each.shape) == 2 and each.shape[1] > 1]
