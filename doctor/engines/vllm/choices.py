"""What vLLM chooses when it is not told."""

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from doctor.data import table
from doctor.engines.deploy import AMPERE, Deploy, weakest
from doctor.engines.rules import FLASH, GPUS, SIXTEEN_BITS, quantization_of
from doctor.facts import GIB, Attention, Fact, Level, Limits, Plan, Quantization, dotted

AT_LOAD = ("nf4", "fp8", "experts_int8", "torchao", "mxfp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel")
ATTENTION = {
    "flash_attention_2": FLASH,
    "flash_attention_3": FLASH,
    "flashinfer": Limits(devices=("cuda",), min_capability=(7, 5), dtypes=SIXTEEN_BITS, head_dims=(64, 128, 256, 512)),
    "xformers": Limits(devices=GPUS),
    "triton": Limits(devices=GPUS),
}


class _Rule(Fact, frozen=True):
    methods: tuple[str, ...]
    capability: Level
    versions: str = ""
    dtypes: tuple[str, ...] = ()


class _Rules(Fact, frozen=True):
    rule: tuple[_Rule, ...]


def is_cpu_build(deploy: Deploy) -> bool:
    return "cpu" in deploy.installed.version or (deploy.machine.os == "darwin" and "vllm" in deploy.stack.engines)


def is_v1(deploy: Deploy, plan: Plan) -> bool:
    """The second engine, which was the default from 0.8 where it could run, and the only one from 0.11."""
    can_run = weakest(plan.gpus) >= AMPERE and plan.dtype != "float32" and not plan.kv_cache_dtype
    return deploy.version >= (0, 11) or deploy.is_on("VLLM_USE_V1", default=deploy.version >= (0, 8) and can_run)


def dtype(deploy: Deploy, plan: Plan) -> str:
    if deploy.request.dtype != "auto":
        return deploy.request.dtype
    stored = deploy.shape.dtype if deploy.shape else "float32"
    if deploy.version < (0, 9):  # no regard for the GPU yet
        return stored if stored != "float32" else "bfloat16" if plan.float16_unsafe else "float16"
    usable = ["bfloat16"] * (weakest(plan.gpus) >= AMPERE) + ["float16"] * (not plan.float16_unsafe) + ["float32"]
    if stored == "float32" and "float16" in usable and is_pooling(deploy):
        return "float16"
    return stored if stored in usable and stored != "float32" else usable[0]


def is_pooling(deploy: Deploy) -> bool:
    return deploy.shape is not None and deploy.shape.task == "encoder"


def context_limit(deploy: Deploy, plan: Plan) -> int | None:
    """0.35 takes a YaRN config's length to be the one after scaling."""
    shape = deploy.shape
    return (
        shape.context
        if shape and "yarn" in (shape.rope_type or "") and deploy.is_known_from((0, 35))
        else plan.context_limit
    )


def default_context(deploy: Deploy, plan: Plan) -> int | None:
    shape = deploy.shape
    return shape.rope_original_context if shape and shape.rope_type in ("longrope", "su") else plan.context_limit


def quantization(deploy: Deploy, plan: Plan) -> Quantization | None:
    asked, stored = deploy.request.quantize, deploy.stored_method
    kernel = asked if asked and "marlin" in asked else stored or asked
    rules = table("vllm_quantization", _Rules).rule
    version = dotted(deploy.version)
    rule = next((rule for rule in rules if kernel in rule.methods and version in SpecifierSet(rule.versions)), None)
    dtypes = rule.dtypes if rule else ()
    # Naming the method, rather than leaving it to the checkpoint, turns Marlin off.
    without_marlin = asked == kernel or weakest(plan.gpus) < AMPERE
    if kernel in ("awq", "gptq") and deploy.version < (0, 12) and without_marlin and deploy.request.launch:
        dtypes = ("float16",)
    elif kernel in ("awq", "gptq", "fp8"):
        dtypes = SIXTEEN_BITS
    return quantization_of(deploy, AT_LOAD, Limits(min_capability=rule.capability if rule else None, dtypes=dtypes))


def attention(deploy: Deploy, plan: Plan) -> Attention:
    name, shape, capability = deploy.request.attention, deploy.shape, weakest(plan.gpus)
    if name == "auto":
        flash_runs = capability >= AMPERE and plan.dtype in SIXTEEN_BITS and (not shape or shape.head_dim <= 256)
        if plan.device != "cuda":
            name = "sdpa" if plan.device == "cpu" else "triton"
        elif not flash_runs and not is_v1(deploy, plan):
            name = "xformers"
        elif flash_runs and (plan.kv_cache_dtype or "").startswith("fp8") and capability[0] != 9:
            is_old = deploy.version < (0, 12)  # only Hopper's flash attention reads an FP8 cache
            name = "xformers" if not is_v1(deploy, plan) else "triton" if is_old else "flashinfer"
        elif not flash_runs or (shape and shape.latent_dim):
            name = "flex_attention" if deploy.version < (0, 12) and not flash_runs else "triton"
        else:
            name = "flash_attention_2"
    if name == "flash_attention_2" and capability[0] == 9 and deploy.version >= (0, 7):
        name = "flash_attention_2" if deploy.env("VLLM_FLASH_ATTN_VERSION") == "2" else "flash_attention_3"
    limits = ATTENTION.get(name, Limits())
    # A back end that it chose for a head size that it lacks would have been passed over for the next.
    return Attention(name, replace(limits, head_dims=()) if deploy.request.attention == "auto" else limits)


def batch_limits(deploy: Deploy, plan: Plan) -> tuple[int, int, bool]:
    """Tokens and sequences in one step, and whether a long prompt is cut into chunks."""
    gpu, v1, length = plan.gpus[0] if plan.gpus else None, is_v1(deploy, plan), plan.max_total_tokens
    is_large = v1 and gpu is not None and gpu.total_bytes >= 70 * GIB
    is_large = is_large and not (gpu and deploy.version >= (0, 9) and ("A100" in gpu.name or gpu.unified))
    plain_text = deploy.shape is not None and deploy.shape.task == "causal" and not deploy.option("lora")
    chunked = deploy.option("chunked_prefill", v1 or (deploy.version >= (0, 5, 3) and length > 32768 and plain_text))
    chunked = (chunked or (v1 and deploy.version < (0, 12))) and not is_pooling(deploy)
    tokens = max(length, 2048) if not chunked else 8192 if is_large else 2048
    if is_large and gpu and gpu.total_bytes >= 160 * GIB and deploy.version >= (0, 20):
        tokens = max(tokens, 16384)
    return deploy.option("batched_tokens", tokens), deploy.request.batch_size or (1024 if is_large else 256), chunked
