"""A container's command against the entrypoint of its engine's own image."""

import re
from collections.abc import Iterator

from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import refusal
from doctor.facts import Finding, Request
from doctor.facts.gpu_request import last_value

# How each form replaces an entrypoint.
REPLACE = {
    "kubernetes": "move the command from `args` to `command`",
    "compose": "move the command from `command` to `entrypoint`",
}
REPLACE_BY_OPTION = "put `--entrypoint env` before the image"


def keeps_entrypoint_of(images: str, request: Request) -> bool:
    """Tells whether such an image's entrypoint runs unseen. With --image, it is already part of the command."""
    container = request.container
    return bool(container and container.keeps_entrypoint and not request.image and re.search(images, container.image))


def entrypoint_objections(deploy: AnyDeploy) -> Iterator[Finding]:
    request, line = deploy.request, deploy.command_line
    launch, container = request.launch, request.container
    if not (launch and container):
        return
    if entrypoint := last_value("--entrypoint", container.options):  # it is kept there only if it is several words
        yield refusal(
            "engine.flags",
            "entrypoint-is-one-word",
            f"The container cannot start: it has no program called {entrypoint!r}",
            "An entrypoint is the name of one program, and is not split at its spaces.",
            fix=f"Make `{entrypoint.split()[0]}` the entrypoint, and put the other words before the arguments.",
            basis="observed",
        )
    elif launch.program and keeps_entrypoint_of(line.serving_images, request):
        replace = REPLACE.get(request.definition.form if request.definition else "", REPLACE_BY_OPTION)
        yield refusal(
            "engine.flags",
            "entrypoint-takes-arguments",
            f"The image's entrypoint already starts {request.engine}, which will get the whole command as arguments",
            f"The command is appended to the entrypoint of {container.image}, and does not replace it.",
            fix=f"Give only what follows `{' '.join(launch.program)}`, or {replace}.",
        )
    elif not launch.program and keeps_entrypoint_of(line.bare_images, request):
        yield refusal(
            "engine.flags",
            "image-needs-command",
            f"The image's entrypoint does not start {request.engine}, and the container names no program",
            fix=f"Put `{line.command}` before the arguments.",
        )
