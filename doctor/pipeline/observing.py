"""Gathers the facts that a request is judged on."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from doctor.engines import ENGINES
from doctor.facts import AccessProblem, Machine, Model, Observations, Request, Stack
from doctor.launch.container import on_host
from doctor.observe.engines import llama_implementation, native_engine
from doctor.observe.libraries import observe_program
from doctor.observe.machine import DRIVER_SECONDS, MASKS, ask_driver, observe_machine
from doctor.observe.machine.host import hub_cache
from doctor.observe.machine.visibility import GPU_MASKS, in_container, with_masks
from doctor.observe.model import observe_companion, observe_model, with_overrides
from doctor.observe.programs import choose_python, find_program
from doctor.observe.stack import allowed_variables, observe_stack
from doctor.pipeline.what_if import what_if_machine
from doctor.process import Child
from doctor.progress import Progress
from doctor.report.documents import read_machine
from doctor.threads import started

SHORTEST_WAIT = 2.0  # for the driver: any less would blame it for the time that Python takes to start


@contextlib.contextmanager
def launch_environment(request: Request) -> Iterator[None]:
    """The variables that the launch command sets decide what the driver, the Hub client and the probes see."""
    changes = dict(request.launch.env) if request.launch else {}
    if request.container:
        changes = dict.fromkeys(MASKS) | {
            name: changes[name] for name in ("HF_TOKEN", "HF_ENDPOINT") if name in changes
        }
    before = {name: os.environ.get(name) for name in changes}
    _set_variables(changes)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def named_machine(request: Request) -> Machine | None:
    if request.gpu:
        return what_if_machine(request.gpu, request.driver)
    return replace(read_machine(Path(request.machine)), origin="snapshot") if request.machine else None


def as_launched(machine: Machine, request: Request) -> Machine:
    stated = request.launch.env if request.launch else {}
    masks = {name: value for name, value in stated.items() if name in GPU_MASKS and value is not None}
    if request.container:
        return in_container(machine, request.container, masks)
    return machine if machine.origin == "here" else with_masks(machine, masks)  # here, the driver applied them


def observe(request: Request, progress: Progress) -> Observations:
    env, named = os.environ, named_machine(request)
    with contextlib.ExitStack() as running:
        machine = named or _start_on_this_machine(running.enter_context(ask_driver(env)), request)
        progress.step("reading the installed packages")
        stack = _stack(request, env)
        model = None
        if request.model_id:
            progress.step(f"reading the headers of {request.model_id}")
            model = observe_weights(request.model_id, request, stack)
        if isinstance(machine, Future):
            progress.step("asking the GPU driver")
            machine = machine.result()
    return Observations(machine=as_launched(machine, request), stack=stack, model=model)


def _start_on_this_machine(driver: Child, request: Request) -> Future[Machine]:
    """Beside the rest, which begins by waiting for the target interpreter."""
    hub_cache()  # here, so that two threads do not import the Hub's client at once
    patience = min(max(request.timeout or DRIVER_SECONDS, SHORTEST_WAIT), DRIVER_SECONDS)
    return started(lambda: observe_machine(driver, os.environ, patience))


def _stack(request: Request, env: Mapping[str, str]) -> Stack:
    engine = ENGINES[request.engine]
    if request.container:
        return Stack()
    stack = Stack(env=allowed_variables(env))
    if engine.module:
        stack = observe_stack(choose_python(request, engine.module, engine.script, env), env)
    typed = request.launch.program[0] if request.launch and request.launch.program else ""
    name = typed if os.path.basename(typed).removesuffix(".exe") == engine.program else engine.program
    if name and (program := find_program(name, request, env, stack.python or request.python)):
        if not engine.module and sys.platform == "linux":
            stack = replace(stack, libraries=observe_program(os.path.realpath(program), env))
        if not engine.module or engine.module in stack.modules:
            stack = replace(stack, engines=stack.engines | {engine.name: native_engine(program, env)})
    # A what-if asks about the hardware. Packages that are not the engine's say nothing of that.
    return Stack() if request.gpu and engine.name not in stack.engines else stack


def observe_weights(model_id: str, request: Request, stack: Stack) -> Model:
    wants_gguf = request.engine == "llama.cpp"
    stands_in = request.launch is not None and request.launch.model is not None
    model = (None if stands_in else _unseen(model_id, request)) or observe_model(
        model_id, request.revision, stack, wants_gguf
    )
    if wants_gguf and model.shape:
        model = replace(model, implementation=llama_implementation(model.shape.model_type, stack.libraries))
    elif model.shape and (overrides := request.options.get("overrides")):
        model = with_overrides(model, overrides, stack)
    companions = {
        each.id: _unseen(each.id, request) or observe_companion(each, stack, wants_gguf) for each in request.companions
    }
    return replace(model, companions=companions)


def _unseen(path: str, request: Request) -> Model | None:
    """A path that only the container has, or only the snapshot's machine."""
    container = request.container
    if not path.startswith("/") or os.path.exists(path):
        return None
    if container and not any(path.startswith(on_host(inside, container) or "//") for inside in container.volumes):
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It lies inside the image or a named volume."))
    if request.launch and (request.machine or request.gpu):
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It is not on this machine."))
    return None
