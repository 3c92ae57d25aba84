"""What every engine provides, and what is added to every plan."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from doctor.engines.baselines import cpu_baselines
from doctor.engines.commands import command_objections
from doctor.engines.deploy import FLOAT16_UNSAFE, Deploy, scaled_context
from doctor.facts import Device, Finding, Fix, Machine, Model, Plan, Request, Stack, dotted, release, warned
from doctor.launch.inside_image import doctor_inside

# The checks whose rules a later release may well have lifted. Arithmetic and the checkpoint do not change.
RULES_THAT_AGE = ("engine.flags", "dtype.supported", "attention.supported", "quant.supported")
UNTAGGED = re.compile(r"0\.[01]\.dev|0\.0\.0")  # what a build from a shallow checkout calls itself


class Engine(ABC):
    name: str
    module: str | None  # whose presence shows that an interpreter has this engine
    program: str | None = None  # a native one, which knows the version
    script: str | None = None  # its first line names the interpreter that serves
    newest: tuple[int, ...] = ()  # the last release whose source was read; empty where the installed one is read
    # Settings that save memory, by kind, each kind from its mildest. Those that would not pass drop out when tried.
    savings: tuple[tuple[dict[str, Any], ...], ...] = ()

    @abstractmethod
    def plan(self, deploy: Deploy) -> Plan: ...

    def resolve(self, request: Request, machine: Machine, stack: Stack, model: Model | None) -> Plan:
        """Pure, so that a replay, a what-if and the search for a fix are all just another call."""
        installed = stack.engines.get(self.name)
        stated = request.engine_version or (installed.version if installed else None) or None
        version = () if UNTAGGED.match(stated or "") else release(stated and stated.removeprefix("b"))
        deploy = Deploy(request, machine, stack, model, version or self.newest)
        plan = self.plan(deploy)
        is_current = not self.newest or deploy.version[:2] <= self.newest[:2]
        objections = plan.objections if is_current else tuple(self._aged(plan, deploy))
        return replace(
            plan,
            engine_version=stated,
            engine_installed=installed is not None,
            rules_are_current=is_current,
            inside_image=doctor_inside(request) if request.container else None,
            cpu_baselines=cpu_baselines(machine, stack, plan.bitsandbytes) if plan.uses_torch else (),
            objections=(*objections, *command_objections(deploy, is_current)),
            memory_doubts=(*plan.memory_doubts, *_memory_doubts(request)),
            not_checked=(*plan.not_checked, *_unchecked(request), *self._guessed(version)),
        )

    def outline(self, deploy: Deploy, device: Device, gpus_needed: int, tensor_parallel: int = 1) -> Plan:
        """The part of a plan that follows from the device alone."""
        shape, torch = deploy.shape, deploy.stack.torch
        needed = 0 if device == "cpu" else gpus_needed
        return Plan(
            engine=self.name,
            device=device,
            gpus=deploy.gpus(device)[:needed],
            gpus_needed=needed,
            tensor_parallel=tensor_parallel,
            attention_parallel=tensor_parallel,
            expert_parallel=tensor_parallel,
            spans_machines=deploy.option("nodes", 1) > 1,
            cuda_runtime=torch.cuda if torch else None,
            dtype="float32",
            float16_unsafe=shape is not None and shape.model_type in FLOAT16_UNSAFE,
            context_limit=scaled_context(shape) if shape else None,
            context_enforced=shape is not None and shape.learned_positions,
        )

    def _guessed(self, version: tuple[int, ...]) -> Iterator[str]:
        if self.newest and not version:
            yield f"Its version is unknown, so {self.name} {dotted(self.newest)} is assumed. Set --engine-version."

    def _aged(self, plan: Plan, deploy: Deploy) -> Iterator[Finding]:
        yield warned(
            f"{self.name} {dotted(deploy.version)} is newer than the rules, which end at {dotted(self.newest)}",
            "What those rules forbid is a warning here, and defaults may have changed.",
            fix=Fix("Upgrade llmdoctor, or let the warm-up start the engine."),
            id="engine.flags",
        )
        for objection in plan.objections:
            is_soft = objection.status == "fail" and objection.id in RULES_THAT_AGE
            yield replace(objection, status="warn") if is_soft else objection


def _memory_doubts(request: Request) -> Iterator[str]:
    if others := [key for key in request.options.get("overrides", {}) if not re.search("rope|max_position", key)]:
        yield f"The estimate may miss the effect of overriding {', '.join(others)}."
    if request.launch and request.launch.unmodelled_memory:
        yield f"The estimate leaves out the effect of {', '.join(request.launch.unmodelled_memory)}."


def _unchecked(request: Request) -> Iterator[str]:
    if launch := request.launch:
        if flags := (*launch.unmodelled_memory, *launch.unmodelled):
            yield f"These flags are not modelled: {', '.join(flags)}."
        if "tokenizer" in request.options:
            yield f"The tokenizer that the command names, {request.options['tokenizer']}, was not read."
        if launch.skipped:
            yield f"The shell line's other commands were neither run nor judged: {', '.join(launch.skipped)}."
        if launch.model:
            yield f"The command's own model, {launch.model}, was not seen: --model-id stood in for it."
