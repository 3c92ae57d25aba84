"""The command that runs the doctor inside a deploy's image."""

import shlex

from doctor.facts import Request
from doctor.workloads.docker import run_options

# They would hide the doctor's report, or clash with the server that is running.
NOT_FOR_THE_DOCTOR = ("-d", "--detach", "--name", "-p", "--publish", "--restart", "--rm")


def doctor_inside(request: Request, before_start: str | None) -> str:
    """`before_start` is what the image's own entrypoint would have run first."""
    container = request.container
    assert request.launch and container
    options, _ = run_options(container.options)
    kept = [word for option in options if option.name not in NOT_FOR_THE_DOCTOR for word in option.words]
    check = ["check", "--engine", request.engine, "--", *request.launch.program, *request.launch.arguments]
    entry = ["/llmdoctor/bin/llmdoctor", container.image, *check]
    if before_start:
        entry = ["sh", container.image, "-c", f'{before_start}; exec /llmdoctor/bin/llmdoctor "$@"', "sh", *check]
    bundle = '-v "$PWD/llmdoctor-bundle:/llmdoctor:ro"'
    return f"{shlex.join([container.runtime, 'run', '--rm', *kept])} {bundle} --entrypoint {shlex.join(entry)}"
