"""Several GPUs: the split of the model, and the memory that their processes share."""

from collections.abc import Iterator

from doctor.facts import Facts, Finding, Fix, failed, passed, skipped, warned
from doctor.facts.base import MIB, counted, size
from doctor.plugin import check

# NCCL's channels and the engines' message queues overran Docker's default of 64 MiB (vllm-project/vllm#1710).
TOO_LITTLE_BYTES = 100 * MIB
ENOUGH_BYTES = 900 * MIB


@check("parallel.shape", explained_by=["model.files", "gpu.visible", "engine.flags"])
def check_model_divides_across_gpus(facts: Facts) -> Iterator[Finding]:
    """Do heads, KV heads and quantization groups divide across the GPUs?

    vLLM and SGLang copy KV heads when there are more GPUs than heads. TGI does not.
    """
    plan = facts.plan
    if facts.shape and plan.tensor_parallel > 1:
        yield passed(f"{facts.shape.heads} heads and {facts.shape.kv_heads} KV heads divide by {plan.tensor_parallel}")


@check("memory.shm")
def check_shared_memory_is_enough(facts: Facts) -> Iterator[Finding]:
    """Is /dev/shm large enough for the engine's processes?

    With a process for each GPU, NCCL and the engine talk through shared memory. When it runs out they die with a bus
    error or an "unhandled system error". A container gets 64 MiB unless it asks for more. Recent vLLM refuses to start
    its workers unless 240 MiB are free.
    """
    shm, launch = facts.machine.shm, facts.request.launch
    if not (facts.plan.uses_nccl or facts.plan.least_shm_bytes):
        return
    if shm is None:
        yield skipped("The size of /dev/shm is unknown")
        return
    free = shm.total_bytes if facts.request.assume_idle else shm.free_bytes
    summary = f"/dev/shm has {size(free)} free for the processes of {counted(facts.plan.gpus_needed, 'GPU')}"
    fix = Fix("Start the container with `--shm-size 1g` or `--ipc host`. In Kubernetes, mount a memory volume there.")
    bypassed = (facts.stack.env | (launch.env if launch else {})).get("NCCL_SHM_DISABLE") == "1"
    if free < facts.plan.least_shm_bytes:
        yield failed(summary, f"The engine refuses less than {size(facts.plan.least_shm_bytes)}.", fix=fix).by_rule()
    elif free < TOO_LITTLE_BYTES and not bypassed:
        yield failed(summary, fix=fix).by_rule()
    elif free < ENOUGH_BYTES:
        yield warned(summary, "The engines ask for 1 GiB.", fix=fix).by_rule()
    else:
        yield passed(summary)
