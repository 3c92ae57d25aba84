"""The doctor on a node of a cluster. It takes one job after another, in the interpreter of Ray's workers."""

import sys
from typing import Any

import msgspec
from msgspec.structs import replace

from doctor.facts import Request
from doctor.facts.report import Observations
from doctor.facts.runs import KernelResult
from doctor.hub_settings import hub_settings
from doctor.machines.local.network import observe_network
from doctor.pipeline.deployment import Deployment
from doctor.pipeline.judge import judge
from doctor.pipeline.observing import observe
from doctor.pipeline.session import Session
from doctor.pipeline.software import Installed, target_of
from doctor.pipeline.weights import observe_weights
from doctor.progress import Progress
from doctor.runners.private_places import free_port
from doctor.runners.ray.links import Listener, listen, unreached_among
from doctor.runners.worker import Worker
from doctor.target import Target
from kernels_probe import channel
from kernels_probe.channel import Job


class _Steps(Progress):
    def step(self, text: str) -> None:
        channel.step(text)


def _request(job: Job) -> Request:
    return replace(msgspec.convert(job["request"], Request), python=sys.executable)


def _observe(job: Job) -> dict[str, Any]:
    """Reads the model from this node's own disk, since it may have no way to the Hub, and a thousand must not ask."""
    request, session = _request(job), Session(Target.here(), _Steps())
    seen, target = observe(request, session, reads_model=False).seen, target_of(request, session.host)
    if request.model_id:
        channel.step(f"reading the headers of {request.model_id}")
        offline = target.with_variables({"HF_HUB_OFFLINE": "1"})
        seen = replace(seen, model=observe_weights(request.model_id, request, seen.stack, offline, session.cache))
    channel.step("looking at the network")
    return {"seen": seen, "network": observe_network(session.host), "may_download": not hub_settings(target).offline}


def _go_deeper(job: Job) -> dict[str, Any]:
    request, seen = _request(job), msgspec.convert(job["seen"], Observations)
    with Session(Target.here(), _Steps()) as session:
        deployment = Deployment(request, Installed(target_of(request, session.host)), seen)
        return {"seen": judge(deployment, session).facts}


def _listen(job: Job) -> dict[str, Any]:
    return {"listeners": [listen(job["node"], each) for each in job["addresses"]], "ports": [free_port(), free_port()]}


def _call(job: Job) -> dict[str, Any]:
    channel.step("connecting to the other nodes")
    return {"unreached": unreached_among(msgspec.convert(job["listeners"], list[Listener]))}


def _reduce(job: Job) -> dict[str, Any]:
    with Worker(sys.executable, {**Target.here().env, **job["variables"]}, _Steps()) as worker:
        result: KernelResult = worker.probe("an all-reduce", "cluster.network", job["probe"], job["seconds"])
    return {"result": result, "is_sound": result.healthy}


STEPS = {"observe": _observe, "go deeper": _go_deeper, "listen": _listen, "call": _call, "reduce": _reduce}

if __name__ == "__main__":
    channel.serve(lambda job: channel.emit("answer", **msgspec.to_builtins(STEPS[job["step"]](job))))
