"""The settings that vLLM refuses."""

import re
from collections.abc import Iterator

from doctor.engines import rules, serving
from doctor.engines.deploy import Deploy, weakest
from doctor.engines.rules import refusal
from doctor.engines.vllm import choices
from doctor.facts import BITSANDBYTES_METHODS, Finding, Fix, Plan, dotted, warned

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
DEFAULT_LORA_RANK = 16
NATIVE_FP8 = (8, 9)
# Configs that it reads by itself, for when its own list cannot be read.
OWN_MODEL_TYPES = ("chatglm", "dbrx", "deepseek_v3", "deepseek_vl_v2", "internvl_chat", "jais", "kimi_vl", "RefinedWeb")


def objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    yield from rules.length_objections(deploy)
    yield from _flags(deploy, plan)
    yield from _adapters(deploy)
    if refused := list(_architecture(deploy)):
        yield from refused
    found = rules.model_objections(deploy, choices.AT_LOAD, deploy.installed.model_types or OWN_MODEL_TYPES)
    yield from (each for each in found if not (refused and each.status == "pass"))
    keeps_blocks = deploy.option("expert_parallel") or deploy.version >= (0, 20)  # later releases refine them
    yield from rules.shard_objections(deploy, plan, replicates_kv_heads=True, expert_groups=None if keeps_blocks else 1)
    if plan.spans_machines:
        yield warned("This deploy needs GPUs on other machines, which were not seen", id="gpu.visible")
    yield from _quantization(deploy, plan)
    yield from serving.flashinfer_objections(deploy, plan)


def _flags(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    request = deploy.request
    tokens, sequences, chunked = choices.batch_limits(deploy, plan)
    if plan.device == "cpu" and deploy.installed.version and not choices.is_cpu_build(deploy):
        yield refusal("engine.flags", "This build of vLLM needs a GPU", fix="Install its CPU build, or use a GPU.")
    if not chunked and tokens < plan.max_total_tokens and not choices.is_pooling(deploy):
        summary = f"Without chunked prefill, a step of {tokens:,} tokens cannot hold {plan.max_total_tokens:,}"
        yield refusal("engine.flags", summary, fix="Raise --max-num-batched-tokens, or pass --enable-chunked-prefill.")
    elif tokens < sequences and (request.batch_size or deploy.version < (0, 12)):
        summary = f"--max-num-batched-tokens ({tokens:,}) is below --max-num-seqs ({sequences:,})"
        yield refusal("engine.flags", summary, fix="Raise the first, or lower the second.")
    if deploy.option("fits_context") is False:
        yield refusal("engine.flags", "--max-model-len must be above zero", fix="Give a length, or leave it out.")
    if deploy.option("chooses_tools") and not deploy.option("tool_parser"):
        yield refusal(
            "engine.flags", "--enable-auto-tool-choice needs --tool-call-parser", fix="Name the model's parser."
        )
    if request.attention == "eager":
        yield refusal("attention.supported", "vLLM has no attention back end called eager", fix="Leave it to vLLM.")
    old_gpu = weakest(plan.gpus) < NATIVE_FP8 and plan.attention and plan.attention.name in ("triton", "flex_attention")
    if old_gpu and (plan.kv_cache_dtype or "").startswith("fp8"):
        summary = f"An FP8 cache needs compute capability 8.9 with {plan.attention and plan.attention.name} attention"
        yield refusal("attention.supported", summary, fix="Leave out --kv-cache-dtype.")
    if plan.kv_cache_dtype in ("f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"):
        yield refusal("engine.flags", f"vLLM has no {plan.kv_cache_dtype} cache", fix="Use fp8, or leave it out.")
    if deploy.shape and deploy.option("pipeline", 1) > len(deploy.shape.layers) > 0:
        yield refusal("parallel.shape", "There are more pipeline stages than layers", fix="Use fewer stages.")


def _adapters(deploy: Deploy) -> Iterator[Finding]:
    rank = deploy.option("lora_rank", DEFAULT_LORA_RANK)
    if deploy.option("adapters") and not deploy.option("lora"):
        yield refusal("engine.flags", "--lora-modules needs --enable-lora", fix="Add --enable-lora.")
    if deploy.option("lora") and (rank not in LORA_RANKS or (rank == 1 and deploy.version < (0, 11, 1))):
        summary = f"--max-lora-rank cannot be {rank}"
        yield refusal("engine.flags", summary, fix=f"Use one of {', '.join(map(str, LORA_RANKS[1:]))}.")
    yield from rules.adapter_objections(deploy, rank)


def _architecture(deploy: Deploy) -> Iterator[Finding]:
    installed, names = deploy.installed, deploy.shape.architectures if deploy.shape else ()
    if not names or not installed.architectures or set(names) & set(installed.architectures):
        return
    summary = f"vLLM {installed.version} has no code for {names[0]}"
    if names[0] in installed.dropped_architectures or deploy.version < (0, 7, 2):
        yield refusal("model.architecture", summary, fix="Use a release of vLLM that lists it, or another engine.")
    else:
        fallback = "It will try a plugin or transformers' code, which works for many models and not for all."
        yield warned(summary, fallback, fix=Fix("Upgrade vLLM."), id="model.architecture")


def _quantization(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    if plan.quantization is None:
        return
    method, known = plan.quantization.method, deploy.installed.quantizations
    name = "bitsandbytes" if method in BITSANDBYTES_METHODS else method
    has_plugin = any(re.match(r"vllm-.*(bnb|bitsandbytes|quant)", package) for package in deploy.stack.packages)
    lacks_it = name not in known if known else name == "bitsandbytes" and deploy.is_known_from((0, 35))
    if lacks_it and not has_plugin and name not in ("auto-round", "undeclared", "gguf"):
        summary = f"vLLM {dotted(deploy.version)} has no {name} quantization"
        yield refusal("quant.supported", summary, fix="Use a checkpoint in AWQ, GPTQ or FP8, or another release.")
    elif name == "bitsandbytes":
        yield from _bitsandbytes(deploy, plan)
    if method == "fbgemm_fp8" and deploy.is_known_from((0, 35)) and not deploy.option("deprecated_quantization"):
        yield refusal("quant.supported", "fbgemm_fp8 is deprecated", fix="Pass --allow-deprecated-quantization.")
    # Dense layers fall back to Marlin. Experts did not until 0.9 (vllm-project/vllm#18182).
    has_experts = deploy.shape is not None and deploy.shape.experts > 0
    if method == "fp8" and has_experts and deploy.version < (0, 9) and weakest(plan.gpus) < NATIVE_FP8:
        summary = "FP8 experts need compute capability 8.9 in this release"
        yield refusal("quant.supported", summary, fix="Upgrade vLLM, or use a 16-bit or 4-bit checkpoint.")


def _bitsandbytes(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    if deploy.stored_method and plan.tensor_parallel > 1:
        summary = "vLLM cannot split a checkpoint that is stored in bitsandbytes"
        yield refusal("parallel.shape", summary, fix="Use --pipeline-parallel-size instead.")
    if deploy.request.launch and deploy.version < (0, 8) and deploy.option("load_format") != "bitsandbytes":
        summary = "This release needs --load-format bitsandbytes beside the quantization"
        yield refusal("engine.flags", summary, fix="Add --load-format bitsandbytes.")
