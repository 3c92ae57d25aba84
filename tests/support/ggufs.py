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


def sparse(path, figures, experts=0, architecture="llama", change=lambda made: None):
    """In Q8_0, as a sparse file."""
    made, total = writer(path, figures, architecture), 0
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
        block |= {f"{name}_exps": (experts, wide, hidden)} if experts else {name: (wide, hidden)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(figures["layers"]) for name, shape in block.items()}
    for name, shape in (shapes | dict.fromkeys(("token_embd", "output"), (figures["vocab"], hidden))).items():
        length = int(numpy.prod(shape)) // 32 * 34
        made.add_tensor_info(f"{name}.weight", shape, numpy.dtype("float32"), length, gguf.GGMLQuantizationType.Q8_0)
        total += -(-length // 32) * 32
    made.write_header_to_file()
    made.write_kv_data_to_file()
    made.write_ti_data_to_file()
    made.close()
    os.truncate(path, -(-os.path.getsize(path) // 32) * 32 + total)
    return path
