"""The limits that TGI sets on a sequence, a prompt and a prefill."""

from doctor.engines.common.models import scaled_context
from doctor.engines.parts import Lengths
from doctor.engines.tgi.behaviour import TgiDeploy

USUAL_TOKENS = 4096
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


def prefill_tokens(deploy: TgiDeploy, chosen: Lengths) -> int:
    if deploy.options.prefill_tokens:
        return deploy.options.prefill_tokens
    if chunks_prompts(deploy) or infers_lengths(deploy):
        return min(chosen.limit or USUAL_TOKENS, USUAL_TOKENS)
    follows_prompt = deploy.behaviour.lengths_follow_model or _derives(deploy)
    return chosen.prompt + PREFILL_MARGIN if follows_prompt else USUAL_TOKENS


def infers_lengths(deploy: TgiDeploy) -> bool:
    """Tells whether it is left to take both limits from its cache and its prefill."""
    request = deploy.request
    return deploy.behaviour.derives_lengths and not (request.max_total_tokens or request.max_input_tokens)


def chunks_prompts(deploy: TgiDeploy) -> bool:
    options, behaviour = deploy.options, deploy.behaviour
    if options.speculate or "paged" in (options.attention_variable, deploy.request.attention):
        return False
    is_on = behaviour.chunks_by_default if options.chunks_prompts is None else options.chunks_prompts
    return behaviour.can_chunk_prompts and is_on


def _derives(deploy: TgiDeploy) -> bool:
    """An old launcher does not derive one limit from the other. A command that the doctor builds sets both."""
    return deploy.behaviour.derives_lengths or deploy.request.launch is None


def _usual(deploy: TgiDeploy, limit: int) -> tuple[int, int]:
    if not deploy.behaviour.lengths_follow_model:
        return OLD_TOTAL_TOKENS, OLD_PROMPT_TOKENS
    total = limit if deploy.behaviour.derives_lengths else min(limit, USUAL_TOKENS)
    return total, total - 1
