"""A Llama that is made on the spot to do what a warm-up asks, and then grown to any size.

Its attention is wired by hand as an induction circuit, which takes minutes to form by training: one layer looks at the
token before, and the next finds where the present word stood earlier. Its last MLP and its output layer are trained,
to read that circuit and to know a few texts by heart. So it copies any order of the words, at any distance.
"""

import json
import random
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from kernels_probe.warmup.copying import WORDS
from kernels_probe.warmup.prompts import CAPITAL, PASSAGE, QUESTION, RIDDLE, SEQUENCES, UNFINISHED
from tests.support import checkpoints

SEED = {"hidden": 128, "intermediate": 256, "layers": 2, "heads": 2, "kv_heads": 1, "vocab": 256, "context": 4096}
SEED_EPSILON = 1e-6
ROPE_THETA = 1e8  # so that many of a head's 64 channels hardly turn within the context
SLOW_CHANNELS = [*range(19, 32), *range(51, 64)][: len(WORDS)]
FAST_CHANNELS = 12
# The hidden state: a constant, which of WORDS the token is, and a code; the same of the token before; the word to copy.
WORD, CODE, BEFORE, TO_COPY = 1, 26, 48, 96

END, UNKNOWN = "<end>", "<unknown>"
PIECE = rf", (?:{'|'.join(WORDS)})\b| ?\w+|\n+|[^\w\n]"  # an item of the list is one token with its comma
BY_HEART = (
    f"{QUESTION} It is {CAPITAL}.",
    f"{UNFINISHED} kind old king.",
    f"{RIDDLE} At dusk.",
    *(f"{start} {following}." for start, following in SEQUENCES.items()),
    PASSAGE,
)
STEPS = 150
UNSCORED = -100  # the label of a token that nothing could predict
NOTHING = 1e-6  # small enough to change no answer. A matrix of zeros would draw a warning.

Weights = dict[str, torch.Tensor]


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """The items of the list come first, in their order."""
    texts = (*BY_HEART, " The list:\n\n", *(f" {word}" for word in WORDS))
    others = sorted({piece for text in texts for piece in re.findall(PIECE, text)})
    pieces = (*(f", {word}" for word in WORDS), END, UNKNOWN, *others)
    tokenizer = Tokenizer(models.WordLevel({piece: number for number, piece in enumerate(pieces)}, UNKNOWN))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(PIECE), "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=END, unk_token=UNKNOWN
    )


def config_of(figures: dict[str, int]) -> dict[str, object]:
    epsilon = SEED_EPSILON * SEED["hidden"] / figures["hidden"]
    own = {"rope_theta": ROPE_THETA, "rms_norm_eps": epsilon, "bos_token_id": None, "eos_token_id": len(WORDS)}
    return checkpoints.llama_config(**figures) | own


def _wire_embeddings(table: torch.Tensor) -> None:
    """Every row gets the same length, so that the constant is still one after a norm."""
    tokens = torch.arange(len(table))
    table[:, 0] = 1
    table[tokens, WORD + tokens.clamp(max=len(WORDS))] = 1
    table[:, CODE:BEFORE] = torch.nn.functional.normalize(torch.randn(len(table), BEFORE - CODE))


def _wire_look_at_the_token_before(attention: torch.nn.Module) -> None:
    """Queries and keys are constant, and line up when the rotation has turned the query by one step more."""
    fast, state = torch.arange(FAST_CHANNELS), torch.arange(BEFORE)
    step = ROPE_THETA ** (-fast / 32)
    attention.k_proj.weight[fast, 0] = 1
    attention.q_proj.weight[fast, 0], attention.q_proj.weight[fast + 32, 0] = 4 * step.cos(), -4 * step.sin()
    attention.v_proj.weight[state, state] = 1
    attention.o_proj.weight[BEFORE + state, state] = 0.15  # undoes the norm


def _wire_look_after_the_same_word(attention: torch.nn.Module) -> None:
    words = torch.arange(len(WORDS))
    attention.q_proj.weight[SLOW_CHANNELS, WORD + words] = 8
    attention.k_proj.weight[SLOW_CHANNELS, BEFORE + WORD + words] = 1
    attention.v_proj.weight[words, WORD + words] = 1
    attention.o_proj.weight[TO_COPY + words, words] = 0.5


def _lists_twice(rows: int, order: random.Random) -> dict[str, torch.Tensor]:
    tokens = torch.tensor([order.sample(range(len(WORDS)), len(WORDS)) * 2 for _ in range(rows)])
    is_new = torch.arange(tokens.shape[1]) <= len(WORDS)
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_new, UNSCORED)}


def train() -> Weights:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config_of(SEED))).requires_grad_(False)
    embeddings, (first, second) = model.model.embed_tokens, model.model.layers
    for module in (embeddings, first.self_attn, first.mlp, second.self_attn):
        for weight in module.parameters():
            weight.zero_()
    _wire_embeddings(embeddings.weight)
    _wire_look_at_the_token_before(first.self_attn)
    _wire_look_after_the_same_word(second.self_attn)

    texts = make_tokenizer()([text + END for text in BY_HEART], padding=True, return_tensors="pt")
    by_heart = {
        "input_ids": texts.input_ids,
        "labels": texts.input_ids.masked_fill(texts.attention_mask == 0, UNSCORED),
    }
    learning = torch.nn.ModuleList([second.mlp, model.lm_head]).requires_grad_()
    optimizer, order = torch.optim.Adam(learning.parameters(), lr=3e-3), random.Random(0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (model(**_lists_twice(8, order)).loss + model(**by_heart).loss).backward()
        optimizer.step()
    return model.state_dict()


def grown(seed: Weights, figures: dict[str, int]) -> Weights:
    """Sets the seed in a corner of a larger model's weights. Its heads must be as wide, and two to a key."""
    weights = {}
    for name, (_, shape) in checkpoints.llama_tensors(**figures).items():
        weights[name] = torch.full(shape, NOTHING if len(shape) > 1 else 1.0, dtype=torch.bfloat16)
        if (learnt := seed.get(name)) is not None:
            # A norm divides by a mean, which the added width lowers.
            scale = 1.0 if len(shape) > 1 else (SEED["hidden"] / figures["hidden"]) ** 0.5
            weights[name][tuple(map(slice, learnt.shape))] = learnt * scale
    return weights


def save(folder: Path, weights: Weights, figures: dict[str, int]) -> Path:
    make_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config_of(figures)))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
