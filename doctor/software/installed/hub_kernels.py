"""Compiled kernels that Hugging Face's `kernels` package has fetched, which lie outside any package."""

import os
from collections.abc import Iterator

from doctor.facts.stack import KernelCache, Stack
from doctor.hub_settings import hub_settings
from doctor.target import Target

PREFIX = "hub-"


def hub_kernels(stack: Stack, target: Target) -> Iterator[tuple[str, str]]:
    """Gives a name and a path for each that was built for this torch, in the cache that is set aside for them."""
    cache, torch = target.env.get("HF_KERNELS_CACHE"), stack.torch
    if not (cache and torch and torch.cuda):
        return
    major_minor = "".join(torch.version.split(".")[:2])
    variant = f"torch{major_minor}-*-cu{torch.cuda[0]}{torch.cuda[1]}-{target.platform.arch}-linux"
    for path in target.glob(cache, f"models--*/snapshots/*/build/{variant}/*/*.so"):
        module, file = os.path.basename(os.path.dirname(path)), os.path.basename(path)
        yield f"{PREFIX}{module}/{file}", path


def kernel_cache(target: Target) -> KernelCache:
    """Lists the versions that `kernels` can resolve without the Hub."""
    named = target.env.get("KERNELS_CACHE")
    folder = target.file(target.absolute(named)) if named else hub_settings(target).cache
    refs = sorted(folder.glob("kernels--*/refs/v*")) if os.access(folder, os.R_OK | os.X_OK) else []
    repositories = (ref.parent.parent.name.removeprefix("kernels--").replace("--", "/") for ref in refs)
    return KernelCache(str(folder), tuple(f"{name}@{ref.name}" for name, ref in zip(repositories, refs, strict=True)))
