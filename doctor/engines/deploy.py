"""A request beside the facts, and the decisions that all engines make alike."""

from dataclasses import dataclass
from typing import Any

from doctor.facts import Device, Gpu, InstalledEngine, Level, Machine, Model, Request, Shape, Stack
from doctor.launch.spelling import flag_for

VENDORS: dict[Device, str] = {"cuda": "nvidia", "rocm": "amd", "mps": "apple"}
AMPERE = (8, 0)
# vLLM refuses float16 for these (config/model.py, 0.11.0 and 0.35.0): their activations pass its largest value.
FLOAT16_UNSAFE = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4", "plamo2")


@dataclass(frozen=True)
class Deploy:
    request: Request
    machine: Machine
    stack: Stack
    model: Model | None
    version: tuple[int, ...]  # of the engine, or the newest that the tables know when it cannot be told

    @property
    def shape(self) -> Shape | None:
        return self.model.shape if self.model else None

    @property
    def installed(self) -> InstalledEngine:
        return self.stack.engines.get(self.request.engine, InstalledEngine())

    def is_known_from(self, version: tuple[int, ...]) -> bool:
        """For what a release took away, which must not fail a deploy whose version is only assumed."""
        return self.version >= version and bool(self.request.engine_version or self.installed.version)

    @property
    def stored_method(self) -> str | None:
        return self.model.quantization.method if self.model and self.model.quantization else None

    def option(self, name: str, default: Any = None) -> Any:
        return self.request.options.get(name, default)

    def flag(self, setting: str) -> str:
        return flag_for(self.request, setting)

    def env(self, name: str) -> str:
        changes = self.request.launch.env if self.request.launch else {}
        return changes.get(name, self.stack.env.get(name)) or ""

    def is_on(self, variable: str, default: bool = False) -> bool:
        return self.env(variable).lower() in ("1", "true") if self.env(variable) else default

    def companions(self, role: str) -> list[Model]:
        seen = self.model.companions if self.model else {}
        return [seen[each.id] for each in self.request.companions if each.role == role and each.id in seen]

    def device(self, serves_on_cpu: bool = True) -> Device:
        """A GPU that is present but unusable is still chosen: quietly judging a CPU deploy instead would pass it."""
        asked, hip = self.request.device, self.stack.torch and self.stack.torch.hip
        if asked in ("cpu", "mps"):
            return "cpu" if asked == "cpu" else "mps"
        vendors = {gpu.vendor for gpu in self.machine.gpus}
        if hip and "amd" in vendors:
            return "rocm"
        if "nvidia" in vendors or self.machine.nvidia.suggests_a_gpu:
            return "cuda"
        if any(gpu.vendor == "amd" and not gpu.unified for gpu in self.machine.gpus):
            return "rocm"
        if asked == "cuda" or not serves_on_cpu:
            return "rocm" if hip else "cuda"
        return "mps" if "apple" in vendors else "cpu"

    def gpus(self, device: Device) -> tuple[Gpu, ...]:
        return self.machine.visible_gpus(VENDORS[device]) if device in VENDORS else ()


def weakest(gpus: tuple[Gpu, ...]) -> Level:
    """Where no GPU has a compute capability, no rule about an old one applies."""
    return min((gpu.capability for gpu in gpus if gpu.capability), default=(9, 0))


def scaled_context(shape: Shape) -> int | None:
    """Some configs state the length before RoPE scaling and others after it."""
    if shape.context is None or shape.rope_type in ("llama3", "longrope", "su") or "gemma3" in shape.model_type:
        return shape.context
    return max(shape.context, int((shape.rope_original_context or shape.context) * shape.rope_factor))
