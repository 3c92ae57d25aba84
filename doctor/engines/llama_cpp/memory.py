"""Where llama.cpp puts each layer: the last ones on the GPUs, and the rest in RAM."""

import bisect
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from doctor.engines.deploy import Deploy
from doctor.facts import MIB, Fix, Gpu, MemoryBudget, Plan, Shape, TensorGroup, warned
from doctor.memory import overhead
from doctor.memory.budget import budget, free_on, free_ram
from doctor.memory.kv_cache import CacheCost, cache_cost

CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32}
CACHE_BYTES |= {"q4_0": 18 / 32, "iq4_nl": 18 / 32}
CELL_PADDING = 256
RAM = -1
AUTO_SLOTS = 4
PROCESS_BYTES = 150 * MIB


def cache_types(deploy: Deploy) -> tuple[str, str]:
    """The doctor's own option sets both. In a command, each has its flag."""
    keys = {"auto": "f16", "float16": "f16", "bfloat16": "bf16"}.get(deploy.request.kv_cache_dtype)
    keys = keys or deploy.request.kv_cache_dtype
    return keys, deploy.option("value_cache_dtype", "f16" if deploy.request.launch else keys)


def _padded(tokens: int) -> int:
    return -(-tokens // CELL_PADDING) * CELL_PADDING


@dataclass(frozen=True)
class _Layout:
    deploy: Deploy
    plan: Plan
    shape: Shape
    tensors: tuple[TensorGroup, ...]

    def places(self, gpu_layers: int) -> list[int]:
        """For each layer and then the head, the GPU's position in the plan, or RAM."""
        count, idle = len(self.shape.layers) + 1, self.deploy.request.assume_idle
        on_gpus = min(gpu_layers, count) if self.plan.gpus else 0
        stated = [float(part) for part in re.findall(r"\d+(?:\.\d+)?", self.deploy.option("split", ""))]
        split = stated[: len(self.plan.gpus)] if sum(stated[: len(self.plan.gpus)]) else []
        ends = list(itertools.accumulate(split or [max(free_on(gpu, idle), 1) for gpu in self.plan.gpus]))
        chosen = [next(n for n, end in enumerate(ends) if step / on_gpus < end / ends[-1]) for step in range(on_gpus)]
        return [RAM] * (count - on_gpus) + chosen

    def weights(self, places: list[int]) -> Counter[int]:
        deploy, found = self.deploy, Counter[int]()
        expert_layers = len(places) if deploy.option("cpu_experts") else deploy.option("cpu_expert_layers", 0)
        has_head = any(group.name == "output.weight" for group in self.tensors)
        for group in self.tensors:
            for layer in (layer for layer in group.layers if layer < len(self.shape.layers)):
                stays = "_exps" in group.name and layer < expert_layers
                found[RAM if stays else places[layer]] += group.bytes * group.count // len(group.layers)
            if not group.layers:
                found[places[-1] if group.name.startswith("output") else RAM] += group.bytes
            if group.name == "token_embd.weight" and not has_head and places[-1] != RAM:
                found[places[-1]] += group.bytes  # a tied head is a second copy
        for role in ("adapter", "draft", "projector"):
            on_cpu = role == "projector" and deploy.option("projector_on_gpu") is False
            extra = sum(group.bytes * group.count for each in deploy.companions(role) for group in each.tensors)
            found[RAM if on_cpu else places[-1]] += extra
        return found

    def cache(self, places: list[int], place: int) -> CacheCost:
        deploy, shape = self.deploy, self.shape
        places = [RAM] * len(places) if deploy.option("cache_on_cpu") else places
        keys, values = (CACHE_BYTES.get(name, 2) for name in cache_types(deploy))
        element = (
            keys
            if shape.latent_dim
            else (keys * shape.head_dim + values * shape.value_dim) / max(shape.head_dim + shape.value_dim, 1)
        )
        slots = deploy.option("slots", -1) if deploy.option("slots", -1) > 0 else AUTO_SLOTS
        window = shape.sliding_window or 0
        slack = _padded(window * slots + deploy.option("micro_batch", 512)) - window
        layers = tuple(kind for kind, where in zip(shape.layers, places, strict=False) if where == place)
        cost = cache_cost(shape, element, layers=layers, window_slack=None if deploy.option("full_windows") else slack)
        drafts = [draft.shape for draft in deploy.companions("draft") if draft.shape and place == places[-1]]
        cost = cost.with_more(sum(cache_cost(draft, 2).per_token for draft in drafts))
        return CacheCost(cost.full_per_token, cost.sliding_per_token, cost.window, cost.state_bytes * slots)

    def budgets(self, gpu_layers: int, tokens: int) -> dict[int, MemoryBudget]:
        deploy, shape, idle = self.deploy, self.shape, self.deploy.request.assume_idle
        places, batch = self.places(gpu_layers), deploy.option("micro_batch", 512)
        weights = self.weights(places)
        scores = 4 * batch * tokens * (shape.heads if deploy.option("flash") is False else 1)
        compute = max(4 * batch * (shape.vocab + 2 * shape.hidden), overhead.prefill(shape, batch, 4, 1) + scores)
        rooms: dict[int, tuple[Gpu | None, int, float]] = {
            n: (gpu, free_on(gpu, idle), overhead.cuda_context(gpu)) for n, gpu in enumerate(self.plan.gpus)
        }
        rooms[RAM] = (None, free_ram(deploy.machine.ram, idle), PROCESS_BYTES)
        pages = deploy.option("mmap", True) and not deploy.option("mlock")
        return {
            place: budget(
                gpu,
                available=free,
                weights=weights[place],
                cache=self.cache(places, place),
                tokens=_padded(tokens),
                sequences=1,
                overhead={"activations": compute, "runtime": runtime},
                uncertainty=(compute + runtime) / 2,
                context_limit=self.plan.context_limit,
                yielding=weights[place] if place == RAM and pages else 0,
            )
            for place, (gpu, free, runtime) in rooms.items()
        }


def _fitted(layout: _Layout) -> tuple[int, int]:
    """--fit first shortens a context that was not given, and then moves layers off the GPUs."""
    deploy, tokens, every = layout.deploy, layout.plan.max_total_tokens, len(layout.shape.layers) + 1
    stated, known = deploy.option("gpu_layers", -1), deploy.installed.flags
    layers = min(stated, every) if stated >= 0 else every
    if not layout.plan.gpus or not deploy.option("fit", "--fit" in known or not known):
        return layers, tokens
    margin = int([*re.findall(r"\d+", deploy.option("fit_margin_mib", "")), 1024][0]) * MIB

    def fits(layers: int, tokens: int) -> bool:
        return all(each.spare_bytes >= margin for place, each in layout.budgets(layers, tokens).items() if place != RAM)

    if not deploy.request.max_total_tokens:
        lengths = range(min(deploy.option("fit_context", 4096), tokens), tokens + 1, CELL_PADDING)
        tokens = lengths[max(bisect.bisect(lengths, False, key=lambda length: not fits(layers, length)) - 1, 0)]
    if stated < 0:
        layers = max(bisect.bisect(range(every + 1), False, key=lambda count: not fits(count, tokens)) - 1, 0)
    return layers, tokens


def with_memory(deploy: Deploy, plan: Plan) -> Plan:
    if not (deploy.model and deploy.shape and deploy.model.tensors) or (plan.device != "cpu" and not plan.gpus):
        return plan
    layout = _Layout(deploy, plan, deploy.shape, deploy.model.tensors)
    (layers, tokens), every = _fitted(layout), len(deploy.shape.layers) + 1
    budgets = layout.budgets(layers, tokens)
    ram = budgets.pop(RAM)
    notes, objections = [], list(plan.objections)
    if tokens < plan.max_total_tokens:
        notes.append(f"llama.cpp will shorten the context to about {tokens:,} tokens, to fit.")
    if budgets and layers < every:
        notes.append(f"{layers} of {every} layers run on the GPU, and the rest on the CPU.")
        if deploy.option("gpu_layers", -1) < 0:
            fix = Fix("Use a smaller quantization, or set --n-gpu-layers to accept it.")
            summary = f"Only about {layers} of {every} layers fit on the GPU, so it will be slow"
            objections.append(warned(summary, fix=fix, id="memory.vram"))
    is_by_rows = deploy.option("split_mode") in ("row", "tensor") and len(plan.gpus) > 1
    return replace(
        plan,
        max_total_tokens=tokens,
        max_input_tokens=min(plan.max_input_tokens, tokens),
        memory=tuple(budgets.values()) or (ram,),
        memory_doubts=("A split by rows is counted as one by layers.",) * is_by_rows,
        when_short="The weights will be read from disk again and again, very slowly.",
        host_ram_bytes=PROCESS_BYTES + ram.yielding_bytes if budgets else 0,
        offloaded_bytes=ram.weights_bytes + ram.kv_bytes - ram.yielding_bytes if budgets else 0,
        objections=tuple(objections),
        assumptions=tuple(notes),
    )
