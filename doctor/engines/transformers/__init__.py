"""transformers' `from_pretrained` and `generate`. Rules are from its source at 4.57.1 and 5.27.1."""

from msgspec.structs import replace

from doctor.engines.base import Engine
from doctor.engines.deploy import Deploy
from doctor.engines.loading import with_libraries
from doctor.engines.transformers import choices
from doctor.engines.transformers.memory import budgets
from doctor.engines.transformers.objections import objections
from doctor.facts import (
    GIB,
    Plan,
    counted,
    dotted,
)

DEFAULT_TOKENS = 2048
CUDA_PROCESS_BYTES = 2 * GIB


class Transformers(Engine):
    name = module = "transformers"
    script = "transformers"
    savings = (({"quantize": "int8"}, {"quantize": "nf4"}),)

    def plan(self, deploy: Deploy) -> Plan:
        request, stack, model, shape = deploy.request, deploy.stack, deploy.model, deploy.shape
        plan = self.outline(deploy, deploy.device(), request.num_shard or 1)
        usual = min(DEFAULT_TOKENS, plan.context_limit or DEFAULT_TOKENS)
        tokens = request.max_total_tokens or max(usual, request.max_input_tokens or 0)
        plan = replace(
            plan,
            engine_version=dotted(deploy.version),
            engine_installed=self.name in stack.engines,
            dtype=request.dtype if request.dtype != "auto" else shape.dtype if shape else "float32",
            emulates_bfloat16=True,
            attention=choices.attention(request, model),
            max_total_tokens=tokens,
            max_input_tokens=request.max_input_tokens or tokens,
            batch_size=request.batch_size or 1,
            host_ram_bytes=CUDA_PROCESS_BYTES if plan.device in ("cuda", "rocm") else 0,
        )
        plan = replace(plan, quantization=choices.quantization(request, plan, stack, model))
        plan = with_libraries(replace(plan, compiles=choices.compiles(plan)), deploy, choices.kernel_libraries(plan))
        plan = replace(
            plan,
            requirements=tuple(choices.requirements(plan, stack, model)),
            objections=tuple(objections(deploy, plan)),
        )
        if model is None or shape is None or not model.tensors or len(plan.gpus) < plan.gpus_needed:
            return plan
        assumptions = [
            f"transformers reserves nothing ahead, so memory is judged for {counted(plan.batch_size, 'sequence')}"
            f" of {tokens:,} tokens."
        ]
        if () < deploy.version < (5,) and request.dtype == "auto" and plan.dtype != "float32":
            assumptions.append('Your code must ask for the dtype "auto": without one, transformers 4 loads float32.')
        return replace(plan, memory=budgets(deploy, plan, model, shape), assumptions=tuple(assumptions))
