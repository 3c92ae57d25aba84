"""Makes one release's record, with the observers that read an installed copy."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from doctor.engines.engine import Engine
from doctor.engines.records import Record, Records, library_with
from doctor.facts.base import MajorMinor
from doctor.software.installed import transformers_source
from doctor.software.installed.stack import torch_build
from doctor.software.recording.wheels import Unavailable, Wheel, fetch

TORCH_KERNELS = ("torch/lib/libtorch_cuda.so",)


def record_of(engine: Engine[Any, Any], records: Records, version: str, cache: Path) -> Record:
    installation = engine.installation
    kernels = [f"{module}/{pattern}" for module, patterns in installation.kernels.items() for pattern in patterns]
    own = fetch(installation.distribution or engine.name, version, kernels, cache)
    found = engine.inspect(Path(own.folder, installation.module or engine.name), "")
    if not found.flags or not found.architectures:
        raise ValueError(f"The source of {engine.name} {version} is laid out in a way that `inspect` does not read.")
    wanted = {"torch": TORCH_KERNELS, "transformers": (), **dict.fromkeys(records.kernel_packages, kernels)}
    pins = {name: pin for name, pin in own.pins(records.extras).items() if name in wanted}
    pinned = {name: wheel for name, pin in pins.items() if (wheel := _if_published(name, pin, wanted[name], cache))}
    binaries = {name: binary for wheel in (own, *pinned.values()) for name, binary in wheel.binaries.items()}
    transformers = pinned.get("transformers")
    return Record(
        engine=replace(found, choices={flag: values for flag, values in found.choices.items() if values}),
        pins={name: pins[name] for name in pinned},
        cuda=_cuda(pinned.get("torch"), (binary.cuda_major for binary in binaries.values())),
        libraries=tuple(library_with(name, binary.gpu_code) for name, binary in binaries.items() if binary.gpu_code),
        transformers_types=(
            transformers_source.model_types(Path(transformers.folder, "transformers")) if transformers else ()
        ),
    )


def _if_published(name: str, version: str, binaries: Iterable[str], cache: Path) -> Wheel | None:
    try:
        return fetch(name, version, binaries, cache)
    except Unavailable:
        print(f"{name} {version} is not on the index, so the record holds nothing of it.")
        return None


def _cuda(torch: Wheel | None, linked_majors: Iterable[int | None]) -> MajorMinor | None:
    """Kernels show only the major version of their runtime, which may be newer than torch's."""
    build = torch_build(Path(torch.folder, "torch")) if torch else None
    of_torch = [build.cuda] if build and build.cuda else []
    return max([*of_torch, *((major, 0) for major in linked_majors if major)], default=None)
