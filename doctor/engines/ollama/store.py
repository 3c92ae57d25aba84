"""The store that a deploy's server would read its models from. It is only ever read."""

import os
from collections.abc import Iterator
from pathlib import Path

from doctor.engines.ollama.manifests import Name
from doctor.engines.ollama.options import Options
from doctor.facts.request import Launch, Request
from doctor.target import Target
from doctor.workloads.command.docker import on_host

IN_HOME = ".ollama/models"
OF_THE_SERVICE = f"/usr/share/ollama/{IN_HOME}"  # scripts/install.sh makes that user


def stores(request: Request, options: Options, target: Target) -> Iterator[Path]:
    """Yields the stores to search. A typed server has its user's, and a client or a unit may use the service's."""
    launch = request.launch or Launch()
    if launch.container or request.image:
        inside = options.store or f"{launch.env.get('HOME') or '/root'}/{IN_HOME}"
        if mounted := launch.container and on_host(inside, launch.container):
            yield Path(mounted)
        elif target.image:
            yield target.image.file(inside)
    if launch.container:
        return
    if options.store:
        yield Path(launch.folder or "", options.store)
        return
    yield Path(target.expand_user(f"~/{IN_HOME}"))
    if request.definition or not request.launch or options.subcommand != "serve":
        yield Path(OF_THE_SERVICE)


def manifest_in(store: Path, name: Name) -> Path | None:
    """Finds a model's manifest, matching each part of its name in any case, as Ollama does."""
    path = store / "manifests"
    for part in name.parts:
        alike = [each for each in _listed(path) if each.lower() == part.lower()]
        if not alike:
            return None
        path /= part if part in alike else alike[0]
    return path if os.path.isfile(path) else None


def is_forbidden(store: Path) -> bool:
    """Tells whether this user may not read a store, as is often so of the service's."""
    try:
        os.listdir(store / "manifests")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def names_in(store: Path) -> list[str]:
    found = (path.relative_to(store / "manifests").parts for path in store.glob("manifests/*/*/*/*"))
    return sorted(str(Name("https", *parts)) for parts in found)


def _listed(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
