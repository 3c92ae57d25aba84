"""Drives `from_pretrained` in a dry run. It is loaded by path in the target interpreter, without the doctor."""

from __future__ import annotations

from kernels_probe.simulation.driver import Launch

from . import names

PACKAGE = names.PACKAGE


def variables(scratch: str) -> dict[str, str]:
    return {
        "HF_DEACTIVATE_ASYNC_LOAD": "1",  # so that the peak of memory does not depend on timing
        "HF_ENABLE_PARALLEL_LOADING": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def load() -> None:
    from . import meta_load, stand_ins

    stand_ins.patch()
    meta_load.patch()


def start(launch: Launch) -> None:
    from . import hub_kernels, meta_load

    assert launch.load is not None
    hub_kernels.patch(launch.load.get("offline_kernel_cache"))
    meta_load.run({**launch.load, "folder": launch.load["model"]})
