"""The settings that TGI's launcher, router and shards refuse."""

from collections.abc import Iterator

from doctor.engines.common.models import model_objections
from doctor.engines.common.splitting import split_objections
from doctor.engines.objections import caution, refusal
from doctor.engines.parts import Choices, Lengths
from doctor.engines.tgi.behaviour import TgiDeploy
from doctor.engines.tgi.kernels import ATTENTION
from doctor.engines.tgi.lengths import chunks_prompts, infers_lengths, prefill_tokens
from doctor.engines.tgi.options import AT_LOAD, CACHE_DTYPES, DTYPES, METHODS
from doctor.facts import BITSANDBYTES_METHODS, Basis, Finding, Shape

# These have a sharded form that needs no flash attention.
SHARDS_WITHOUT_FLASH = ("bloom", "gpt_neox", "opt", "t5", "mpt", "galactica", "idefics")


def objections(deploy: TgiDeploy, choices: Choices) -> Iterator[Finding]:
    yield from _prompt(deploy, choices.lengths)
    yield from _batch(deploy, choices.lengths)
    yield from _workers(deploy)
    yield from _dtypes(deploy)
    yield from _cache(deploy, choices)
    yield from _shards(deploy, choices)
    yield from _quantization(choices)
    yield from _attention(deploy, choices)
    yield from model_objections(deploy, AT_LOAD, deploy.behaviour.own_model_types, "rule")
    yield from split_objections(deploy, choices.placement.split, replicates_kv_heads=False)


def _prompt(deploy: TgiDeploy, lengths: Lengths) -> Iterator[Finding]:
    request, prompt, prefill = deploy.request, lengths.prompt, prefill_tokens(deploy, lengths)
    if deploy.options.both_input_flags:
        summary = "--max-input-tokens and its old name, --max-input-length, are both set"
        yield refusal("engine.flags", "one-input-flag", summary, fix="Keep one. Either may come from the environment.")
    if prompt >= lengths.total:
        yield refusal(
            "engine.flags",
            "input-below-total",
            f"The input limit ({prompt:,} tokens) must be below the total ({lengths.total:,})",
            *([] if request.max_input_tokens else ["The input limit is this release's default."]),
            fix=f"Set --max-input-tokens to {lengths.total - 1} or less.",
            basis="observed" if request.max_input_tokens and request.max_total_tokens else "rule",
        )
    elif prefill < prompt and not (chunks_prompts(deploy) or infers_lengths(deploy)):
        summary = f"--max-batch-prefill-tokens ({prefill:,}) must be at least the input limit ({prompt:,})"
        yield refusal("engine.flags", "prefill-holds-input", summary, fix="Raise it, or leave it out.")


def _batch(deploy: TgiDeploy, lengths: Lengths) -> Iterator[Finding]:
    stated = deploy.options.batch_tokens
    if deploy.behaviour.derives_lengths:  # it checks only the limits that it was given
        needed = max(deploy.request.max_total_tokens or 0, deploy.options.prefill_tokens or 0)
    else:
        needed = max(lengths.total, prefill_tokens(deploy, lengths))
    if stated and stated < needed:
        summary = f"--max-batch-total-tokens ({stated:,}) must be at least {needed:,}"
        why, fix = "It must hold one sequence, and one prefill.", "Raise it, or leave it for TGI to work out."
        basis: Basis = "observed" if stated < (deploy.request.max_total_tokens or 0) else "rule"
        yield refusal("engine.flags", "batch-holds-sequence", summary, why, fix=fix, basis=basis)


def _workers(deploy: TgiDeploy) -> Iterator[Finding]:
    if (workers := deploy.options.validation_workers) is not None and workers < 1:
        summary = "--validation-workers must be above zero"
        yield refusal("engine.flags", "has-validation-worker", summary, fix="Leave it out.", basis="observed")


