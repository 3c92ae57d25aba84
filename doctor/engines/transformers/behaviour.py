"""What differs between transformers' releases. releases.toml has the values and their sources."""

from doctor.engines.deploy import Deploy
from doctor.engines.transformers.options import Options
from doctor.facts import Fact


class Behaviour(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    loads_stored_dtype: bool  # when the caller names none
    dequantizes_fp8: bool  # where it cannot run, rather than raising an error
    bitsandbytes_upcasts: bool  # the modules that a model keeps out of float16, whatever the dtype
    windows_save_memory: bool
    downloads_flash_attention: bool  # from the Hub, where it is not installed
    fetches_kernels: bool  # for norms, activations and the like, unless it is told not to
    torch_for_pickles: str  # a specifier
    awq_package: str
    takes_auto_gptq: bool


TransformersDeploy = Deploy[Options, Behaviour]
