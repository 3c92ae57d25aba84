"""Where a script sets what a fix may change, and how a script says it."""

from collections.abc import Sequence

from doctor.facts.source import Edit, Source, Topic
from doctor.workloads.command.docker import RUNTIMES
from doctor.workloads.command.programs import Program
from doctor.workloads.command.slurm import GPU_OPTIONS, MEMORY_OPTIONS, Directive, Resources

GPU_VALUES = {"--gres": "gpu:{type}{count}", "--tres-per-task": "gres/gpu:{type}{count}"}
DOCKER_EDITS: dict[Topic, tuple[tuple[str, ...], str]] = {
    "gpus": (("--gpus",), "Give the container `--gpus {count}`."),
    "memory": (("--memory",), "Give the container `--memory {gib}g`."),
    "shm": (("--shm-size",), "Give the container `--shm-size {gib}g` or `--ipc host`."),
}


def edits_of(server: Program, file: str, directives: Sequence[Directive]) -> dict[Topic, Edit]:
    edits: dict[Topic, Edit] = {"command": Edit(server.source_map.source)}
    edits |= _of_job(file, directives) if directives else {}
    edits |= _of_step(server, has_job=bool(directives)) if server.workload.is_job_step else {}
    container, flags = server.workload.container, server.source_map.flags
    if container and container.runtime in RUNTIMES:
        for topic, (names, how) in DOCKER_EDITS.items():
            edits[topic] = Edit(next((flags[name] for name in names if name in flags), server.source_map.source), how)
    return edits


def _of_job(file: str, directives: Sequence[Directive]) -> dict[Topic, Edit]:
    job = Resources.of(each.option for each in directives)
    lines = {each.option.name: Source(file, each.line) for each in directives}
    last = Source(file, directives[-1].line)
    name = job.gpu_option or "--gres"
    is_multiplied = name == "--gpus" and job.nodes > 1  # that count is for all the nodes together
    wanted = _gpu_setting("--gpus-per-node" if is_multiplied else name, job.gpu_type)
    instead = "" if job.memory_option in (None, "--mem") else f", in place of {job.memory_option}"
    return {
        "gpus": Edit(lines.get(name, last), f"Reserve them with `#SBATCH {wanted}`."),
        "cards": Edit(lines.get(name if job.gpu_type else "--constraint", last)),
        "memory": Edit(lines.get(job.memory_option or "", last), f"Reserve it with `#SBATCH --mem={{gib}}G`{instead}."),
    }


def _of_step(server: Program, has_job: bool) -> dict[Topic, Edit]:
    """Gives the edits of srun's own options, which set what a step asks for."""
    typed = {word.partition("=")[0] for word in server.workload.prefix}
    typed |= {"--gpus"} if any(word.startswith("-G") for word in typed) else set()
    too = " The job must have as much." if has_job else ""
    edits: dict[Topic, Edit] = {}
    if name := next((name for name in GPU_OPTIONS if name in typed), None):
        source = server.source_map.flags.get(name, server.source_map.source)
        edits["gpus"] = Edit(source, f"Give srun `{_gpu_setting(name, '')}`.{too}")
    if name := next((name for name in MEMORY_OPTIONS if name in typed), None):
        edits["memory"] = Edit(
            server.source_map.flags.get(name, server.source_map.source), f"Give srun `--mem={{gib}}G`.{too}"
        )
    return edits


def _gpu_setting(option: str, gpu_type: str) -> str:
    value = GPU_VALUES.get(option, "{type}{count}")
    return f"{option}={value}".replace("{type}", f"{gpu_type}:" if gpu_type else "")


def flags_of(server: Program) -> dict[str, Source]:
    flags = (str(word.partition("=")[0]) for word in server.workload.command if word.startswith("-"))
    return {flag: server.source_map.flags.get(flag, server.source_map.source) for flag in flags}


def variables_of(server: Program) -> dict[str, Edit]:
    source_map = server.source_map
    names = (str(name) for name, value in server.workload.env.items() if value is not None)
    return {
        name: Edit(source_map.variables.get(name, source_map.source), "The script sets {name} on this line.")
        for name in names
    }
