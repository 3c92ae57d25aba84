"""What transformers holds. It reserves nothing ahead, and deals whole layers out to its GPUs."""

from doctor.engines.deploy import Deploy
from doctor.engines.transformers import choices
from doctor.facts import (
    MIB,
    Gpu,
    Implementation,
    MemoryBudget,
    Model,
    Plan,
    Shape,
    Stack,
)
from doctor.memory.budget import budget, free_on, free_ram
from doctor.memory.kv_cache import cache_cost
from doctor.memory.weights import DTYPE_BYTES, Held, Holding, Role, held_weights, total_bytes

# torch and transformers once imported, and a CUDA context with cuBLAS's workspace.
PROCESS_BYTES = 600 * MIB
CUDA_CONTEXT_BYTES = 600 * MIB


def _holding(plan: Plan, stack: Stack, model: Model) -> Holding:
    implementation = model.implementation or Implementation(known=False)
    upcasts = plan.dtype == "float16" or (plan.bitsandbytes is not None and stack.release_of("transformers") < (5,))
    roles = {Role.LINEAR, Role.TOWER, Role.ROUTER, Role.EXPERT}
    if plan.bitsandbytes and choices.fuses_experts(model):
        roles -= {Role.ROUTER, Role.EXPERT}
    if plan.quantization and plan.quantization.method == "mxfp4":
        roles = {Role.EXPERT}
    return Holding(
        dtype=plan.dtype,
        quantization=plan.quantization,
        quantized_roles=frozenset(roles),
        unquantized_modules=implementation.keep_float32 + implementation.custom_linears,
        float32_modules=implementation.always_float32 + (implementation.keep_float32 if upcasts else ()),
    )


def _activations(plan: Plan, shape: Shape, held: list[Held]) -> float:
    """The prefill's peak within one layer. `generate` keeps logits for the last token alone."""
    element, tokens = DTYPE_BYTES[plan.dtype], plan.max_input_tokens * plan.batch_size
    peak: float = tokens * (3 * shape.intermediate + 6 * shape.hidden) * element
    if plan.attention and plan.attention.name == "eager":  # the scores, and their float32 softmax
        peak += tokens * plan.max_input_tokens * shape.heads * (2 * element + 4)
    if plan.bitsandbytes:  # a prefill expands one matrix at a time
        peak += element * max((item.group.elements for item in held if item.role is Role.LINEAR), default=0)
    return peak


def budgets(deploy: Deploy, plan: Plan, model: Model, shape: Shape) -> tuple[MemoryBudget, ...]:
    request, machine, stack = deploy.request, deploy.machine, deploy.stack
    held = held_weights(model.tensors, shape, _holding(plan, stack, model))
    adapter = sum(group.elements * group.count * 4 for group in model.adapter.tensors) if model.adapter else 0
    weights = total_bytes(held) + adapter  # PEFT keeps adapters in float32
    room: dict[Gpu | None, int] = {gpu: free_on(gpu, request.assume_idle) for gpu in plan.gpus if gpu.total_bytes}
    if plan.device == "cpu":
        room = {None: free_ram(machine.ram, request.assume_idle)}
    runtime = CUDA_CONTEXT_BYTES if plan.device in ("cuda", "rocm") else PROCESS_BYTES
    overhead = {"runtime": runtime, "activations": _activations(plan, shape, held)}
    keeps_latents = model.implementation is not None and model.implementation.latent_cache
    # device_map="auto" deals out whole layers, in effect by each GPU's room.
    usable = {device: max(free - sum(overhead.values()), 1) for device, free in room.items()}
    shares = {device: amount / sum(usable.values()) for device, amount in usable.items()}
    granularity = weights / max(len(shape.layers), 1) / 2 if len(room) > 1 else 0
    return tuple(
        budget(
            device,
            available=room[device],
            weights=weights * share,
            cache=cache_cost(
                shape,
                DTYPE_BYTES[plan.dtype] * share,
                keeps_latents=keeps_latents,
                window_slack=None if () < stack.release_of("transformers") < (4, 56) else 0,
            ),
            tokens=plan.max_total_tokens,
            sequences=plan.batch_size,
            overhead=overhead,
            uncertainty=sum(overhead.values()) / 2 + granularity,
            context_limit=plan.context_limit,
        )
        for device, share in shares.items()
    )
