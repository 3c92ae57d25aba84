"""What a container of the deploy's image is given from the host: the files that the deploy names, and its GPUs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from doctor.facts import Facts
from doctor.facts.model import Checkpoint
from doctor.hub_settings import hub_settings
from doctor.small_files import text_of
from doctor.target import Target
from doctor.workloads.command.docker import on_host

HUB_ACCESS = ("HF_ENDPOINT", "HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT")
PROXIES = ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY")
CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
PATH_LISTS = ("PYTHONPATH", "LD_LIBRARY_PATH")


class Mount(NamedTuple):
    outside: str
    inside: str
    is_writable: bool = False

    @classmethod
    def in_place(cls, path: str | Path, is_writable: bool = False) -> "Mount":
        """Mounts a path at the same place inside, so that a job means the same on both sides."""
        return cls(os.path.realpath(path), os.path.abspath(path), is_writable)


def deploy_mounts(facts: Facts, target: Target) -> Iterator[Mount]:
    """Yields the read-only mounts that the deploy needs. Of a container's volumes, that is what its command names."""
    folders = (Mount.in_place(part.folder) for part in checkpoints_of(facts) if part.source == "folder" and part.folder)
    for mount in (*folders, *_named_in_command(facts, target.software)):
        yield mount
        yield from _behind_links(mount)
    if uses_hosts_hub(facts):
        cache = hub_settings(target).cache
        cache.mkdir(parents=True, exist_ok=True)
        yield Mount.in_place(cache)
        given = hub_variables(facts, target)
        yield from (Mount.in_place(given[name]) for name in CERTIFICATES if name in given)


def uses_hosts_hub(facts: Facts) -> bool:
    return any(part.source in ("hub", "cache") for part in checkpoints_of(facts))


def hub_variables(facts: Facts, target: Target) -> dict[str, str]:
    """Gives the Hub's variables. Only a plain command gets the caller's token, proxy and certificates."""
    if not uses_hosts_hub(facts):
        return {}
    settings = hub_settings(target)
    cache = dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), str(settings.cache))
    if facts.request.container or facts.request.definition or "HF_ENDPOINT" in target.software.env:
        return cache
    saved = {"HF_TOKEN": token} if settings.sends_token and (token := text_of(settings.token_file)) else {}
    trusted = {name: os.path.abspath(path) for name in CERTIFICATES if os.path.exists(path := target.env.get(name, ""))}
    return cache | saved | trusted | {name: target.env[name] for name in (*HUB_ACCESS, *PROXIES) if name in target.env}


def device_options(facts: Facts, is_podman: bool) -> Iterator[str]:
    container, device = facts.request.container, facts.plan.device
    if container and container.memory_bytes:
        yield f"--memory={container.memory_bytes}"
    yield f"--shm-size={container.shm_bytes}" if container and container.shm_bytes else "--ipc=host"
    if device == "cuda":
        yield "--device=nvidia.com/gpu=all" if is_podman else "--gpus=all"
    elif device == "rocm":
        yield from ("--device=/dev/kfd", "--device=/dev/dri", f"--group-add={'keep-groups' if is_podman else 'video'}")


def device_variables(facts: Facts) -> dict[str, str]:
    """Gives the mask that picks the deploy's GPUs, in the plan's order, since the container gets them all."""
    if facts.plan.device == "rocm":
        return {"HIP_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in facts.machine.visible_gpus("amd"))}
    gpus = facts.machine.visible_gpus("nvidia") if facts.plan.device == "cuda" else ()
    mask = ",".join(str(gpu.uuid if gpu.mig == "instance" else gpu.index) for gpu in gpus)
    return {"CUDA_VISIBLE_DEVICES": mask, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus else {}


def checkpoints_of(facts: Facts) -> list[Checkpoint]:
    models = (facts.model, *facts.model.companions.values()) if facts.model else ()
    return [part for model in models for part in model.parts]


def _named_in_command(facts: Facts, image: Target) -> Iterator[Mount]:
    launch, container = facts.request.launch, facts.request.container
    words = [word.rpartition("=")[2] for word in launch.arguments] if launch else [facts.request.model_id or ""]
    listed = [entry for name in PATH_LISTS for entry in image.env.get(name, "").split(":")] if container else []
    for word in filter(None, (*words, *listed)):
        inside = image.absolute(word)
        if container:
            outside = on_host(inside, container)
        else:
            here = os.path.join((launch and launch.folder) or "", word)
            outside = None if os.path.exists(image.file(inside)) else here
        if outside and (os.path.isfile(outside) or os.path.isdir(outside)):
            yield Mount(os.path.realpath(outside), inside)


def _behind_links(mount: Mount) -> Iterator[Mount]:
    """Yields the targets of the links that lead out of a folder, as those of a snapshot in the Hub's cache do."""
    for entry in os.scandir(mount.outside) if os.path.isdir(mount.outside) else ():
        if entry.is_symlink() and os.path.exists(entry.path):
            inside = os.path.normpath(os.path.join(mount.inside, os.readlink(entry.path)))
            if not inside.startswith(f"{mount.inside}/"):
                yield Mount(os.path.realpath(entry.path), inside)
