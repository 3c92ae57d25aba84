"""What vLLM's trial step takes for a model that sees. It encodes the largest image or video that it would accept."""

import re
from collections.abc import Iterator

from doctor.engines.common.paged import Share
from doctor.engines.doubts import Doubt
from doctor.engines.parts import Choices
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.engines.vllm.scheduling import step_of
from doctor.facts import GIB
from doctor.facts.model import Shape
from doctor.launch.effect import Effect, Span
from doctor.memory import overhead
from doctor.memory.weights import DTYPE_BYTES

LARGEST_IMAGE_TOKENS = 16384  # as Qwen's processors are published
# Qwen2-VL and Qwen2.5-VL are tried with 14 frames of the largest image, two to a token (models/qwen2_vl.py).
LARGEST_VIDEO_TOKENS, TRIES_LONG_VIDEO = 7 * LARGEST_IMAGE_TOKENS, re.compile(r"qwen2(_5)?_vl")
UNSEEN_BYTES = 1.5 * GIB


def peak(deploy: VllmDeploy, choices: Choices, shape: Shape, share: Share) -> float:
    if shape.vision is None or not share.encoders:
        return 0
    largest = LARGEST_VIDEO_TOKENS if TRIES_LONG_VIDEO.match(shape.model_type) else LARGEST_IMAGE_TOKENS
    one_item = min(largest, choices.lengths.total) if shape.vision.keeps_resolution else 0
    tokens = max(step_of(deploy, choices).tokens, one_item)
    return overhead.encoding(shape.vision, tokens, DTYPE_BYTES[choices.precision.dtype], share.stage.tensor_parallel)


def doubts(deploy: VllmDeploy, share: Share, encoding: float, other_peak: float) -> Iterator[Doubt]:
    """Doubts the peak: unread files and flags set the image's size, and a limit of none drops the encoder."""
    if not share.encoders:
        return
    flags = deploy.request.launch.flags if deploy.request.launch else ()
    unloaded = share.encoders if any(flag.startswith("--limit-mm") for flag in flags) else 0
    span = Span(min(other_peak - encoding, 0) - unloaded, encoding / 2 + UNSEEN_BYTES)
    yield Doubt("The peak of its encoder depends on the largest image that it takes", Effect(extra_bytes=span))
