"""What one sequence keeps between tokens: keys and values, latents, or a recurrent state."""

import math
from dataclasses import dataclass

from doctor.facts import LayerKind, Shape

UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class CacheCost:
    full_per_token: float = 0
    sliding_per_token: float = 0
    window: int = UNLIMITED
    state_bytes: float = 0

    @property
    def per_token(self) -> int:
        """While the sequence is shorter than any window."""
        return round(self.full_per_token + self.sliding_per_token)

    def with_more(self, per_token: float) -> "CacheCost":
        return CacheCost(self.full_per_token + per_token, self.sliding_per_token, self.window, self.state_bytes)

    def of_sequence(self, tokens: int) -> int:
        attention = self.full_per_token * tokens + self.sliding_per_token * min(tokens, self.window)
        return math.ceil(attention + self.state_bytes)

    def longest_within(self, capacity: float) -> int:
        room = capacity - self.state_bytes
        if room < 0:
            return 0
        if not self.per_token:
            return UNLIMITED
        if room < self.per_token * self.window:
            return int(room // self.per_token)
        beyond = room - self.sliding_per_token * self.window
        return int(beyond // self.full_per_token) if self.full_per_token else UNLIMITED


def cache_cost(
    shape: Shape,
    element_bytes: float,
    *,
    layers: tuple[LayerKind, ...] | None = None,
    tensor_parallel: int = 1,
    keeps_latents: bool = True,
    window_slack: int | None = 0,
) -> CacheCost:
    """On one device. `window_slack` is what a sliding layer keeps beyond its window; None keeps everything."""
    if shape.task in ("encoder", "other"):
        return CacheCost()
    layers = shape.layers if layers is None else layers
    if shape.latent_dim and keeps_latents:
        width = shape.latent_dim  # one head, whole on every GPU
    else:
        width = max(shape.kv_heads // tensor_parallel, 1) * (shape.head_dim + shape.value_dim)
    # A decoder also keeps the encoder's keys and values, for an input that is taken to be as long.
    per_layer = width * element_bytes * (2 if shape.task == "encoder-decoder" else 1)
    # A recurrent state is kept in float32, whatever the cache's dtype.
    states = sum("state" in kind for kind in layers)
    return CacheCost(
        full_per_token=per_layer * sum("full" in kind for kind in layers),
        sliding_per_token=per_layer * layers.count("sliding"),
        window=shape.sliding_window + window_slack if shape.sliding_window and window_slack is not None else UNLIMITED,
        state_bytes=states * (shape.state_elements * 4 + shape.convolution_elements * 2) / tensor_parallel,
    )
