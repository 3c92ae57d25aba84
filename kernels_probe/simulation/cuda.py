"""Answers what torch.cuda and torch.accelerator are asked about the simulated GPUs."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import torch

from kernels_probe.simulation import dlpack
from kernels_probe.simulation.gpus import MIB, gpus
from kernels_probe.simulation.patching import nothing, returning, wrap

WITHOUT_EFFECT = (
    "init", "_lazy_init", "_lazy_call", "set_stream", "synchronize", "empty_cache",
    "empty_host_cache", "ipc_collect", "manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all",
    "set_per_process_memory_fraction", "reset_accumulated_memory_stats", "set_sync_debug_mode",
    "_set_allocator_settings",
)  # fmt: skip

_stream_numbers = itertools.count()


class SimulatedProperties:
    warp_size = 32
    is_integrated = is_multi_gpu_board = pci_bus_id = pci_device_id = pci_domain_id = 0
    memory_clock_rate, memory_bus_width = 1_593_000, 5120
    L2_cache_size = 40 * MIB
    max_threads_per_block = 1024
    max_threads_per_multi_processor = 2048
    regs_per_multiprocessor = 1 << 16
    shared_memory_per_block = 48 << 10
    uuid = "00000000-0000-0000-0000-000000000000"

    def __init__(self, device: Any = None) -> None:
        self.name = self.gcnArchName = gpus.name
        self.major, self.minor = gpus.capability
        self.total_memory = gpus.total_bytes
        self.multi_processor_count = gpus.multiprocessors
        self.shared_memory_per_block_optin = gpus.shared_memory_bytes
        self.shared_memory_per_multiprocessor = gpus.shared_memory_bytes + 1024


class SimulatedScope:
    """Stands in for the choice of a device, a stream or a memory pool."""

    id = (0, 1)
    snapshot = returning([])

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def device(self) -> Any:
        return torch.device("cuda", gpus.current)

    def __enter__(self) -> SimulatedScope:
        return self

    __exit__ = nothing


class SimulatedEvent(SimulatedScope):
    cuda_event = 0
    record = wait = synchronize = nothing
    query = returning(True)
    elapsed_time = returning(0.0)


class SimulatedStream(SimulatedScope):
    device_index = priority = 0
    wait_event = wait_stream = synchronize = nothing
    query = returning(True)
    is_capturing = returning(False)
    priority_range = staticmethod(returning((0, -1)))

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = self.native_handle = self.stream_id = next(_stream_numbers)

    def record_event(self, event: Any = None) -> Any:
        return event or SimulatedEvent()


class SimulatedGraph:
    """Captures nothing. The code that is captured runs as any other, and a replay leaves the outputs as they are."""

    __init__ = capture_begin = capture_end = register_generator_state = instantiate = replay = reset = nothing
    raw_cuda_graph = raw_cuda_graph_exec = returning(1)
    pool = returning(SimulatedScope.id)


class SimulatedGenerator(torch.Generator):  # type: ignore[misc]
    """A generator on the CPU, whichever device it is asked for."""

    def __new__(cls, device: Any = None) -> Any:
        return super().__new__(cls)

    __init__ = set_offset = set_state = nothing
    get_offset = returning(0)

    def get_state(self) -> Any:
        return torch.zeros(16, dtype=torch.uint8, device="cpu")  # a seed and an offset, as on a GPU


def install() -> None:
    importlib.import_module("torch._dynamo")  # its import needs the real Stream and Event classes
    # Each gets a function of its own: Dynamo refuses one function under two of torch's names.
    answers = {**{name: returning(None) for name in WITHOUT_EFFECT}, **_devices(), **_streams(), **_memory()}
    for module in (
        torch.cuda,
        torch.cuda.memory,
        torch.cuda.random,
        torch.cuda.graphs,
        getattr(torch, "accelerator", None),
    ):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, answer)
    torch.Stream, torch.Event, torch.Generator = SimulatedStream, SimulatedEvent, SimulatedGenerator
    torch.cuda.default_generators = (SimulatedGenerator(),)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = nothing
    torch._C._cuda_getCurrentRawStream = returning(0)
    if hasattr(torch, "get_device_module"):
        wrap(torch, "get_device_module", lambda real, device=None: real(device or "cuda"))
    torch.Tensor.record_stream = nothing
    dlpack.install()


def _devices() -> dict[str, Any]:
    return {
        "is_available": returning(True),
        "device_count": lambda: gpus.count,
        "_device_count_nvml": lambda: gpus.count,
        "current_device": lambda: gpus.current,
        "current_device_index": lambda: gpus.current,
        "set_device": _set_device,
        "set_device_index": lambda device: _set_device(device),
        "current_accelerator": returning(torch.device("cuda")),
        "get_device_properties": SimulatedProperties,
        "get_device_name": lambda device=None: gpus.name,
        "get_device_capability": lambda device=None: gpus.capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpus.capability >= (8, 0),
        "can_device_access_peer": returning(False),  # so engines leave out their own all-reduce, which needs peers
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "device": SimulatedScope,
        "device_index": SimulatedScope,
    }


def _set_device(device: Any) -> None:
    gpus.current = device if isinstance(device, int) else torch.device(device).index or 0


def _streams() -> dict[str, Any]:
    stream = SimulatedStream()
    return {
        "Stream": SimulatedStream,
        "ExternalStream": SimulatedStream,
        "Event": SimulatedEvent,
        "stream": SimulatedScope,
        "current_stream": returning(stream),
        "default_stream": returning(stream),
        "current_blas_handle": returning(0),
        "is_current_stream_capturing": returning(False),
        "CUDAGraph": SimulatedGraph,
        "graph": SimulatedScope,
        "graph_pool_handle": returning(SimulatedScope.id),
    }


def _memory() -> dict[str, Any]:
    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: gpus.allocated_bytes),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: gpus.peak_bytes),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (gpus.free_bytes, gpus.total_bytes)),
        "reset_peak_memory_stats": lambda device=None: gpus.reset_peak(),
        "memory_stats": _statistics,
        "MemPool": SimulatedScope,
        "use_mem_pool": SimulatedScope,
    }


def _statistics(device: Any = None) -> dict[str, int]:
    figures = {"current": gpus.allocated_bytes, "peak": gpus.peak_bytes}
    kinds = ("allocated", "reserved", "active", "requested")
    return {f"{kind}_bytes.all.{moment}": size for kind in kinds for moment, size in figures.items()}
