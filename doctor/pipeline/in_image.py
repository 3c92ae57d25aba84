"""A deploy whose software lies in an image, while its machine and its way to the Hub are this host's."""

import dataclasses
import os
from pathlib import PurePosixPath

from doctor.facts import Request
from doctor.facts.machine import Machine
from doctor.facts.model import AccessProblem, Model
from doctor.facts.stack import Image
from doctor.hub_settings import hub_settings
from doctor.pipeline.memo import Memo
from doctor.progress import Progress
from doctor.small_files import text_of
from doctor.software.image.opening import open_image
from doctor.target import Target
from doctor.workloads.command.docker import on_host

NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")


def image_of(
    request: Request, named: Machine | None, host: Target, progress: Progress, memo: Memo
) -> tuple[Image, Target | None]:
    """Gives what is known of the image and, if it was read, the target as the launch command finds it."""
    if request.unseen_image:
        return request.unseen_image, None
    reference, arch = str(request.image), named.cpu.arch if named else host.platform.arch
    image, inside = memo.once(
        (reference, arch), lambda: open_image(reference, arch, host.env, request.timeout, progress)
    )
    if inside is None:
        return image, None
    has_nvidia = (
        any(gpu.vendor == "nvidia" for gpu in named.gpus) if named else any(map(os.path.exists, NVIDIA_DEVICES))
    )
    inside = dataclasses.replace(
        inside, runs_ldconfig=has_nvidia and bool(not request.container or request.container.gpus)
    )
    return image, _as_launched(inside, request, host)


def _as_launched(inside: Target, request: Request, host: Target) -> Target:
    launch = request.launch
    if launch is None:
        return inside
    changes = dict(launch.env)
    for name in () if launch.container else ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
        # A plain command's `PATH=/opt/bin:$PATH` was filled in from the host, and means the image's.
        if (value := changes.get(name)) and host.env.get(name) and value != host.env[name]:
            changes[name] = value.replace(host.env[name], inside.env.get(name, ""))
    if launch.container and launch.activate and "PATH" in changes:
        changes["PATH"] = f"{changes['PATH']}:{inside.env['PATH']}"
    has_folder = launch.folder and (launch.container or os.path.isdir(inside.file(launch.folder)))
    folder = inside.absolute(launch.folder) if launch.folder and has_folder else inside.folder
    return dataclasses.replace(inside.with_variables(changes), folder=folder)


def found_in_image(model_id: str, request: Request, inside: Target) -> str | Model | None:
    """Gives where the doctor can read a model that the image holds, or the Model for one that the container lacks."""
    container, launch = request.container, request.launch
    is_in_command = launch is not None and not launch.model and bool(launch.arguments or launch.env)
    if os.path.exists(model_id) and not is_in_command:  # the caller's own --model-id
        return None
    path = inside.absolute(inside.expand_user(model_id))
    for mount in container.volumes if container else ():
        outside = on_host(mount, container) if container else None
        if PurePosixPath(path).is_relative_to(mount) or (outside and PurePosixPath(model_id).is_relative_to(outside)):
            return None
    if os.path.exists(inside.file(path)):
        return str(inside.file(path))
    if not model_id.startswith("/"):
        return _in_its_hub_cache(model_id, request, inside)
    if container and launch and is_in_command and any(model_id in word for word in launch.arguments):
        detail = f"The image has no {model_id}, and nothing is mounted there."
        return Model(id=model_id, access=AccessProblem("no-path", model_id, detail))
    return None


def _in_its_hub_cache(repo: str, request: Request, inside: Target) -> str | None:
    """Finds weights that were downloaded while the image was built."""
    folder, revision = hub_settings(inside).cache / f"models--{repo.replace('/', '--')}", request.revision or "main"
    commit = text_of(folder / "refs" / revision) or revision
    snapshot = folder / "snapshots" / commit
    has_weights = commit.isalnum() and any(any(snapshot.glob(each)) for each in ("*.safetensors", "*.bin", "*.gguf"))
    return str(snapshot) if has_weights else None
