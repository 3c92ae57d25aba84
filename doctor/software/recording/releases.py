"""Makes one release's record, with the observers that read an installed copy."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from doctor.engines.engine import Engine
from doctor.engines.records import Record, Records, library_with
from doctor.facts.base import MajorMinor
from doctor.software.installed.stack import torch_build
from doctor.software.installed.transformers_source import model_types
from doctor.software.recording.wheels import Unavailable, Wheel, fetch

TORCH_KERNELS = ("torch/lib/libtorch_cuda.so",)


def record_of(engine: Engine[Any, Any], records: Records, version: str, cache: Path) -> Record:
    installation = engine.installation
    kernels = _kernel_globs(installation.kernels)
    own = fetch(installation.distribution or engine.name, version, kernels, cache)
    found = engine.inspect(Path(own.folder, installation.module or engine.name), "")
    if not found.flags or not found.architectures:
        raise ValueError(f"The source of {engine.name} {version} is laid out in a way that `inspect` does not read.")
    wanted = {"torch": TORCH_KERNELS, "transformers": (), **dict.fromkeys(records.kernel_packages, kernels)}
    pins = own.pins(records.extras)
    pinned = dict(_published(pins, wanted, cache))
    binaries = {name: binary for wheel in (own, *pinned.values()) for name, binary in wheel.binaries.items()}
    transformers = pinned.get("transformers")
    return Record(
        engine=replace(found, choices={flag: values for flag, values in found.choices.items() if values}),
        pins={name: pins[name] for name in pinned},
        cuda=_cuda(pinned.get("torch"), (binary.cuda_major for binary in binaries.values())),
        libraries=tuple(library_with(name, binary.gpu_code) for name, binary in binaries.items() if binary.gpu_code),
        transformers_types=model_types(Path(transformers.folder, "transformers")) if transformers else (),
    )


def _kernel_globs(kernels: Mapping[str, Iterable[str]]) -> list[str]:
    return [f"{module}/{pattern}" for module, patterns in kernels.items() for pattern in patterns]


def _published(pins: dict[str, str], wanted: Mapping[str, Iterable[str]], cache: Path) -> Iterator[tuple[str, Wheel]]:
    for name in filter(wanted.__contains__, pins):
        try:
            yield name, fetch(name, pins[name], wanted[name], cache)
        except Unavailable:
            print(f"{name} {pins[name]} is not on the index, so the record holds nothing of it.")


def _cuda(torch: Wheel | None, linked_majors: Iterable[int | None]) -> MajorMinor | None:
    """Gives the newest CUDA that is needed. Kernels show only their runtime's major version, which may pass torch's."""
    build = torch_build(Path(torch.folder, "torch")) if torch else None
    of_torch = [build.cuda] if build and build.cuda else []
    return max([*of_torch, *((major, 0) for major in linked_majors if major)], default=None)
