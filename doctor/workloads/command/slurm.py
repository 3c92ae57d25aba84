"""What a Slurm job is given: by its #SBATCH lines, and by the options of srun."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from doctor.errors import UsageError
from doctor.facts.base import MIB
from doctor.facts.request import Allocation
from doctor.workloads.command.hpc_containers import in_pyxis
from doctor.workloads.command.options import Option, leading_options
from doctor.workloads.unknown import Unknown, derived
from doctor.workloads.workload import Workload

# Every other option takes a value.
SWITCH = re.compile(
    r"-[EHIKklOQsuVvWXZh]|--(exclusive|exact|overlap|overcommit|oversubscribe|label|unbuffered|pty|quiet|verbose|wait"
    r"|kill-on-bad-exit|no-kill|(no-)?requeue|preserve-env|contiguous|hold|immediate|parsable|test-only|spread-job|nice"
    r"|use-min-nodes|whole|x11|propagate|multi-prog|disable-status|quit-on-interrupt|get-user-env|ignore-pbs|reboot|bcast"
    r"|interactive|async|help|version|no-container-[\w-]+|container-(mount-home|remap-root|entrypoint|writable|readonly))"
)
LONG_NAMES = {"-G": "--gpus", "-N": "--nodes", "-n": "--ntasks", "-c": "--cpus-per-task", "-C": "--constraint"}
LONG_NAMES |= {"-D": "--chdir", "-J": "--job-name", "--tasks-per-node": "--ntasks-per-node", "-p": "--partition"}
GPU_OPTIONS = ("--gres", "--gpus-per-node", "--gpus", "--gpus-per-task", "--tres-per-task")
MEMORY_OPTIONS = ("--mem", "--mem-per-gpu", "--mem-per-cpu")
# Slurm sets these to the option's value as it was written.
ECHOED = ("--gpus", "--gpus-per-node", "--gpus-per-task", "--cpus-per-task", "--ntasks", "--ntasks-per-node")
SET_AT_RUN_TIME = (
    "JOB_ID JOBID JOB_NAME JOB_NODELIST NODELIST JOB_GPUS JOB_PARTITION JOB_ACCOUNT JOB_USER SUBMIT_HOST TMPDIR"
    " CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE GPUS_ON_NODE"
)
OF_AN_ARRAY = "ARRAY_JOB_ID ARRAY_TASK_ID ARRAY_TASK_COUNT ARRAY_TASK_MIN ARRAY_TASK_MAX"
UNITS = {"K": 1024, "": MIB, "M": MIB, "G": 1024 * MIB, "T": 1024**2 * MIB}
MAX_GPUS = 1024


class Directive(NamedTuple):
    option: Option
    line: int


def directives_in(text: str) -> tuple[list[Directive], list[int]]:
    """Gives the options that sbatch reads, and the lines of those that it passes over, after the first command."""
    directives, late, has_begun = [], [], False
    for number, line in enumerate(text.split("\n"), start=1):
        has_begun = has_begun or line.strip()[:1] not in ("", "#")
        if not re.match(r"#SBATCH\s", line):
            continue
        try:
            options = _options(shlex.split(line.removeprefix("#SBATCH"), comments=True))[0]
        except ValueError:  # a quote that is not closed, which can only be in a name or a comment
            continue
        if not has_begun:
            directives += [Directive(option, number) for option in options]
        elif any(option.name in (*GPU_OPTIONS, *MEMORY_OPTIONS, "--nodes") for option in options):
            late.append(number)
    return directives, late


def _options(words: Sequence[str]) -> tuple[list[Option], tuple[str, ...]]:
    options, rest = leading_options(words, lambda name: not SWITCH.fullmatch(name))
    return [option._replace(name=LONG_NAMES.get(option.name, option.name)) for option in options], rest


class BadOption(UsageError):
    """An option of sbatch or srun whose value is unknown or malformed."""

    def __init__(self, name: str, value: str, example: str) -> None:
        malformed = f"The job gives {name} a value that is not like {example}."
        super().__init__(value.explanation(name) if isinstance(value, Unknown) else malformed)
        self.name = name


@dataclass(frozen=True)
class Resources:
    """The options of a job, or of one of its steps. The last of each name counts."""

    given: Mapping[str, str]

    @classmethod
    def of(cls, options: Iterable[Option]) -> "Resources":
        return cls({option.name: option.value for option in options})

    def count(self, name: str) -> int | None:
        """Reads an option's number. Of a range of nodes it takes the fewest, which is all that the job may get."""
        if (value := self.given.get(name)) is None:
            return None
        if isinstance(value, Unknown) or not (found := re.fullmatch(r"([1-9]\d{0,5})(-\d+)?", value)):
            raise BadOption(name, value, "2")
        return int(found[1])

    @property
    def nodes(self) -> int:
        return self.count("--nodes") or 1

    @property
    def tasks_per_node(self) -> int:
        return self.count("--ntasks-per-node") or math.ceil((self.count("--ntasks") or 1) / self.nodes)

    @property
    def gpu_option(self) -> str | None:
        return next((name for name in GPU_OPTIONS if name in self.given and self._gpus_of(name)), None)

    def _gpus_of(self, name: str) -> list[tuple[str, int]]:
        """Lists each type with its count. A type that is not named is empty."""
        value, names_the_resource = self.given[name], name in ("--gres", "--tres-per-task")
        listed = None if isinstance(value, Unknown) else _gpus_listed(value, names_the_resource)
        if listed is None:
            raise BadOption(name, value, "gpu:2 or gpu:h100:2" if names_the_resource else "2 or h100:2")
        return listed

    def gpus(self, tasks: int, nodes: int) -> int | None:
        """Counts those of one node, on which so many tasks run."""
        if not (name := self.gpu_option):
            return None
        count = sum(count for _, count in self._gpus_of(name))
        if name == "--gpus":
            return math.ceil(count / nodes)
        return count * tasks if name.endswith("task") else count

    @property
    def gpu_type(self) -> str:
        types = {kind for kind, _ in self._gpus_of(self.gpu_option)} if self.gpu_option else set()
        return types.pop() if len(types) == 1 else ""

    @property
    def gpu_types(self) -> tuple[str, ...]:
        """Lists what may name its card: each feature that a constraint allows, where it is a plain choice."""
        constraint = self.given.get("--constraint", "").strip("[]")
        is_plain = re.fullmatch(r"[\w.|-]+", constraint) and not isinstance(constraint, Unknown)
        features = constraint.split("|") if is_plain else []
        if not self.gpu_type:
            return tuple(features)
        is_size = len(features) == 1 and re.fullmatch(r"(?i)\d+gb?", constraint)
        return (f"{self.gpu_type}-{constraint}" if is_size else self.gpu_type,)

    @property
    def memory_option(self) -> str | None:
        return next((name for name in MEMORY_OPTIONS if name in self.given), None)

    def memory_bytes(self, gpus: int | None) -> int | None:
        """Gives the RAM on one node, or None for all of it and where the cluster's defaults decide."""
        if not (name := self.memory_option):
            return None
        value = self.given[name]
        if isinstance(value, Unknown) or not (size := re.fullmatch(r"(\d{1,12})([KMGT]?)B?", value.upper())):
            raise BadOption(name, value, "64G")
        if name == "--mem-per-cpu" and "--exclusive" in self.given:
            return None
        cpus = (self.count("--cpus-per-task") or 1) * self.tasks_per_node
        cpus = (self.count("--cpus-per-gpu") or 0) * (gpus or 0) or cpus
        times = {"--mem": 1, "--mem-per-gpu": gpus or 0, "--mem-per-cpu": cpus}[name]
        return int(size[1]) * UNITS[size[2]] * times or None


