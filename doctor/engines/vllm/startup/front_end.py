"""Runs vLLM's API server up to the point where it would listen, with the engine in the same process."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from kernels_probe.simulation import journal, processes
from kernels_probe.simulation.journal import Started
from kernels_probe.simulation.patching import Name, nothing

from . import engine, names

HTTP_SERVER = Name("uvicorn:Server.__init__")


class SimulatedClient:
    """A stand-in for the connection to the engine's process."""

    shutdown = nothing

    def __init__(self, vllm_config: Any, *_: Any, **__: Any) -> None:
        self.engine_ranks_managed = [0]
        self.resources = SimpleNamespace(engine_dead=False)
        with processes.ending_on_error(names.PACKAGE):
            self._core = engine.build(vllm_config)
        journal.enter("server")

    async def get_output_async(self) -> None:
        await asyncio.Event().wait()

    async def add_lora_async(self, request: Any) -> Any:
        journal.enter("weights")
        with processes.ending_on_error(names.PACKAGE):
            added = self._core.add_lora(request)
        journal.enter("server")
        return added

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._core, name.removesuffix("_async"), None) if name.endswith("_async") else None
        if method is None:
            raise AttributeError(f"SimulatedClient has no {name}")

        async def call(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        return call


def patch() -> None:
    for launcher in names.RUN_MANY_SERVERS:
        launcher.replace(_run_one_server)
    for launcher in names.HEADLESS_ENGINES:
        launcher.replace(_run_headless)
    names.CREATE_CONFIG.wrap(_create_config)
    names.INSPECT_IN_SUBPROCESS.replace(_inspect_here)
    names.MAKE_CLIENT.replace(staticmethod(SimulatedClient))
    HTTP_SERVER.replace(_serve)


def _run_one_server(args: Any) -> None:
    """Starts one API server in the place of several, which are copies of it."""
    args.api_server_count = None
    asyncio.run(names.RUN_SERVER.get()(args))


def _run_headless(*args: Any, vllm_config: Any = None, **_: Any) -> NoReturn:
    engine.build(vllm_config or args[0])
    journal.gap("This node is headless: its meeting with the head node was not tried.")
    raise Started


def _create_config(real: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    journal.enter("configuration")
    engine_args.download_dir = None  # the files are in the Hub's cache, and that folder is not ours to write in
    config = real(engine_args, *args, **kwargs)
    model = config.model_config
    journal.note(dtype=str(model.dtype).removeprefix("torch."), max_model_len=model.max_model_len)
    journal.enter("tokenizer")
    return config


def _inspect_here(inspect: Callable[[], Any]) -> Any:
    """Inspects a model in this process. A new one would not share the simulation, and would hide the error."""
    with processes.ending_on_error(names.PACKAGE):
        return inspect()


def _serve(*_: Any, **__: Any) -> NoReturn:
    processes.finish(Started(), names.PACKAGE)
