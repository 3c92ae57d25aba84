"""Lays out the files that a dry run's child needs."""

import contextlib
import os
from pathlib import Path

from doctor.engines.engine import Startup
from doctor.facts import Facts
from doctor.models.locations import Locations
from doctor.models.source import AccessError, ModelSource
from doctor.models.staging import StagedHubCache, write_sparse_gguf
from doctor.runners.mounts import checkpoints_of
from doctor.target import Target


def stage_hub_files(facts: Facts, startup: Startup, target: Target, scratch: Path) -> Path:
    """Gives a Hub cache that holds what the engine will look for. Raises AccessError or OSError."""
    request = facts.request
    with contextlib.closing(Locations(target)) as locations:
        stage = StagedHubCache(locations.hub(), scratch / "hub")
        for part in checkpoints_of(facts):
            if part.source == "hub" and part.format != "gguf":
                revisions = (request.revision, part.download.revision if part.download else None)
                stage.add(part.id, part.commit, filter(None, revisions))
        for repo in filter(None, map(request.options.get, startup.repository_options)):
            if not locations.is_path(repo):
                with contextlib.suppress(AccessError):  # the engine will miss it, and the run cannot tell
                    stage.add(repo, None, has_weights=False)
        stage.link_the_rest()
    return stage.cache


def stage_gguf(facts: Facts, target: Target, scratch: Path) -> list[str]:
    """Gives header-only copies of the model's GGUF files, in their order. Raises AccessError or OSError."""
    part = facts.model.checkpoint if facts.model else None
    if part is None or part.format != "gguf":
        return []
    with contextlib.closing(Locations(target)) as locations:
        is_remote = part.source == "hub"
        source = (
            locations.hub().open(part.id, part.commit) if is_remote else ModelSource(part.id, Path(part.folder or ""))
        )
        copies = {name: scratch / "gguf" / os.path.basename(name) for name in part.weight_files}
        for name, copy in copies.items():
            write_sparse_gguf(source, name, copy)
    return [str(copy) for copy in copies.values()]
