"""What transformers holds. It reserves nothing ahead, and deals whole layers out to its GPUs."""

from collections.abc import Iterator

from doctor.engines.common.kernels import GPUS
from doctor.engines.doubts import of_model
from doctor.engines.parts import Choices, Memory, Placement
from doctor.engines.transformers.behaviour import TransformersDeploy
from doctor.engines.transformers.defaults import defaults_to_float16, fuses_experts
from doctor.facts.base import GIB, MIB, counted
from doctor.facts.machine import Gpu
from doctor.facts.model import Implementation, Model, Shape
from doctor.facts.plan import MemoryBudget
from doctor.memory.budget import budget, free_on, free_ram
from doctor.memory.kv_cache import cache_cost
from doctor.memory.weights import DTYPE_BYTES, Held, Holding, Role, held_weights, total_bytes

# torch and transformers once imported, or a CUDA context with cuBLAS's workspace.
RUNTIME_BYTES = 600 * MIB
GPU_PROCESS_BYTES = 2 * GIB
# On the CPU, bitsandbytes quantizes through several float32 copies of a matrix, and malloc keeps much of what they
# leave. Measured with 0.50 on Llamas of 135M to 370M parameters, in nf4 and int8: up to 550 MiB for the two together.
COPIES_BYTES_PER_ELEMENT = 16
KEPT_BYTES_PER_ELEMENT, MAX_KEPT_BYTES = 4, 400 * MIB


def memory(deploy: TransformersDeploy, choices: Choices) -> Memory:
    model, shape, placement = deploy.model, deploy.shape, choices.placement
    host_ram_bytes = GPU_PROCESS_BYTES if placement.device in GPUS else 0
    if model is None or shape is None or not model.tensors or len(placement.gpus) < placement.gpus_needed:
        return Memory(host_ram_bytes=host_ram_bytes)
    return Memory(
        budgets=tuple(_budgets(deploy, choices, model, shape)),
        doubts=tuple(of_model(model, shape)),
        host_ram_bytes=host_ram_bytes,
        assumptions=tuple(_assumptions(deploy, choices)),
    )


def _assumptions(deploy: TransformersDeploy, choices: Choices) -> Iterator[str]:
    load = f"{counted(choices.lengths.batch_size, 'sequence')} of {choices.lengths.total:,} tokens"
    yield f"transformers reserves nothing ahead, so memory is judged for {load}."
    if deploy.request.dtype != "auto" or deploy.behaviour.loads_stored_dtype:
        return
    if defaults_to_float16(deploy, choices.precision.quantization):
        yield "With bitsandbytes and no dtype, transformers 4 loads float16. If your code names another, pass --dtype."
    elif choices.precision.dtype != "float32":
        yield 'Your code must ask for the dtype "auto": without one, transformers 4 loads float32.'


def _holding(deploy: TransformersDeploy, choices: Choices, model: Model) -> Holding:
    precision, uses_bitsandbytes = choices.precision, choices.kernels.bitsandbytes is not None
    implementation = model.implementation or Implementation(known=False)
    upcasts = precision.dtype == "float16" or (uses_bitsandbytes and deploy.behaviour.bitsandbytes_upcasts)
    roles = {Role.LINEAR, Role.TOWER, Role.ROUTER, Role.EXPERT}
    if uses_bitsandbytes and fuses_experts(model):
        roles -= {Role.ROUTER, Role.EXPERT}
    if precision.method == "mxfp4":
        roles = {Role.EXPERT}
    return Holding(
        dtype=precision.dtype,
        quantization=precision.quantization,
        quantized_roles=frozenset(roles),
        unquantized_modules=implementation.keep_float32 + implementation.custom_linears,
        float32_modules=implementation.always_float32 + (implementation.keep_float32 if upcasts else ()),
    )


def _activations(choices: Choices, shape: Shape, held: list[Held]) -> float:
    """Gives the prefill's peak within one layer. `generate` keeps logits for the last token alone."""
    element, prompt = DTYPE_BYTES[choices.precision.dtype], choices.lengths.prompt
    tokens = prompt * choices.lengths.batch_size
    peak: float = tokens * (3 * shape.intermediate + 6 * shape.hidden) * element
    if choices.kernels.attention_name == "eager":  # the scores, and their float32 softmax
        peak += tokens * prompt * shape.heads * (2 * element + 4)
    if choices.kernels.bitsandbytes:  # a prefill expands one matrix at a time
        peak += element * max((item.group.elements for item in held if item.role is Role.LINEAR), default=0)
    return peak


def _loading(choices: Choices, held: list[Held]) -> dict[str, float]:
    """Gives what quantizing takes on the CPU. The mapped checkpoint is left out: the kernel can drop its pages."""
    quantization = choices.precision.quantization
    quantizes = choices.kernels.bitsandbytes and quantization and quantization.at_load
    if choices.placement.device != "cpu" or not quantizes:
        return {}
    matrices = [item for item in held if item.role is Role.LINEAR]
    copies = COPIES_BYTES_PER_ELEMENT * max((item.group.elements for item in matrices), default=0)
    kept = KEPT_BYTES_PER_ELEMENT * sum(item.group.elements * item.count for item in matrices)
    return {"quantizing": copies + min(kept, MAX_KEPT_BYTES)}


def _rooms(deploy: TransformersDeploy, placement: Placement) -> list[tuple[Gpu | None, int]]:
    idle = deploy.request.assume_idle
    if placement.device == "cpu":
        return [(None, free_ram(deploy.machine.ram, idle))]
    return [(gpu, free_on(gpu, idle)) for gpu in placement.gpus if gpu.total_bytes]


def _budgets(deploy: TransformersDeploy, choices: Choices, model: Model, shape: Shape) -> Iterator[MemoryBudget]:
    held = held_weights(model.tensors, shape, _holding(deploy, choices, model))
    rooms = _rooms(deploy, choices.placement)
    adapter = sum(group.elements * group.count * 4 for group in model.adapter.tensors) if model.adapter else 0
    weights = total_bytes(held) + adapter  # PEFT keeps adapters in float32
    overhead = {"runtime": RUNTIME_BYTES, "activations": _activations(choices, shape, held), **_loading(choices, held)}
    # device_map="auto" deals out whole layers, in effect by each GPU's room.
    usable = [max(free - sum(overhead.values()), 1) for _, free in rooms]
    half_a_layer = weights / max(len(shape.layers), 1) / 2 if len(rooms) > 1 else 0
    for (gpu, free), amount in zip(rooms, usable, strict=True):
        share = amount / sum(usable)
        cache = cache_cost(
            shape,
            DTYPE_BYTES[choices.precision.dtype] * share,
            keeps_latents=model.implementation is not None and model.implementation.latent_cache,
            window_slack=0 if deploy.behaviour.windows_save_memory else None,
        )
        yield budget(
            gpu,
            available=free,
            weights=weights * share,
            cache=cache,
            tokens=choices.lengths.total,
            sequences=choices.lengths.batch_size,
            overhead=overhead,
            uncertainty=sum(overhead.values()) / 2 + half_a_layer,
            context_limit=choices.lengths.limit,
        )
