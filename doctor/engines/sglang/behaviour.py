"""What differs between SGLang's releases. releases.toml has the values and their sources."""

from doctor.engines.deploy import Deploy
from doctor.engines.sglang.options import Options
from doctor.facts import Fact


class Behaviour(Fact, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefers_flash_attention_3: bool  # on Hopper
    reserve_follows_gpu: bool  # rather than being a fixed share
    reserves_for_speculation: bool


SglangDeploy = Deploy[Options, Behaviour]
