"""Joins the user's Ray cluster, through the user's own Ray, and passes jobs to an agent on each node."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernels_probe.channel import MARKER, Job, emit
from kernels_probe.ray import worker as ray_worker

# When one rank of a collective has failed, the others get this long to say the same.
SECONDS_AFTER_A_FAILURE = 5.0
STATUS_SECONDS = 2.0
MAX_THREADS = 256
PLANNED_ENDS = (1, 3, 4)  # of Ray's NodeDeathInfo.Reason: shut down, preempted, or idle and taken by the autoscaler

_agents: dict[str, Any] = {}
_raylets: dict[str, tuple[str, int]] = {}  # where this process is on a node, and so must be able to reach them


def run(job: Job) -> None:
    {"join": _join, "start_agents": _start_agents, "ask": _ask, "leave": _leave}[job["step"]](job)


def _join(job: Job) -> None:
    ray.init(address=job["address"], log_to_driver=False)
    is_client = job["address"].startswith("ray://")  # which is on no node, and is not told what is free on each
    own = None if is_client else ray.get_runtime_context().get_node_id()
    free = {} if is_client else ray._private.state.available_resources_per_node()
    for node in ray.nodes():
        if node["Alive"] or node.get("DeathReason") not in PLANNED_ENDS:
            if not is_client:
                _raylets[node["NodeID"]] = (node["NodeManagerAddress"], node["NodeManagerPort"])
            gpus = node.get("Resources", {}).get("GPU", 0)
            emit(
                "node",
                id=node["NodeID"],
                address=node["NodeManagerAddress"],
                is_alive=node["Alive"],
                is_own=node["NodeID"] == own,
                gpus=int(gpus),
                free_gpus=int(free[node["NodeID"]].get("GPU", 0) if node["NodeID"] in free else gpus),
            )


def _start_agents(job: Job) -> None:
    """Starts an agent on each node. It reserves nothing, so it starts beside a server that holds every GPU."""
    ray.cloudpickle.register_pickle_by_value(ray_worker)
    agent = ray.remote(num_cpus=0, num_gpus=0, max_restarts=0, max_concurrency=2)(ray_worker.NodeAgent)
    bundle = ray.put(Path(job["bundle"]).read_bytes())
    for node in job["nodes"]:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        _agents[node] = agent.options(scheduling_strategy=there).remote(bundle, job["module"], MARKER)


def _ask(job: Job) -> None:
    pending = {_agents[node].ask.remote(own): node for node, own in job["jobs"].items()}
    deadline, is_cut_short = time.monotonic() + job["seconds"], False
    while pending and time.monotonic() < deadline:
        ready, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
        for reference in ready:
            answer = _answer(reference)
            emit("reply", node=pending.pop(reference), **answer)
            if job["is_collective"] and not answer.get("answer", {}).get("is_sound"):
                deadline, is_cut_short = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE), True
    if pending and not is_cut_short:
        _report_timeouts(list(pending.values()))


def _answer(reference: Any) -> dict[str, Any]:
    try:
        answer = ray.get(reference)
    except ray.exceptions.RayError as error:
        return {"death": [line.strip() for line in str(error).splitlines() if line.strip()]}
    return answer if "crash" in answer else {"answer": answer}


def _report_timeouts(nodes: list[str]) -> None:
    asked = [_agents[node].doing.remote() for node in nodes]
    ray.wait(asked, num_returns=len(asked), timeout=STATUS_SECONDS)
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        refusals = list(pool.map(_raylet_error, nodes))
    for node, reference, refusal in zip(nodes, asked, refusals):
        try:
            emit("reply", node=node, hang=[ray.get(reference, timeout=0)])
        except ray.exceptions.RayError:
            emit("reply", node=node, **({"death": [refusal]} if refusal else {"hang": []}))


def _raylet_error(node: str) -> str | None:
    """Says why a node's raylet takes no connection. Ray itself takes about a minute to give up on a node."""
    try:
        if node in _raylets:
            socket.create_connection(_raylets[node], STATUS_SECONDS).close()
    except OSError as error:
        return f"Its raylet takes no connection: {error.strerror or error}."
    return None


def _leave(_: Job) -> None:
    for agent in _agents.values():
        ray.kill(agent)
    ray.shutdown()
