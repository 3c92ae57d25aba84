"""What TGI chooses when it is not told."""

import re

from doctor.engines.deploy import AMPERE, Deploy, weakest
from doctor.engines.rules import FLASH, GPUS
from doctor.facts import BITSANDBYTES_METHODS, Attention, Device, Limits, Plan

AT_LOAD = (*BITSANDBYTES_METHODS, "eetq", "fp8")
TURING = (7, 5)
BFLOAT16_FAMILIES = re.compile(r"(pali)?gemma|dbrx|deepseek_v|idefics3|mllama|qwen2(_5)?_vl")
ATTENTION = {
    "flash_attention_1": Limits(devices=GPUS, min_capability=TURING, dtypes=("float16",), max_head_dim=128),
    "flash_attention_2": FLASH,
    "flashdecoding": FLASH,
    "flashinfer": Limits(devices=("cuda",), min_capability=TURING, head_dims=(64, 128, 256)),
}
USUAL_TOKENS = 4096


def shards(deploy: Deploy, device: Device) -> int:
    """The launcher counts the entries of a mask, so every GPU that one names is used."""
    if deploy.request.num_shard or deploy.option("sharded") is False or device == "cpu":
        return deploy.request.num_shard or 1
    masked = deploy.machine.masks.keys() & {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}
    counts_gpus = masked or deploy.request.container or deploy.option("sharded") or deploy.machine.origin == "what-if"
    return max(len(deploy.gpus(device)), 1) if counts_gpus else 1


def dtype(deploy: Deploy, plan: Plan) -> str:
    """float16, whatever the checkpoint says."""
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    if plan.device == "cpu":
        return "float32"
    packed = (deploy.stored_method or deploy.request.quantize) in ("awq", "gptq", "exl2", "marlin")
    return "bfloat16" if not packed and deploy.shape and BFLOAT16_FAMILIES.match(deploy.shape.model_type) else "float16"


def attention(deploy: Deploy, plan: Plan) -> Attention:
    shape, capability = deploy.shape, weakest(plan.gpus)
    name = deploy.request.attention if deploy.request.attention != "auto" else deploy.env("ATTENTION") or "auto"
    if plan.device == "cpu" or not deploy.is_on("USE_FLASH_ATTENTION", default=True):
        name = "eager"
    elif name == "auto" and deploy.version >= (2, 3) and capability >= TURING and plan.device == "cuda":
        suits = not shape or (shape.head_dim in (64, 128, 256) and shape.model_type not in ("falcon", "deepseek_v2"))
        name = "flashinfer" if suits else "flashdecoding" if capability >= AMPERE else "paged"
    if name in ("auto", "paged"):
        # 2.1 and 2.2 take FlashAttention 2 on any GPU, and die at warm-up (text-generation-inference#2456).
        careless = (2, 1) <= deploy.version < (2, 3)
        name = "flash_attention_2" if capability >= AMPERE or careless else "flash_attention_1"
        name = "eager" if capability < TURING and not careless else name
    return Attention(name, ATTENTION.get(name, Limits()))


def chunks_prompts(deploy: Deploy) -> bool:
    is_off = deploy.option("speculate") or "paged" in (deploy.env("ATTENTION"), deploy.request.attention)
    return deploy.version >= (2, 4) and deploy.is_on("PREFILL_CHUNKING", default=deploy.version >= (3,)) and not is_off


def lengths(deploy: Deploy, plan: Plan) -> tuple[int, int, int]:
    """Tokens in a sequence, in a prompt, and in one prefill."""
    request, limit = deploy.request, plan.context_limit or USUAL_TOKENS
    usual = limit if deploy.version >= (3,) else min(limit, USUAL_TOKENS) if deploy.version >= (2,) else 2048
    total = request.max_total_tokens or usual
    # An old launcher does not derive one limit from the other. A command that the doctor builds sets both.
    derives = deploy.version >= (3,) or request.launch is None
    if derives and request.max_input_tokens and not request.max_total_tokens:
        total = max(total, request.max_input_tokens + 1)
    prompt = request.max_input_tokens or (total - 1 if derives else usual - 1 if deploy.version >= (2,) else 1024)
    if chunks_prompts(deploy):
        prefill = min(limit, USUAL_TOKENS)
    else:
        prefill = prompt + 50 if deploy.version >= (2,) or derives else USUAL_TOKENS
    return total, prompt, deploy.option("prefill_tokens", prefill)


def wiggle_room(deploy: Deploy) -> float:
    """The share of the GPU that it dares to use. Before 2.3 it took the same margin off the cache alone."""
    stated = re.fullmatch(r"0?\.\d+", deploy.env("TGI_WIGGLE_ROOM"))
    return float(stated[0]) if stated else 0.9 if deploy.version >= (3,) else 0.95 if deploy.version >= (2, 3) else 1.0
