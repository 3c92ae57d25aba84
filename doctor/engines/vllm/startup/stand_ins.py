"""Imports what runs share, and stands in for helpers of vLLM's that need the network or a kernel's result."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from kernels_probe.simulation import storage
from kernels_probe.simulation.patching import Name, import_if_present, operator_stand_ins, returning

KERNEL_SERVER_REACHABLE = Name("vllm.utils.flashinfer:has_nvidia_artifactory", optional=True)
IS_HUB_BLOB = Name("vllm.transformers_utils.config:_is_hub_cache_blob", optional=True)
HUB_CACHE = "huggingface_hub.constants:HF_HUB_CACHE"
VIEW_OF_HOST_MEMORY = "_C::get_cuda_view_from_cpu_tensor"
ARRANGE_SCALES = (
    Name("vllm.utils.deep_gemm:transform_sf_into_required_layout", optional=True),
    Name("vllm.model_executor.layers.quantization.utils.fp8_utils:transform_sf_into_required_layout", optional=True),
)
EVERY_START_IMPORTS = ("vllm.entrypoints.cli.serve", "vllm.v1.worker.gpu_worker")
MOST_STARTS_IMPORT = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.openai",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
)


def load() -> None:
    for module in EVERY_START_IMPORTS:
        import_if_present(module)
    for module in MOST_STARTS_IMPORT:
        with contextlib.suppress(Exception):  # a run that needs it meets the error again
            importlib.import_module(module)
    IS_HUB_BLOB.wrap(_is_hub_blob)
    KERNEL_SERVER_REACHABLE.replace(returning(True))  # so that kernels are chosen as on a machine that is online
    for arrange in ARRANGE_SCALES:
        arrange.replace(_like_first_argument)
    operator_stand_ins[VIEW_OF_HOST_MEMORY] = _view_from_gpu


def _is_hub_blob(real: Callable[..., bool], snapshot: Path, *files: Path) -> bool:
    """Lets vLLM follow a link out of a model's folder within the Hub's cache, which the dry run has moved."""
    staged, repository = Path(Name(HUB_CACHE).get()).resolve(), snapshot.parent.parent
    if repository.parent == staged:
        return True
    if (staged / repository.name).resolve() != repository:
        return real(snapshot, *files)
    with mock.patch(HUB_CACHE.replace(":", "."), str(repository.parent)):  # the user's own cache
        return real(snapshot, *files)


def _like_first_argument(*args: Any, **kwargs: Any) -> Any:
    first = next(value for value in (*args, *kwargs.values()) if hasattr(value, "shape"))
    return first.new_empty(first.shape)


def _view_from_gpu(on_host: Any) -> Any:
    """Returns a tensor that claims to be on the GPU and takes none of its memory."""
    view = on_host.new_empty(on_host.shape, device="meta")
    return storage.attach(view, storage.Record("cuda"))
