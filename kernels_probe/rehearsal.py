"""Runs the model's own architecture with made-up weights, so that nothing need be downloaded."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from kernels_probe.channel import Job, emit, step
from kernels_probe.miniature import cut

TOKENS = 8
NOISE_ELEMENTS = 1_000_003  # a prime, so that no two rows of a matrix are alike
REPACKED_ROWS = 32  # on a CPU with AVX512-BF16, bitsandbytes repacks each 4-bit layer in blocks of this many rows


def run(job: Job) -> None:
    step("importing transformers")
    import transformers

    from kernels_probe import loading

    step("building the rehearsal")
    try:
        config = _miniature(transformers, job)
        loader = loading.model_class(job, config)
        with torch.device("meta"):
            parameters = sum(each.numel() for each in _build(loader, config, job).parameters())
    except Exception as error:  # the cut is as likely a cause as the deploy
        emit("rehearsed", skipped=f"a small copy of this architecture could not be built ({str(error)[:200]})")
        return
    if parameters * (4 if job["dtype"] == "float32" else 2) * (2 if job["quantize"] else 1.2) > job["room"]:
        emit("rehearsed", skipped="even its small copy does not fit in the memory that is free")
        return
    step(f"quantizing the rehearsal to {job['quantize']}" if job["quantize"] else "loading the rehearsal")
    model = _loaded(_filled(_build(loader, config, job)), config, job)
    emit("rehearsed", used=loading.really_used(model), parameters=parameters)
    step("rehearsing a prefill and a decode")
    emit("rehearsed", finite=_is_finite(model.eval(), job))


def _miniature(transformers: Any, job: Job) -> Any:
    """Builds the small config through its class, which fills in the lists of layers that are left to defaults."""
    published = job["config"]
    kind = transformers.CONFIG_MAPPING[published["model_type"]]
    whole = kind.from_dict({key: value for key, value in published.items() if "quantization" not in key})
    may_be_repacked = job["quantize"] in ("nf4", "fp4") and job["devices"][0] == "cpu"
    return kind.from_dict(cut(whole.to_dict(), REPACKED_ROWS if may_be_repacked else None))


def _build(loader: Any, config: Any, job: Job) -> Any:
    from kernels_probe import loading

    try:
        from transformers.initialization import no_init_weights
    except ImportError:  # before 5.0
        from transformers.modeling_utils import no_init_weights

    options = {key: value for key, value in loading.options(job).items() if "dtype" in key or "attn" in key}
    with no_init_weights():
        model = getattr(loader, "from_config", None) or loader._from_config
        built = model(config, **options)
    with contextlib.suppress(AttributeError):
        built.tie_weights()
    return built


def _loaded(built: Any, config: Any, job: Job) -> Any:
    """Takes the weights through `from_pretrained`, which alone quantizes them and puts in the kernels of the Hub."""
    from kernels_probe import loading

    options = loading.options(job)
    if job.get("without_hub_kernels") and hasattr(built, "set_use_kernels"):
        options["use_kernels"] = False
    model = type(built).from_pretrained(None, config=config, state_dict=built.state_dict(), **options)
    return model if "device_map" in options else model.to(job["devices"][0])


def _filled(model: Any) -> Any:
    """Fills the weights with copies of one block of noise, twenty times faster than drawing every number."""
    noise = torch.randn(NOISE_ELEMENTS, generator=torch.Generator().manual_seed(0))
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2:
            parameter.data.fill_(1 if name.endswith("weight") else 0)
            continue
        block = (noise / math.sqrt(max(parameter.shape[-2:]))).to(parameter.dtype)
        for piece in parameter.data.view(-1).split(NOISE_ELEMENTS):
            piece.copy_(block[: len(piece)])
    return model


def _is_finite(model: Any, job: Job) -> bool:
    tokens = torch.arange(3, 3 + TOKENS, device=job["devices"][0])[None]
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    with torch.no_grad():
        if job["task"] == "encoder":
            return bool(model(**inputs)[0].isfinite().all())
        from kernels_probe.warmup.generating import Watcher

        watcher = Watcher()
        model.generate(**inputs, max_new_tokens=2, min_new_tokens=2, do_sample=False, logits_processor=[watcher])
        return watcher.finite
