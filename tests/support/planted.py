"""Copies of SmolLM2 with one fault planted, as a conversion, a merge or a config can go wrong."""

import json
import re
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.support.deploys import SMOL

FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
TURNS = "{{% for turn in messages %}}{}{{% endfor %}}{{% if add_generation_prompt %}}{}{{% endif %}}"
TEMPLATES = {
    "template drops": TURNS.format(
        "<|im_start|>{{ turn.role }}\n{{ turn.body }}<|im_end|>\n", "<|im_start|>assistant\n"
    ),
    "foreign template": TURNS.format(
        "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content }}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "template raises": "{{ raise_exception('A system message must come first') }}",
}


class Copy:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            shutil.copyfile(hf_hub_download(SMOL, name), self.folder / name)
        self.weights = load_file(hf_hub_download(SMOL, "model.safetensors"))

    def change(self, part, how):
        """Replaces each tensor whose name holds `part`."""
        self.weights |= {name: how(each).contiguous() for name, each in self.weights.items() if part in name}

    def read(self, file):
        return json.loads((self.folder / file).read_text())

    def update(self, file, **changes):
        (self.folder / file).write_text(json.dumps(self.read(file) | changes))


def shuffled(tensor):
    return tensor[torch.randperm(len(tensor), generator=torch.Generator().manual_seed(0))]


def other_rotary_layout(copy):
    for part in ("q_proj", "k_proj"):
        copy.change(part, lambda rows: rows.reshape(-1, 2, 32, rows.shape[1]).transpose(1, 2).reshape(rows.shape))


def other_tokenizer(copy):
    """The same pieces under other numbers, but for the special ones and single bytes."""
    model = copy.read("tokenizer.json")["model"]
    pieces = [piece for piece, number in model["vocab"].items() if number >= 300]
    moved = dict(zip(pieces, (300 + shuffled(torch.arange(len(pieces)))).tolist(), strict=True))
    copy.update("tokenizer.json", model=model | {"vocab": model["vocab"] | moved})


def with_template(name):
    return lambda copy: copy.update("tokenizer_config.json", chat_template=TEMPLATES[name])


FAULTS = {
    "nan": lambda copy: copy.change("layers.7.mlp.down_proj", lambda values: values * torch.nan),
    "scrambled": lambda copy: copy.change("down_proj", shuffled),
    "rotary layout": other_rotary_layout,
    "rope_theta 100": lambda copy: copy.update("config.json", rope_theta=100),
    "rope scaled by 8": lambda copy: copy.update("config.json", rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "other tokenizer": other_tokenizer,
    **{name: with_template(name) for name in TEMPLATES},
}


def swapped(first, second):
    def swap(copy):
        names = {name: name.replace(first, second) for name in copy.weights if first in name}
        names |= {other: name for name, other in names.items()}
        copy.weights |= {name: copy.weights[other] for name, other in names.items()}

    return swap


def layers_sorted_as_text(copy):
    order = sorted(range(30), key=str)
    moved = {name: re.sub(r"(?<=layers\.)\d+", lambda found: str(order[int(found[0])]), name) for name in copy.weights}
    copy.weights = {name: copy.weights[other] for name, other in moved.items()}


def rounded(bits):
    """Each row to so many bits, with one scale."""

    def to_steps(rows):
        step = rows.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        return (rows / step).round() * step

    return lambda copy: copy.change("_proj", to_steps)


def overweight_adapter(values):
    """Adds an update of rank 8 that is as large as the weights, as a merge with a wrong scale does."""
    generator = torch.Generator().manual_seed(0)
    update = torch.randn(len(values), 8, generator=generator) @ torch.randn(8, values.shape[1], generator=generator)
    return (values + update * values.float().std() / update.std()).to(values.dtype)


def kv_heads_reversed(copy):
    for part in ("k_proj", "v_proj"):
        copy.change(part, lambda rows: rows.unflatten(0, (3, -1)).flip(0).flatten(0, 1))


# These were chosen after the judge was written, and it has not been changed for them.
LATER_FAULTS = {
    "norms offset by one": lambda copy: copy.change("norm", lambda values: values + 1),
    "gate and up swapped": swapped("gate_proj", "up_proj"),
    "keys and values swapped": swapped("k_proj", "v_proj"),
    "KV heads reversed": kv_heads_reversed,
    "layers sorted as text": layers_sorted_as_text,
    "output matrices transposed": lambda copy: copy.change("o_proj", torch.t),
    "rounded to 3 bits": rounded(3),
    "embeddings shifted by a row": lambda copy: copy.change("embed_tokens", lambda rows: rows.roll(1, 0)),
    "adapter merged too strongly": lambda copy: copy.change("v_proj", overweight_adapter),
    "one MLP's scale lost": lambda copy: copy.change("layers.15.mlp.down_proj", lambda values: values * 16),
}
FAULTS |= LATER_FAULTS


def planted(kind, folder):
    """Gives the folder. A kind of None plants nothing."""
    copy = Copy(folder)
    if kind:
        FAULTS[kind](copy)
    save_file(
        {name: each.clone() for name, each in copy.weights.items()}, copy.folder / "model.safetensors", {"format": "pt"}
    )
    return copy.folder
