"""What differs between TGI's releases. releases.toml has the values and their sources."""

from doctor.engines.deploy import Deploy
from doctor.engines.tgi.options import Options
from doctor.facts import Fact


class Behaviour(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    flags: dict[str, bool]  # whether the launcher has each, by its name without the dashes
    own_model_types: tuple[str, ...]  # it implements them itself, so its transformers need not know them
    implemented_types: tuple[str, ...]  # it has code of its own for them
    wraps_transformers: bool  # any other model can still use its flash attention, and be sharded
    bfloat16_types: tuple[str, ...]  # the rest default to float16
    has_cache_dtype: bool
    reads_variables: bool  # ATTENTION and TGI_WIGGLE_ROOM
    reads_text_config: bool  # the launcher finds a vision model's head size

    methods: tuple[str, ...]  # for --quantize
    detected_methods: tuple[str, ...]  # the packed formats that need no --quantize
    forwards_stored_method: bool  # the launcher gives it to the shards, as if --quantize had named it
    dtype_goes_with_bitsandbytes: bool
    converts_awq: bool  # for --quantize gptq

    derives_lengths: bool  # from each other and from its cache, rather than taking fixed defaults
    lengths_follow_model: bool  # the defaults are the model's limit, up to 4,096
    can_chunk_prompts: bool
    chunks_by_default: bool
    unchunked_types: tuple[str, ...]
    usual_prefills: dict[str, int]  # by model type, where it is not 4,096
    cards: tuple[tuple[str, int], ...]  # the launcher's name for each that it knows, and its 16-bit TFLOPS
    warm_up_reserves_totals: bool  # each of its sequences takes the cache for --max-total-tokens
    batch_holds_prefill: bool  # --max-batch-total-tokens must, for a flash model too
    batch_tokens_are_reserved: bool  # rather than being a ceiling

    prefers_flashinfer: bool
    flashdecoding_types: tuple[str, ...]
    pages_before_ampere: bool  # where it would otherwise force flashdecoding
    checks_window: bool  # it refuses an input limit beyond a sliding window that it has no kernel for
    takes_flash_attention_2_anywhere: bool  # on any GPU, and then dies at warm-up
    layer_libraries: tuple[str, ...]  # globs, for its rotary embedding and its paged cache
    linear_libraries: dict[str, str]  # likewise, by kernel
    marlin_methods: tuple[str, ...]
    exllama_library: str  # empty before it had one
    exllama_checks_gpu: bool
    exllama_takes_act_order: bool
    exllama_replaces_triton: bool
    compiles_batching: bool

    wiggle_room: float  # the share that it dares to use
    wiggle_room_is_of_gpu: bool  # rather than of what is left for the cache
    keeps_latents: bool
    keeps_prompt_logits: bool


TgiDeploy = Deploy[Options, Behaviour]
