"""An adapter against the model that it is to be applied to."""

from collections.abc import Iterator

from doctor.facts.model import TensorGroup
from doctor.models.headers import FLOATS


def adapter_against_base(adapter: tuple[TensorGroup, ...], base: tuple[TensorGroup, ...]) -> Iterator[str]:
    """Yields how an adapter misfits its base. Loaders skip what matches nothing, and then serve the base model."""
    modules = {_module(group.name) for group in base}
    targets = {_module(group.name) for group in adapter if ".lora_A" in group.name}
    # Engines fuse some projections, so one match is enough. They stack experts, which then have other names.
    if base and targets and not targets & modules and "experts" not in targets:
        yield f"it adapts {', '.join(sorted(targets))}, and the base model has no such layer"
    elif misfit := next((group for group in adapter if _fits_nothing(group, base)), None):
        yield f"{misfit.name} is {list(misfit.shape)}, which fits no {_module(misfit.name)} of the base model"


def _module(name: str) -> str:
    path = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
    return path.rpartition(".")[2]


def _fits_nothing(half: TensorGroup, base: tuple[TensorGroup, ...]) -> bool:
    """Tells whether a LoRA half fits no plain matrix of the base. Either side may match, as Conv1D is transposed."""
    if len(half.shape) != 2 or not half.name.endswith((".lora_A.weight", ".lora_B.weight")) or not half.indices:
        return False
    side = half.shape[1] if ".lora_A" in half.name else half.shape[0]
    alike = [group for group in base if _module(group.name) == _module(half.name) and len(group.shape) > 1]
    are_plain = all(group.dtype in FLOATS and len(group.shape) == 2 for group in alike)
    return bool(alike) and are_plain and not any(side in group.shape for group in alike)