def _gpus_listed(value: str, names_the_resource: bool) -> list[tuple[str, int]] | None:
    """Reads each type of GPU with its count, or gives None if the value is malformed."""
    if value.lower() == "none":
        return [("", 0)]
    pattern = (r"(?:gres[/:])?gpu" if names_the_resource else "") + r"(?::([\w.+-]+?))??(?:[:=](\d{1,4}))?"
    entries = [each if names_the_resource else f":{each}" for each in value.split(",")]
    found = [re.fullmatch(pattern, each) for each in entries if re.match(r"(gres[/:])?gpu\b|[:${<]", each)]
    listed = [(each[1] or "", int(each[2] or 1)) for each in found if each]
    return listed if all(found) and all(count <= MAX_GPUS for _, count in listed) else None


def in_job(workload: Workload, job: Resources) -> Workload:
    """Gives the script's own process, which sees all that the job has on its first node."""
    gpus = job.gpus(job.tasks_per_node, job.nodes)
    is_whole_node = job.given.get("--exclusive") == ""  # which comes with all its GPUs
    allocation = Allocation(by="Slurm", gpus=None if is_whole_node else gpus, memory_bytes=job.memory_bytes(gpus))
    workload = replace(workload, allocation=allocation, nodes=job.nodes, gpu_types=job.gpu_types)
    return workload.in_folder(job.given["--chdir"]) if "--chdir" in job.given else workload


