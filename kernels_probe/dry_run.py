"""Runs an engine's real start-up on simulated GPUs, and answers "starts", "refused" or "unknown"."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any

from kernels_probe.channel import Job, emit, step
from kernels_probe.simulation import fork_server
from kernels_probe.simulation.journal import STAGES
from kernels_probe.simulation.watching import Run, Watched

STALL_SECONDS = 300
UNLOADED_WEIGHTS_SHOWN = 5
OF_GRAPHS = re.compile("graph|compil", re.IGNORECASE)

# The fork server that was last started, by the scratch folder in which it keeps its caches.
_fork_servers: dict[str, Watched] = {}


def run(job: Job) -> None:
    if sys.platform != "linux":
        reason = "The dry run can keep an engine off the network only on Linux."
        emit("answer", **_answer(Run(ending={"outcome": "unknown", "reason": reason})))
        return
    result = _start(job)
    while suspects := _short_cuts_in_doubt(result):
        step(f"trying again with all the {' and '.join(suspects)}")
        job = {**job, "avoids": [*job.get("avoids", []), *suspects], "compiled": job.get("compiled", {}) | result.compiled}
        result = _start(job)
    if _control_clears_simulation(job, result):
        result.ending.update(outcome="refused", reason=None)
    if result.stage == "request" and result.ending["outcome"] == "unknown":
        result.take({"kind": "facts", "facts": {"gaps": [f"The first request got no reply. {result.ending['reason']}"]}})
        result.ending = {"outcome": "starts"}
    emit("answer", **_answer(result))


def _short_cuts_in_doubt(result: Run) -> list[str]:
    """Returns those that the run took, and that may be why it did not start."""
    taken, ending = result.facts.get("short_cuts", []), result.ending
    if ending["outcome"] == "starts":
        return ["experts"] if "experts" in taken and result.facts.get("unloaded_weights") else []
    error = ending.get("error") or {}
    is_refused = ending["outcome"] == "refused"
    if ending.get("needs_what_is_lacking") or (is_refused and result.stage == "request"):
        return []
    reached = list(STAGES)[: list(STAGES).index(result.stage) + 1]
    # An engine may check its settings again, after a short cut has changed them.
    is_about_settings = error.get("type") == "ValidationError" and "devices" in reached
    may_matter = {
        "experts": True,
        "graphs": "graphs" in reached or is_about_settings or bool(OF_GRAPHS.search(error.get("message", ""))),
        "ranks": "devices" in reached and (is_about_settings or not is_refused),
    }
    return [name for name in may_matter if name in taken and may_matter[name]][:1]


def _start(job: Job) -> Run:
    return _fork_server(job).run(job, job.get("patience", STALL_SECONDS))


def _fork_server(job: Job) -> Watched:
    for scratch, process in _fork_servers.items():
        if process.alive and os.path.isdir(scratch):
            return process
        if process.alive:
            process.close()
    _fork_servers.clear()
    _fork_servers[job["scratch"]] = Watched(functools.partial(fork_server.serve, job))
    return _fork_servers[job["scratch"]]


def _control_clears_simulation(job: Job, failed: Run) -> bool:
    """Says whether a second run shows that a doubtful error is the deploy's own."""
    control = failed.ending.get("control")
    if control == "import":
        return _import_fails_plainly(job, failed)
    key = "load" if "load" in job else "arguments"
    plain = job.get(f"control_{key}")
    if control == "command" and plain not in (None, job[key]):
        return _plain_command_gets_further({**job, key: plain}, failed)
    return False


def _import_fails_plainly(job: Job, failed: Run) -> bool:
    module = failed.ending["imported"]
    step(f"importing {module} with nothing simulated")
    process = Watched(lambda _: fork_server.import_plainly(job, module))
    control = process.run(job, job.get("patience", STALL_SECONDS)).ending
    return bool(control.get("origin") == failed.ending["origin"])


def _plain_command_gets_further(job: Job, failed: Run) -> bool:
    step("starting the plain command as a control")
    control = _start(job)
    order = list(STAGES)
    # An engine goes back from "weights" to "model" to prepare its kernels, so neither is further than the other.
    further = order.index(control.stage) > max(order.index(failed.stage), order.index("weights"))
    return further or control.ending["outcome"] == "starts"


def _answer(result: Run) -> dict[str, Any]:
    facts = result.facts
    return {
        "outcome": result.ending["outcome"],
        "stage": result.stage,
        "error": result.ending.get("error"),
        "reason": result.ending.get("reason"),
        "gaps": facts.get("gaps", []),
        "replied": facts.get("replied", False),
        "compiled": result.compiled,
        "short_cuts": facts.get("short_cuts", []),
        "dtype": facts.get("dtype"),
        "attention": facts.get("attention", []),
        "quantization": facts.get("quantization", []),
        "max_model_len": facts.get("max_model_len"),
        "unloaded_weights": facts.get("unloaded_weights", [])[:UNLOADED_WEIGHTS_SHOWN],
        "ranks": [result.ranks[stage] for stage in sorted(result.ranks)],
    }
