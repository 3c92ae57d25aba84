"""How vLLM puts its ranks on several machines: by a command on each, or through Ray."""

from collections.abc import Iterator

from doctor.engines.common.splitting import meeting_address
from doctor.engines.objections import refusal
from doctor.engines.vllm.behaviour import VllmDeploy
from doctor.facts import Finding, Fix
from doctor.facts.cluster import Topology

MEETING_FLAG = "--master-addr"
ASK_FOR_RAY = Fix("Add `--distributed-executor-backend ray`, or start a command on each machine with --nnodes.")
REPLICAS_BY_RAY = Fix("Add `--data-parallel-backend ray`, or start a command on each machine with --nnodes.")


def topology(deploy: VllmDeploy) -> Topology | None:
    """Gives the deploy's topology, or None where the command does not say how many other nodes there are."""
    options, behaviour = deploy.options, deploy.behaviour
    gpus = (deploy.request.num_shard or 1) * options.pipeline * options.replicas
    if options.nodes > 1:
        address = meeting_address(deploy, MEETING_FLAG)
        return Topology(
            gpus=gpus, nodes=options.nodes, node_rank=options.node_rank, meeting_flag=MEETING_FLAG, meets_at=address
        )
    if options.replica_executor != "ray":
        local = options.replicas if options.local_replicas is None else options.local_replicas
        if options.replica_rank is not None or local <= 0 or options.replicas % local:
            return None
        if local < options.replicas:
            return Topology(gpus=gpus, nodes=options.replicas // local)
    return Topology(
        gpus=gpus,
        lacks=_missing_ray_flag(deploy),
        starter_holds_a_rank=behaviour.ray_driver_holds_a_rank,
        carries=behaviour.carried_to_ray_workers,
        keeps_workers_own=behaviour.ray_workers_keep_their_own,
        address_variable="VLLM_HOST_IP" if behaviour.ray_workers_guess_address else None,
    )


def _missing_ray_flag(deploy: VllmDeploy) -> Fix | None:
    """Gives the flag without which vLLM keeps to this node. Replicas that Ray does not start always do."""
    options = deploy.options
    if options.replicas > 1:
        return None if options.replica_executor == "ray" else REPLICAS_BY_RAY
    falls_to_ray = options.executor is None and deploy.behaviour.falls_to_ray
    return None if options.asks_for_ray or falls_to_ray or deploy.request.launch is None else ASK_FOR_RAY


def starter_objections(deploy: VllmDeploy) -> Iterator[Finding]:
    """Refuses to start on a node with no GPU, since vLLM learns its platform from that node's GPUs."""
    assignment = deploy.request.assignment
    if assignment and assignment.role == "starter" and not deploy.machine.gpus:
        summary = "vLLM cannot be started on this node, which has no GPU"
        yield refusal(
            "gpu.visible", "starter-has-a-gpu", summary, fix="Run the server, and this check, on a node with a GPU."
        )
