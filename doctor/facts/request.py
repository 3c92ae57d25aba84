"""What the user asked about. An unset value takes the engine's default when the Plan is made."""

from typing import Annotated, Literal

from msgspec import Meta

from doctor.facts.base import Depth, Fact

Count = Annotated[int, Meta(ge=1, le=2**40)]


class Request(Fact, frozen=True, kw_only=True):
    model_id: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    engine: str = "transformers"
    quantize: str | None = None
    double_quant: bool | None = None
    dtype: str = "auto"
    attention: str = "auto"
    max_total_tokens: Count | None = None
    max_input_tokens: Count | None = None
    batch_size: Count | None = None
    num_shard: Count | None = None
    device: Literal["auto", "cuda", "cpu", "mps"] = "auto"
    python: str | None = None
    assume_idle: bool = False
    depth: Depth = "warmup"
    timeout: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    ignore: tuple[str, ...] = ()
    fail_on: Literal["fail", "warn"] = "fail"
