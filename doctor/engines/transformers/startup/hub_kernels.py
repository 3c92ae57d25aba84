"""Lets transformers choose its kernels from the Hub, and looks each up as the real load would. None is imported."""

from __future__ import annotations

import functools
import os
from typing import Any, NoReturn

from kernels_probe.simulation import journal
from kernels_probe.simulation.journal import progress

from . import names


def patch(offline_cache: str | None) -> None:
    """Intercepts the fetching of kernels. `offline_cache` is the deploy's own cache, if that is all it has."""
    if offline_cache:
        os.environ["KERNELS_CACHE"] = offline_cache
    names.USE_KERNELS.wrap(functools.partial(_use_kernels, bool(offline_cache)))


def _use_kernels(is_offline: bool, real: Any, model: Any, use_kernels: bool, *args: Any, **kwargs: Any) -> Any:
    if use_kernels and names.KERNELS_ARE_AVAILABLE.get()():
        names.FETCH_KERNEL.replace(functools.partial(_look_up, is_offline))
    return real(model, use_kernels, *args, **kwargs)


def _look_up(is_offline: bool, repository: str, *, revision: str | None, version: int | None, **_: Any) -> NoReturn:
    if is_offline:
        try:
            names.FIND_KERNEL.get()(repository, revision=revision, version=version, check_arch=False)
        except ValueError as error:  # the dry run is offline too, so this is the deploy's own error
            progress.certain_errors.append(error)
            raise
    journal.gap("The kernels that transformers takes from the Hub for a GPU were not fetched or run.")
    raise FileNotFoundError(repository)  # on which transformers keeps its own code