def variables_of(job: Resources, allocation: Allocation) -> dict[str, str]:
    """Gives those that Slurm sets for the script. One that only the cluster can tell is an Unknown."""
    at_run_time = (SET_AT_RUN_TIME + " " + OF_AN_ARRAY * bool({"-a", "--array"} & job.given.keys())).split()
    names = (*(f"SLURM_{name}" for name in at_run_time), "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")
    return {name: _set_by_slurm(name) for name in names} | dict(_known_variables(job, allocation))


def _set_by_slurm(name: str) -> Unknown:
    return Unknown(f"${name}", f"uses ${name}, which Slurm sets only when the job starts")


def _known_variables(job: Resources, allocation: Allocation) -> Iterator[tuple[str, str]]:
    yield from (("SLURM_NNODES", str(job.nodes)), ("SLURM_JOB_NUM_NODES", str(job.nodes)))
    yield from ((f"SLURM_{name}", "0") for name in ("PROCID", "NODEID", "LOCALID"))
    yield "SLURM_SUBMIT_DIR", os.getcwd()
    if "--ntasks-per-node" in job.given:
        yield "SLURM_NTASKS", str(job.nodes * job.tasks_per_node)
    for name in (name for name in (*ECHOED, "--job-name") if name in job.given):
        yield "SLURM_" + name[2:].replace("-", "_").upper(), job.given[name]
    if job.memory_option == "--mem" and allocation.memory_bytes:
        yield "SLURM_MEM_PER_NODE", str(allocation.memory_bytes // MIB)
    if allocation.gpus:
        yield "SLURM_GPUS_ON_NODE", str(allocation.gpus)
        yield "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(allocation.gpus)))


def after_srun(workload: Workload, inherited: Mapping[str, str]) -> Workload:
    """Gives one task of the step that srun starts. What the step does not ask for, it has of the job's."""
    options, command = _options(workload.command[1:])
    step = Resources.of(options)
    try:
        workload = _in_step(workload, step, workload.environment(inherited))
    except BadOption as error:  # it matters only if this step is the server
        workload = replace(workload, allocation=Allocation(by="Slurm"), unreadable=str(error))
    workload = replace(workload, is_job_step=True).started_through(command)
    if "--chdir" in step.given:
        workload = workload.in_folder(step.given["--chdir"])
    exported = step.given.get("--export", "")
    settings = re.findall(r"(?:^|,)(\w+)=([^,]*)", exported)
    workload = workload.with_variables({name: derived(value, exported) for name, value in settings})
    if exported and "ALL" not in exported.upper().split(","):
        workload = workload.without_following("srun --export")
    return in_pyxis(workload, step.given) if "--container-image" in step.given else workload


def _in_step(workload: Workload, step: Resources, env: Mapping[str, str]) -> Workload:
    job = workload.allocation or Allocation(by="Slurm")
    if not step.gpu_option and (per_task := env.get("SLURM_GPUS_PER_TASK")):
        step = Resources({**step.given, "--gpus-per-task": per_task})
    nodes = step.count("--nodes") or workload.nodes
    gpus = step.gpus(1, 1 if step.given.get("--ntasks") == "1" else nodes)
    allocation = Allocation(
        by="Slurm", gpus=_least(gpus, job.gpus), memory_bytes=_least(step.memory_bytes(gpus), job.memory_bytes)
    )
    if nodes > 1 and step.given.get("--ntasks") != "1":  # each task has its own. The first stands for all.
        workload = workload.without_following("srun's other tasks")
    types = step.gpu_types or workload.gpu_types
    return replace(workload, allocation=allocation, nodes=max(nodes, workload.nodes), gpu_types=types)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
