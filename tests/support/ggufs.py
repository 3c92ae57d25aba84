"""GGUF files: SmolLM2 for real, and any shape as a header with no data."""

import json
import os
import shutil

import gguf
import numpy
import pytest

from tests.support.deploys import SMOL

LLAMA_SERVER = shutil.which("llama-server")
needs_llama = pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not on PATH: `make tools` installs it")

SMALL = {"layers": 2, "context": 4096, "hidden": 256, "intermediate": 512, "heads": 4, "kv_heads": 2, "vocab": 512}
LARGE = SMALL | {"layers": 40, "hidden": 2048, "intermediate": 4096, "heads": 32}  # more than a dry run loads whole


def writer(path, figures, architecture="llama", **options):
    made = gguf.GGUFWriter(path, architecture, **options)
    made.add_block_count(figures["layers"])
    made.add_context_length(figures["context"])
    made.add_embedding_length(figures["hidden"])
    made.add_feed_forward_length(figures["intermediate"])
    made.add_head_count(figures["heads"])
    made.add_head_count_kv(figures["kv_heads"])
    made.add_layer_norm_rms_eps(1e-5)
    return made


def finish(made):
    made.write_header_to_file()
    made.write_kv_data_to_file()
    made.write_tensors_to_file()
    made.close()


def smol(path, change=lambda name, values: values, folder=None):
    """`folder` holds a copy of SmolLM2 to convert in the place of the published one."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def file(name):
        return folder / name if folder else hf_hub_download(SMOL, name)

    config, tokenizer, chat = (
        json.loads(open(file(name), encoding="utf-8").read())  # noqa: SIM115
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    figures = {"layers": 30, "context": 8192, "hidden": 576, "intermediate": 1536, "heads": 9, "kv_heads": 3}
    made = writer(path, figures)
    made.add_rope_freq_base(config["rope_theta"])
    if scaling := config.get("rope_scaling"):
        made.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        made.add_rope_scaling_factor(scaling["factor"])
    made.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {added["content"] for added in tokenizer["added_tokens"]}
    made.add_tokenizer_model("gpt2")
    made.add_tokenizer_pre("smollm")
    made.add_token_list(tokens)
    made.add_token_types([3 if token in special else 1 for token in tokens])
    made.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    made.add_bos_token_id(config["bos_token_id"])
    made.add_eos_token_id(config["eos_token_id"])
    made.add_add_bos_token(False)
    made.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, figures["layers"])
    for name, tensor in load_file(file("model.safetensors")).items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers rotates halves
            values = values.reshape(-1, 2, 32, figures["hidden"]).swapaxes(1, 2).reshape(values.shape)
        values = change(name, values).astype(numpy.float16 if values.ndim == 2 else numpy.float32)
        made.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    finish(made)
    return path


def sparse(path, figures, experts=0, architecture="llama", change=lambda made: None, more=()):
    """In Q8_0, as a sparse file."""
    made = writer(path, figures, architecture)
    change(made)
    made.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    hidden, wide = figures["hidden"], figures["intermediate"]
    narrow = hidden // figures["heads"] * figures["kv_heads"]
    block = {
        "attn_q": (hidden, hidden),
        "attn_k": (narrow, hidden),
        "attn_v": (narrow, hidden),
        "attn_output": (hidden, hidden),
    }
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        shape = (hidden, wide) if name == "ffn_down" else (wide, hidden)
        block |= {f"{name}_exps": (experts, *shape)} if experts else {name: shape}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(figures["layers"]) for name, shape in block.items()}
    return _without_values(
        made, path, shapes | dict.fromkeys(("token_embd", "output"), (figures["vocab"], hidden)) | dict(more)
    )


def _without_values(made, path, shapes):
    """Matrices are in Q8_0, and the rest in F32. A name with no suffix is a weight's."""
    total = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType.Q8_0 if len(shape) in (2, 3) else gguf.GGMLQuantizationType.F32
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        length = int(numpy.prod(shape)) // elements * size
        named = name if name.endswith((".bias", ".lora_a", ".lora_b")) else f"{name}.weight"
        made.add_tensor_info(named, shape, numpy.dtype("float32"), length, kind)
        total += -(-length // 32) * 32
    made.write_header_to_file()
    made.write_kv_data_to_file()
    made.write_ti_data_to_file()
    made.close()
    os.truncate(path, -(-os.path.getsize(path) // 32) * 32 + total)
    return path


def loadable(path, figures=SMALL, architecture="llama", template=None):
    """A sparse file that the real programs load, since it has a vocabulary and norms too."""

    def add_vocabulary(made):
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        words = [f"word{number}" for number in range(figures["vocab"] - len(tokens))]
        made.add_tokenizer_model("llama")
        made.add_token_list(tokens + words)
        made.add_token_scores([0.0] * figures["vocab"])
        made.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])
        if template:
            made.add_chat_template(template)

    names = (f"blk.{layer}.{part}_norm" for layer in range(figures["layers"]) for part in ("attn", "ffn"))
    norms = dict.fromkeys((*names, "output_norm"), (figures["hidden"],))
    return sparse(path, figures, architecture=architecture, change=add_vocabulary, more=norms)


def projector(path, width, kind="idefics3"):
    """A vision encoder of one layer, for a model whose embeddings have that width."""
    made = gguf.GGUFWriter(path, "clip")
    made.add_type("mmproj")
    made.add_clip_has_vision_encoder(True)
    made.add_clip_projector_type(kind)
    figures = {"embedding_length": 64, "feed_forward_length": 128, "block_count": 1, "attention.head_count": 2}
    figures |= {"projection_dim": width, "image_size": 64, "patch_size": 16, "projector.scale_factor": 2}
    for key, value in figures.items():
        made.add_uint32(f"clip.vision.{key}", value)
    made.add_vision_attention_layernorm_eps(1e-6)
    made.add_vision_image_mean([0.5] * 3)
    made.add_vision_image_std([0.5] * 3)
    shapes = {f"v.blk.0.attn_{part}": (64, 64) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (128, 64), "v.blk.0.ffn_down": (64, 128), "v.patch_embd": (64, 3, 16, 16)}
    return _without_values(made, path, shapes | {"mm.model.fc": (width, 256)})


def adapter(path, layers, width, architecture="llama"):
    made = gguf.GGUFWriter(path, architecture)
    made.add_type("adapter")
    made.add_string("adapter.type", "lora")
    sides = {"a": (32, width), "b": (width, 32)}
    shapes = {f"blk.{layer}.attn_q.weight.lora_{side}": sides[side] for layer in range(layers) for side in sides}
    return _without_values(made, path, shapes)


def renamed(path, old, new):
    """Changes a name in the header for another of the same length."""
    with path.open("r+b") as file:
        header = file.read(1 << 20)
        assert old in header
        file.seek(0)
        file.write(header.replace(old, new))
    return path
