"""Builds facts, and judges them with the real engines and checks."""

import functools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from doctor.engines.installed import observe_python
from doctor.facts.base import GIB, MIB
from doctor.facts.machine import Cpu, Gpu, Machine, NvidiaDriver, Ram, Space
from doctor.facts.report import Observations
from doctor.facts.stack import InstalledEngine, Toolchain, TorchBuild
from doctor.pipeline.checking import fold, run_checks, verdict_of, with_plan
from doctor.pipeline.observing import as_launched
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.request import make_request
from doctor.pipeline.session import ObservationCache
from doctor.pipeline.stages import static_findings
from doctor.pipeline.weights import observe_weights
from doctor.target import Target

LLMDOCTOR = str(Path(sys.executable).with_name("llmdoctor"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEHALEM = ("sse", "sse2", "pni", "ssse3", "sse4_1", "sse4_2", "popcnt", "cx16")
IVY_BRIDGE = (*NEHALEM, "avx", "f16c")
HASWELL = (*IVY_BRIDGE, "avx2", "fma", "bmi1", "bmi2", "abm", "movbe")
CARDS = {"P40": ((6, 1), 23040), "V100": ((7, 0), 32768), "T4": ((7, 5), 15360), "A10G": ((8, 6), 23028)}
CARDS |= {"A100": ((8, 0), 81920), "L4": ((8, 9), 23034), "H100": ((9, 0), 81559), "5090": ((12, 0), 32607)}
PROGRAMS = {
    "vllm": "vllm serve",
    "tgi": "text-generation-launcher --model-id",
    "sglang": "python -m sglang.launch_server --model",
}
DRIVER = NvidiaDriver(version="580.65.06", cuda=(13, 0), has_libcuda=True)


def gpu(name, index=0, used_mib=0, **changes):
    capability, total_mib = CARDS[name]
    total = (total_mib - 500) * MIB
    card = Gpu(index=index, ordinal=index, name=name, capability=capability, total_bytes=total)
    return replace(card, **{"free_bytes": total - used_mib * MIB} | changes)


def machine(*cards, flags=HASWELL, **changes):
    gpus = tuple(gpu(card, index) if isinstance(card, str) else card for index, card in enumerate(cards))
    base = Machine(
        os="linux",
        cpu=Cpu(arch="x86_64", name="Test CPU", flags=flags),
        ram=Ram(total_bytes=256 * GIB, available_bytes=256 * GIB),
        gpus=gpus,
        nvidia=DRIVER if any(card.vendor == "nvidia" for card in gpus) else NvidiaDriver(),
        shm=Space("/dev/shm", 8 * GIB, 8 * GIB),
        disk=Space("/cache", 1000 * GIB, 1000 * GIB),
    )
    return replace(base, **changes)


@functools.cache
def own_stack():
    return observe_python(sys.executable, Target.here())


def stack(cuda=(12, 8), packages=None, **changes):
    """The test environment's own packages, as if torch were a CUDA build. A version of None removes a package."""
    merged = {name: version for name, version in (own_stack().packages | (packages or {})).items() if version}
    torch = TorchBuild(f"2.13.0+cu{cuda[0]}{cuda[1]}" if cuda else "2.13.0+cpu", cuda)
    return replace(own_stack(), **{"torch": torch, "packages": merged} | changes)


class Judged:
    def __init__(self, findings, root_cause, verdict, facts=None):
        self.findings, self.root_cause, self.verdict, self.facts = findings, root_cause, verdict, facts

    def statuses(self, check_id):
        return {finding.status for finding in self.findings if finding.id == check_id}

    def text(self, check_id):
        return " ".join(repr(finding) for finding in self.findings if finding.id == check_id)


def engine_stack(engine, version, **installed):
    tools = Toolchain(compiler="/usr/bin/gcc", nvcc=True, libcuda_in_ld_cache=True)
    software = stack(packages={"flashinfer-python": "0.4.0"}, toolchain=tools, libraries=())
    builds = (*software.bitsandbytes_libraries, "libbitsandbytes_cuda128.so")
    return replace(
        software, engines={engine: InstalledEngine(version=version, **installed)}, bitsandbytes_libraries=builds
    )


def facts_of(hardware, folder=None, software=None, command="", **settings):
    software = software or stack()
    request = make_request({"model_id": folder and str(folder), "depth": "static", **settings}, shlex.split(command))
    model = (
        observe_weights(request.model_id, request, software, Target.here(), ObservationCache())
        if request.model_id
        else None
    )
    return with_plan(request, Observations(machine=as_launched(hardware, request), stack=software, model=model))


def judge_facts(facts, depth="static"):
    checks = load_checks()
    found = static_findings(facts, checks) if depth == "static" else run_checks(checks, facts, depth)
    findings, root_cause = fold(found, checks)
    assert not [finding for finding in findings if finding.status == "error"]
    return Judged(findings, root_cause, verdict_of(findings), facts)


def judge(hardware, folder=None, software=None, **settings):
    return judge_facts(facts_of(hardware, folder, software, **settings))


def served(engine, cards, folder, flags="", software=None, **changes):
    """Judges the command of an engine, such as "vllm 0.11.0", that serves a folder on some cards."""
    name, version = engine.split()
    hardware = machine(*cards.split(), **changes) if isinstance(cards, str) else machine(*cards, **changes)
    return judge(hardware, None, software or engine_stack(name, version), command=f"{PROGRAMS[name]} {folder} {flags}")


def judged(report):
    return Judged(report.findings, report.root_cause, report.verdict, report.facts)


def cli(*arguments, env=None, **options):
    environment = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        [LLMDOCTOR, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_report(*arguments, **options):
    done = cli("check", "--json", *arguments, **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def finding(report, check_id):
    """The gravest finding with that id, from a JSON report."""
    order = ["fail", "error", "warn", "skip", "pass"]
    return min(
        (found for found in report["findings"] if found["id"] == check_id), key=lambda f: order.index(f["status"])
    )
