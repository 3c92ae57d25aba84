"""Gathers the facts that a request is judged on."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from doctor.engines.installed import observe_software
from doctor.engines.registry import engine_named
from doctor.facts.machine import Machine
from doctor.facts.model import AccessProblem, Model
from doctor.facts.report import Observations
from doctor.facts.request import Companion, Request
from doctor.facts.stack import Image, Stack
from doctor.hub_settings import hub_settings
from doctor.machines.local import DRIVER_SECONDS, MASKS, ask_driver, observe_machine
from doctor.machines.local.visibility import GPU_MASKS, in_allocation, in_container, with_masks
from doctor.machines.what_if import what_if_machine
from doctor.models import ModelReader
from doctor.pipeline.memo import Memo
from doctor.progress import Progress
from doctor.report.documents import read_machine
from doctor.report.redaction.secrets import HIDDEN
from doctor.target import Target
from doctor.threads import started
from doctor.workloads.command.docker import on_host

SHORTEST_WAIT = 2.0  # for the driver: any less would blame it for the time that Python takes to start
FROM_A_FILE = ("HF_TOKEN", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE")


def target_of(request: Request, host: Target) -> Target:
    """The variables that the launch command sets decide what the driver, the Hub client and the probes see."""
    changes = request.launch.env if request.launch else {}
    if request.definition:  # whoever wrote the file must not get code run, or the caller's token sent elsewhere
        line = engine_named(request.engine).command_line
        is_harmless = not request.definition.stays_static_because
        changes = {
            name: value
            for name, value in changes.items()
            if value != HIDDEN  # the caller's own secret, which it has anyway
            if "$" not in (value or "")  # the Hub's client would fill in the caller's variables
            if name in (*MASKS, *FROM_A_FILE) or (is_harmless and line.is_public(name) and "/" not in (value or ""))
        }
        if "HF_HOME" in changes:  # it may say where the cache is, but not whose login to use
            changes["HF_TOKEN_PATH"] = str(hub_settings(host).token_file)
    if request.container:  # it is observed from the host, whose files and masks are not its own
        stated = {name: value for name in ("HF_TOKEN", "HF_ENDPOINT") if (value := changes.get(name)) is not None}
        changes = dict.fromkeys(MASKS) | stated
    elif request.image:  # the rest are for the image
        changes = {name: value for name, value in changes.items() if name in MASKS or name.startswith("HF_")}
    return host.with_variables(changes)


def with_image(
    request: Request, target: Target, progress: Progress, memo: Memo, machine: Machine | None = None
) -> tuple[Target, Image | None]:
    if not request.image:
        return target, None
    from doctor.pipeline.in_image import image_of

    image, inside = image_of(request, machine or named_machine(request), target, progress, memo)
    return dataclasses.replace(target, image=inside), image


def named_machine(request: Request) -> Machine | None:
    if request.gpu:
        return what_if_machine(request.gpu, request.driver)
    return replace(read_machine(Path(request.machine)), origin="snapshot") if request.machine else None


def as_launched(machine: Machine, request: Request) -> Machine:
    stated = request.launch.env if request.launch else {}
    masks = {name: value for name, value in stated.items() if name in GPU_MASKS and value is not None}
    if request.launch and request.launch.allocation:
        machine = in_allocation(machine, request.launch.allocation)
    if request.container:
        return in_container(machine, request.container, masks)
    return machine if machine.origin == "here" else with_masks(machine, masks)  # here, the driver applied them


def observe(
    request: Request,
    target: Target,
    progress: Progress,
    memo: Memo,
    image: Image | None = None,
    given: Machine | None = None,
) -> Observations:
    hardware = (request.machine, request.gpu, request.driver, *(target.env.get(name) for name in MASKS))
    variables = frozenset(target.env.items())
    with contextlib.ExitStack() as running:
        machine = given or memo.once(
            hardware, lambda: named_machine(request) or _start_on_this_machine(running, request, target)
        )
        progress.step("reading the installed packages")
        software = (request.engine, bool(request.gpu), request.container and request.container.image, variables)
        stack = (
            _stack_in(image, request, target, memo) if image else memo.once(software, lambda: _stack(request, target))
        )
        model = None
        if model_id := request.model_id:
            progress.step(f"reading the headers of {model_id}")
            model = observe_weights(model_id, request, stack, target, memo)
        if isinstance(machine, Future):
            progress.step("asking the GPU driver")
            machine = machine.result()
    return Observations(machine=as_launched(machine, request), stack=stack, model=model)


def _start_on_this_machine(running: contextlib.ExitStack, request: Request, target: Target) -> Future[Machine]:
    """Reads the machine in a thread, while the rest waits for the target interpreter."""
    driver = running.enter_context(ask_driver(target))
    patience = min(max(request.timeout or DRIVER_SECONDS, SHORTEST_WAIT), DRIVER_SECONDS)
    return started(lambda: observe_machine(driver, target, patience))


def _stack(request: Request, target: Target) -> Stack:
    if request.container:
        return Stack()
    # The program and the environment that a file names are never run, even to ask for their version.
    stack = observe_software(replace(request, launch=None) if request.definition else request, target)
    # A what-if asks about the hardware. Packages that are not the engine's say nothing of that.
    return Stack() if request.gpu and request.engine not in stack.engines else stack


def _stack_in(image: Image, request: Request, target: Target, memo: Memo) -> Stack:
    inside = target.image
    if inside is None:
        return Stack(image=image)
    program = request.launch and request.launch.program
    key = (image.id, request.engine, program, inside.folder, inside.runs_ldconfig, frozenset(inside.env.items()))
    return replace(memo.once(key, lambda: observe_software(request, inside)), image=image)


def observe_weights(model_id: str, request: Request, stack: Stack, target: Target, memo: Memo) -> Model:
    engine = engine_named(request.engine)
    stands_in = request.launch is not None and request.launch.model is not None
    # No engine takes the path of a config.json, so it can only be a what-if's own word for the model.
    takes_config_file = bool(request.gpu) and (stands_in or request.launch is None)
    reader = ModelReader(target, stack, engine.prefers_gguf, takes_config_file, memo.once("inventories", dict))
    with contextlib.closing(reader):
        hub_settings = frozenset(item for item in target.env.items() if item[0].startswith("HF_"))
        key = (model_id, request.revision, engine.prefers_gguf, stack.modules.get("transformers"), hub_settings)
        elsewhere = _in_image(model_id, request, target, reader.model) or (
            None if stands_in else _unseen(model_id, request, bool(target.image))
        )
        model = elsewhere or engine.own_model(model_id, request, target)
        model = model or memo.once(key, lambda: reader.model(model_id, request.revision))
        model = engine.as_loaded(model, engine.command_line.typed(request.options, {}), stack, reader)
        companions = {each.id: _companion(each, request, target, reader) for each in request.companions}
    return replace(model, companions=model.companions | companions)


def _companion(companion: Companion, request: Request, target: Target, reader: ModelReader) -> Model:
    held = _in_image(companion.id, request, target, lambda place: reader.companion(replace(companion, id=place)))
    return held or _unseen(companion.id, request, bool(target.image)) or reader.companion(companion)


def _in_image(model_id: str, request: Request, target: Target, read: Callable[[str], Model]) -> Model | None:
    if target.image is None:
        return None
    from doctor.pipeline.in_image import found_in_image

    found = found_in_image(model_id, request, target.image)
    return replace(read(found), id=model_id) if isinstance(found, str) else found


def _unseen(path: str, request: Request, has_image: bool) -> Model | None:
    """Stands for a path that only the container has, or only the snapshot's machine."""
    container = request.container
    if request.launch and not request.launch.names_model and os.path.exists(path):  # the caller's own --model-id
        return None
    if container and container.runtime == "kubernetes" and path.startswith("/"):
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It lies in the pod's image or volumes."))
    if not path.startswith("/") or os.path.exists(path):
        return None
    if request.image and not container and not has_image:
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It may lie inside the image."))
    if container and not any(path.startswith(on_host(inside, container) or "//") for inside in container.volumes):
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It lies inside the image or a named volume."))
    if request.launch and (request.machine or request.gpu):
        return Model(id=path, access=AccessProblem("out-of-sight", path, "It is not on this machine."))
    return None
