"""vLLM. Rules are from its source at 0.6.4, 0.8.5, 0.11.0, 0.19.0 and 0.35.0."""

from collections.abc import Iterator

from msgspec.structs import replace

from doctor.engines import serving
from doctor.engines.base import Engine
from doctor.engines.deploy import AMPERE, Deploy, weakest
from doctor.engines.loading import with_libraries
from doctor.engines.vllm import choices
from doctor.engines.vllm.memory import with_memory
from doctor.engines.vllm.objections import objections
from doctor.facts import Compiles, Plan

KERNELS = ("vllm/_C.*", "vllm/_C_stable*")
EXPERT_KERNELS = "vllm/_moe_C*"
FALLBACK_CONTEXT = 2048


class Vllm(Engine):
    name = module = script = "vllm"
    newest = (0, 35, 0)
    savings = (
        serving.FP8_CACHE,
        tuple({"gpu_memory_utilization": percent / 100} for percent in (95, *range(85, 0, -5))),
        ({"quantize": "fp8"}, {"quantize": "nf4"}),
    )

    def plan(self, deploy: Deploy) -> Plan:
        request = deploy.request
        tensor = request.num_shard or 1
        world = tensor * deploy.option("pipeline", 1) * deploy.option("replicas", 1)
        device = deploy.device(serves_on_cpu=choices.is_cpu_build(deploy))
        at_hand, needed = len(deploy.gpus(device)), -(-world // deploy.option("nodes", 1))
        uses_cluster = deploy.option("executor") == "ray" and 0 < at_hand < needed
        plan = self.outline(deploy, "cpu" if device == "mps" else device, at_hand if uses_cluster else needed, tensor)
        plan = replace(plan, context_limit=choices.context_limit(deploy, plan))
        tokens = request.max_total_tokens or choices.default_context(deploy, plan) or FALLBACK_CONTEXT
        plan = replace(
            plan,
            expert_parallel=tensor * deploy.option("replicas", 1),  # its replicas share one set of experts
            spans_machines=plan.spans_machines or uses_cluster,
            uses_nccl=plan.gpus_needed > 1,
            dtype=choices.dtype(deploy, plan),
            kv_cache_dtype=serving.cache_dtype(deploy),
            max_total_tokens=tokens,
            max_input_tokens=request.max_input_tokens or tokens,
            context_enforced=plan.context_enforced or not deploy.is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            implied={"load_format": "bitsandbytes"} if request.quantize == "nf4" else {},
            host_ram_bytes=serving.PROCESS_BYTES * plan.gpus_needed,
        )
        plan = replace(plan, quantization=choices.quantization(deploy, plan), attention=choices.attention(deploy, plan))
        plan = replace(plan, compiles=_compiles(deploy, plan))
        plan = with_libraries(plan, deploy, _launched(deploy, plan), [EXPERT_KERNELS])
        requirements = tuple(serving.requirements(plan, deploy.stack))
        return with_memory(deploy, replace(plan, requirements=requirements, objections=tuple(objections(deploy, plan))))


def _compiles(deploy: Deploy, plan: Plan) -> Compiles | None:
    if plan.device == "cpu":
        return None
    if (deploy.shape and deploy.shape.experts) or deploy.option("lora"):
        return Compiles("its kernels for experts and adapters")
    if not choices.is_v1(deploy, plan):
        return None
    if not deploy.option("eager") or (plan.attention and plan.attention.name in ("triton", "flex_attention")):
        return Compiles("the model's kernels")
    return Compiles("some helper kernels", certain=deploy.version >= (0, 19))


def _launched(deploy: Deploy, plan: Plan) -> Iterator[str]:
    yield from KERNELS
    if deploy.shape and deploy.shape.experts:
        yield EXPERT_KERNELS
    name = plan.attention.name if plan.attention else ""
    if name.startswith("flash_attention") and weakest(plan.gpus) >= AMPERE:
        yield f"vllm/vllm_flash_attn/_vllm_fa{name[-1]}_C*"
    if name in ("xformers", "flashinfer"):
        yield f"{name}/*"