def _dtypes(deploy: TgiDeploy) -> Iterator[Finding]:
    request = deploy.request
    if request.quantize and request.dtype != "auto" and request.quantize not in BITSANDBYTES_METHODS:
        summary = f"TGI takes no --dtype together with --quantize {request.quantize}"
        yield refusal("engine.flags", "dtype-or-quantize", summary, fix="Leave out --dtype.")
    for name, value, known in (
        ("dtype", request.dtype, DTYPES),
        ("kv_cache_dtype", request.kv_cache_dtype, CACHE_DTYPES),
    ):
        if value not in ("auto", "fp8_e4m3", *known.values()):
            yield refusal(
                "engine.flags", "dtype-exists", f"TGI has no {deploy.flag(name)} {value}", fix="Leave it out."
            )


def _cache(deploy: TgiDeploy, choices: Choices) -> Iterator[Finding]:
    if not choices.precision.kv_cache_dtype:
        return
    if not deploy.behaviour.has_cache_dtype:
        summary = "This release has no --kv-cache-dtype"
        yield refusal("engine.flags", "cache-type-exists", summary, fix="Leave it out, or upgrade TGI.")
    elif choices.kernels.attention_name == "flashdecoding":
        summary = "An FP8 cache needs flashinfer or paged attention"
        yield refusal("attention.supported", "attention-reads-cache", summary, fix="Set ATTENTION.")


def _shards(deploy: TgiDeploy, choices: Choices) -> Iterator[Finding]:
    sharded, shards = deploy.options.sharded, choices.placement.split.tensor
    if sharded and shards < 2:
        summary = "--sharded true needs two GPUs or more"
        yield refusal("engine.flags", "sharded-agrees", summary, fix="Leave out --sharded.", basis="observed")
    if sharded is False and shards > 1:
        summary = "--sharded false contradicts --num-shard"
        yield refusal("engine.flags", "sharded-agrees", summary, fix="Leave out --sharded.", basis="observed")


def _quantization(choices: Choices) -> Iterator[Finding]:
    method = choices.precision.method
    if method == "exl2" and choices.placement.split.tensor > 1:
        summary = "exl2 weights cannot be sharded"
        yield refusal("parallel.shape", "exl2-splits", summary, fix="Use one GPU, or another format.")
    if method and method not in (*METHODS.values(), "fbgemm_fp8"):
        summary = f"TGI cannot load {method} weights"
        yield refusal("quant.supported", "method-exists", summary, fix="Use another format or engine.")


def _attention(deploy: TgiDeploy, choices: Choices) -> Iterator[Finding]:
    name, shape, prompt = choices.kernels.attention_name, deploy.shape, choices.lengths.prompt
    if name not in (*ATTENTION, "eager"):
        summary = f"TGI has no attention called {name}"
        yield refusal("attention.supported", "back-end-exists", summary, fix="Leave the choice to TGI.")
    if shape is None or choices.placement.device == "cpu":
        return
    if name == "eager":
        yield _without_flash(shape, choices.placement.split.tensor)
    if name == "flash_attention_1" and (shape.sliding_window or prompt) < prompt:
        summary = f"FlashAttention 1 has no sliding window, and this model's is {shape.sliding_window:,} tokens"
        fix = "Keep --max-input-tokens within the window."
        yield refusal("attention.supported", "attention-has-window", summary, fix=fix)


def _without_flash(shape: Shape, shards: int) -> Finding:
    if shards == 1 or shape.model_type in SHARDS_WITHOUT_FLASH:
        summary = "TGI has no flash attention here, and will run transformers' slower code"
        return caution("attention.supported", "has-flash-attention", summary)
    return refusal(
        "attention.supported",
        "shards-need-flash",
        f"TGI needs flash attention to shard {shape.model_type}, and has none here",
        "It has none below compute capability 7.5, or with USE_FLASH_ATTENTION=false.",
        fix="Use one GPU, a newer one, or another engine.",
    )
