"""What differs between TGI's releases. releases.toml has the values and their sources."""

from doctor.engines.deploy import Deploy
from doctor.engines.tgi.options import Options
from doctor.facts import Fact


class Behaviour(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    own_model_types: tuple[str, ...]  # it implements them itself, so its transformers need not know them
    has_cache_dtype: bool

    derives_lengths: bool  # from each other and from its cache, rather than taking fixed defaults
    lengths_follow_model: bool  # the defaults are the model's limit, up to 4,096
    can_chunk_prompts: bool
    chunks_by_default: bool
    batch_tokens_are_reserved: bool  # rather than being a ceiling

    prefers_flashinfer: bool
    takes_flash_attention_2_anywhere: bool  # on any GPU, and then dies at warm-up
    exllama_library: str  # empty before it had one
    exllama_checks_gpu: bool
    exllama_replaces_triton: bool
    compiles_batching: bool

    wiggle_room: float  # the share that it dares to use
    wiggle_room_is_of_gpu: bool  # rather than of what is left for the cache
    keeps_latents: bool
    keeps_prompt_logits: bool


TgiDeploy = Deploy[Options, Behaviour]
