"""The settings that SGLang refuses."""

from collections.abc import Iterator

from doctor.engines.common.kernels import flashinfer_objections
from doctor.engines.common.models import adapter_objections, model_objections
from doctor.engines.common.settings import length_objections
from doctor.engines.common.splitting import node_objections, split_objections
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices
from doctor.engines.sglang.behaviour import SglangDeploy
from doctor.engines.sglang.options import AT_LOAD
from doctor.facts import TURING, CudaArchitecture, Finding, dotted

OWN_MODEL_TYPES = ("chatglm", "dbrx", "exaone", "deepseek_vl_v2", "kimi_vl", "internvl_chat")


def objections(deploy: SglangDeploy, choices: Choices) -> Iterator[Finding]:
    options, split = deploy.options, choices.placement.split
    yield from length_objections(deploy)
    yield from model_objections(deploy, AT_LOAD, OWN_MODEL_TYPES, "rule")
    yield from split_objections(deploy, split, replicates_kv_heads=True, expert_groups=options.expert_ways)
    yield from _nodes(deploy, choices)
    yield from adapter_objections(deploy, options.lora_rank)
    yield from flashinfer_objections(deploy.stack, choices.kernels)
    yield from _old_gpu(deploy, choices)
    if deploy.request.launch and deploy.request.quantize == "nf4" and options.load_format != "bitsandbytes":
        yield caution("quant.supported", "bitsandbytes-format", "bitsandbytes also needs --load-format bitsandbytes")
    if options.pool_tokens is not None and options.pool_tokens < choices.lengths.total:
        summary = f"--max-total-tokens is the whole cache, and is below the context of {choices.lengths.total:,}"
        yield caution("engine.flags", "pool-holds-sequence", summary, fix="Raise it, or lower --context-length.")


def _nodes(deploy: SglangDeploy, choices: Choices) -> Iterator[Finding]:
    options, split, launch = deploy.options, choices.placement.split, deploy.request.launch
    if launch and any("ep-join" in flag for flag in launch.flags):  # it joins a running group, by other rules
        return
    yield from node_objections(deploy, options.nodes, options.node_rank, split.tensor * split.pipeline)
    if options.nodes > 1 and options.replicas > 1 and not options.dp_attention:
        summary = "SGLang runs replicas across machines only with data-parallel attention"
        fix = "Add --enable-dp-attention, or start a server on each machine behind a router."
        yield refusal("engine.flags", "replicas-share-a-machine", summary, fix=fix)


def _old_gpu(deploy: SglangDeploy, choices: Choices) -> Iterator[Finding]:
    architecture = choices.placement.architecture
    if isinstance(architecture, CudaArchitecture) and architecture.is_below(TURING):
        summary = (
            f"SGLang needs compute capability {dotted(TURING)}, and this GPU has {dotted(architecture.capability)}"
        )
        yield refusal("gpu.kernels", "oldest-gpu", summary, fix="Use a newer GPU, or llama.cpp or transformers.")
    elif deploy.request.dtype not in ("auto", choices.precision.dtype):
        summary = f"SGLang replaces {deploy.request.dtype} with float16 below compute capability 8.0"
        yield caution("dtype.supported", "dtype-is-kept", summary)
