"""The settings that TGI's launcher, router and shards refuse."""

from collections.abc import Iterator

from doctor.engines import rules
from doctor.engines.deploy import Deploy
from doctor.engines.rules import refusal
from doctor.engines.tgi import choices
from doctor.facts import BITSANDBYTES_METHODS, Finding, Plan, warned
from doctor.launch.flags import flag_table

# Models that TGI implements itself, so that its transformers need not know them: the first release with each.
OWN_MODEL_TYPES = {
    **dict.fromkeys(("RefinedWeb", "RefinedWebModel", "mpt", "falcon"), (0, 9)),
    "mistral": (1, 1),
    "mixtral": (1, 3),
    "dbrx": (2, 0),
    "gemma2": (2, 1),
    "deepseek_v2": (2, 2),
    "deepseek_v3": (3, 1),
    "gemma3": (3, 2),
    "gemma3_text": (3, 2),
}
# These have a sharded form that needs no flash attention.
SHARDS_WITHOUT_FLASH = ("bloom", "gpt_neox", "opt", "t5", "mpt", "galactica", "idefics")


def objections(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    own = [name for name, since in OWN_MODEL_TYPES.items() if deploy.version >= since]
    yield from _lengths(deploy, plan)
    yield from _settings(deploy, plan)
    yield from _attention(deploy, plan)
    yield from rules.model_objections(deploy, choices.AT_LOAD, own)
    yield from rules.shard_objections(deploy, plan, replicates_kv_heads=False)


def _lengths(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    total, prompt, prefill = choices.lengths(deploy, plan)
    if deploy.option("both_input_flags"):
        summary = "--max-input-tokens and its old name, --max-input-length, are both set"
        yield refusal("engine.flags", summary, fix="Keep one. Either may come from the environment.")
    if prompt >= total:
        default = [] if deploy.request.max_input_tokens else ["The input limit is this release's default."]
        summary = f"The input limit ({prompt:,} tokens) must be below the total ({total:,})"
        yield refusal("engine.flags", summary, *default, fix=f"Set --max-input-tokens to {total - 1} or less.")
    elif prefill < prompt and not choices.chunks_prompts(deploy):
        summary = f"--max-batch-prefill-tokens ({prefill:,}) must be at least the input limit ({prompt:,})"
        yield refusal("engine.flags", summary, fix="Raise it, or leave it out.")
    stated_total = total if deploy.version < (3,) or deploy.request.max_total_tokens else 0
    needed = max(stated_total, deploy.option("prefill_tokens", prefill if deploy.version < (3,) else 0))
    if deploy.option("batch_tokens", needed) < needed:
        summary = f"--max-batch-total-tokens ({deploy.option('batch_tokens'):,}) must be at least {needed:,}"
        why = "It must hold one sequence, and one prefill."
        yield refusal("engine.flags", summary, why, fix="Raise it, or leave it for TGI to work out.")


def _settings(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    request, values = deploy.request, flag_table("tgi").values
    if request.quantize and request.dtype != "auto" and request.quantize not in BITSANDBYTES_METHODS:
        summary = f"TGI takes no --dtype together with --quantize {request.quantize}"
        yield refusal("engine.flags", summary, fix="Leave out --dtype.")
    for name, value in (("dtype", request.dtype), ("kv_cache_dtype", request.kv_cache_dtype)):
        if value not in ("auto", "fp8_e4m3", *values[name].values()):
            yield refusal("engine.flags", f"TGI has no {deploy.flag(name)} {value}", fix="Leave it out.")
    if plan.kv_cache_dtype and deploy.version < (2, 3, 1):
        yield refusal("engine.flags", "This release has no --kv-cache-dtype", fix="Leave it out, or upgrade TGI.")
    elif plan.kv_cache_dtype and plan.attention and plan.attention.name == "flashdecoding":
        yield refusal("attention.supported", "An FP8 cache needs flashinfer or paged attention", fix="Set ATTENTION.")
    if deploy.option("sharded") and plan.tensor_parallel < 2:
        yield refusal("engine.flags", "--sharded true needs two GPUs or more", fix="Leave out --sharded.")
    if deploy.option("sharded") is False and plan.tensor_parallel > 1:
        yield refusal("engine.flags", "--sharded false contradicts --num-shard", fix="Leave out --sharded.")
    method = plan.quantization.method if plan.quantization else None
    if method == "exl2" and plan.tensor_parallel > 1:
        yield refusal("parallel.shape", "exl2 weights cannot be sharded", fix="Use one GPU, or another format.")
    if method and method not in (*values["quantize"].values(), "fbgemm_fp8"):
        yield refusal("quant.supported", f"TGI cannot load {method} weights", fix="Use another format or engine.")


def _attention(deploy: Deploy, plan: Plan) -> Iterator[Finding]:
    name, shape = plan.attention.name if plan.attention else "", deploy.shape
    if name not in (*choices.ATTENTION, "eager"):
        yield refusal("attention.supported", f"TGI has no attention called {name}", fix="Leave the choice to TGI.")
    if shape is None or plan.device == "cpu":
        return
    if name == "eager" and plan.tensor_parallel > 1 and shape.model_type not in SHARDS_WITHOUT_FLASH:
        summary = f"TGI needs flash attention to shard {shape.model_type}, and has none here"
        why = "It has none below compute capability 7.5, or with USE_FLASH_ATTENTION=false."
        yield refusal("attention.supported", summary, why, fix="Use one GPU, a newer one, or another engine.")
    elif name == "eager":
        yield warned(
            "TGI has no flash attention here, and will run transformers' slower code", id="attention.supported"
        )
    if name == "flash_attention_1" and (shape.sliding_window or plan.max_input_tokens) < plan.max_input_tokens:
        summary = f"FlashAttention 1 has no sliding window, and this model's is {shape.sliding_window:,} tokens"
        yield refusal("attention.supported", summary, fix="Keep --max-input-tokens within the window.")
