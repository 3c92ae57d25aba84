"""The limits that TGI sets on a sequence, a prompt and a prefill."""

import math

from doctor.engines.common.models import scaled_context
from doctor.engines.parts import Lengths, Placement
from doctor.engines.tgi.behaviour import TgiDeploy
from doctor.engines.tgi.families import is_implemented, model_type, on_intel, suits_flash
from doctor.engines.tgi.kernels import back_end
from doctor.engines.tgi.launcher import USUAL_TOKENS, computed_prefill

OLD_TOTAL_TOKENS, OLD_PROMPT_TOKENS = 2048, 1024
PREFILL_MARGIN = 50


def lengths(deploy: TgiDeploy) -> Lengths:
    request, limit = deploy.request, scaled_context(deploy.shape)
    usual_total, usual_prompt = _usual(deploy, limit or USUAL_TOKENS)
    total = request.max_total_tokens or usual_total
    if _derives(deploy):
        total = request.max_total_tokens or max(total, (request.max_input_tokens or 0) + 1)
        usual_prompt = total - 1
    crashes = deploy.shape is not None and deploy.shape.learned_positions
    return Lengths(total=total, prompt=request.max_input_tokens or usual_prompt, limit=limit, enforced=crashes)


def prefill_tokens(deploy: TgiDeploy, placement: Placement, chosen: Lengths) -> int:
    if deploy.options.prefill_tokens:
        return deploy.options.prefill_tokens
    if deploy.behaviour.derives_lengths:
        return computed_prefill(deploy, placement)
    if deploy.behaviour.lengths_follow_model and deploy.request.batch_size:
        return chosen.prompt * deploy.request.batch_size
    follows_prompt = deploy.behaviour.lengths_follow_model or _derives(deploy)
    return chosen.prompt + PREFILL_MARGIN if follows_prompt else USUAL_TOKENS


def warm_up_batch(deploy: TgiDeploy, placement: Placement, chosen: Lengths) -> tuple[int, int]:
    """Gives the sequences of TGI's warm-up, and their prompts' tokens: it fills the prefill with the longest."""
    prefill = prefill_tokens(deploy, placement, chosen)
    prompt = max(chosen.prompt, 1) if has_input_limit(deploy) else prefill
    sequences = min(math.ceil(prefill / prompt), deploy.request.batch_size or prefill)
    return sequences, min(prefill, sequences * prompt)


def has_input_limit(deploy: TgiDeploy) -> bool:
    """Tells whether the launcher passes one on. A command that the doctor builds sets one beside a total."""
    request = deploy.request
    is_implied = request.launch is None and request.max_total_tokens
    return bool(request.max_input_tokens or is_implied) or not deploy.behaviour.derives_lengths


def infers_lengths(deploy: TgiDeploy) -> bool:
    """Tells whether it is left to take both limits from its cache and its prefill."""
    request = deploy.request
    return deploy.behaviour.derives_lengths and not (request.max_total_tokens or request.max_input_tokens)


def why_prompts_stay_whole(deploy: TgiDeploy, placement: Placement) -> str | None:
    """Says why TGI does not cut a long prompt into chunks, or gives None where it does."""
    options, behaviour = deploy.options, deploy.behaviour
    if not behaviour.can_chunk_prompts:
        return "This release cannot cut a prompt into chunks."
    if not (behaviour.chunks_by_default if options.chunks_prompts is None else options.chunks_prompts):
        return "It cuts a prompt into chunks only with PREFILL_CHUNKING=1."
    if options.speculate:
        return "It does not cut a prompt into chunks with --speculate."
    if not (is_implemented(deploy) and suits_flash(deploy)) or model_type(deploy) in behaviour.unchunked_types:
        return f"It does not cut a prompt into chunks for {model_type(deploy)}."
    if (name := back_end(deploy, placement)) in ("paged", "eager") and not on_intel(deploy, placement):
        return f"It does not cut a prompt into chunks with {name} attention."
    return None


def _derives(deploy: TgiDeploy) -> bool:
    """Tells whether one limit follows the other, as in a new launcher or a command that the doctor builds."""
    return deploy.behaviour.derives_lengths or deploy.request.launch is None


def _usual(deploy: TgiDeploy, limit: int) -> tuple[int, int]:
    if not deploy.behaviour.lengths_follow_model:
        return OLD_TOTAL_TOKENS, OLD_PROMPT_TOKENS
    total = limit if deploy.behaviour.derives_lengths else min(limit, USUAL_TOKENS)
    return total, total - 1
