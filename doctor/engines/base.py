"""What every engine provides, and the decisions that they all make alike."""

from abc import ABC, abstractmethod

from doctor.facts import Device, Gpu, Machine, Model, Plan, Request, Shape, Stack

VENDORS: dict[Device, str] = {"cuda": "nvidia", "rocm": "amd", "mps": "apple"}
# vLLM refuses float16 for these (config/model.py, 0.11.0 and 0.35.0): their activations pass its largest value.
FLOAT16_UNSAFE = ("gemma2", "gemma3", "gemma3_text", "shieldgemma2", "glm4", "plamo2")


class Engine(ABC):
    name: str
    module: str  # whose presence shows that an interpreter has this engine

    @abstractmethod
    def resolve(self, request: Request, machine: Machine, stack: Stack, model: Model | None) -> Plan:
        """Pure, so that a replay, a what-if and the search for a fix are all just another call."""


def choose_device(request: Request, machine: Machine, stack: Stack) -> Device:
    """A GPU that is present but unusable is still chosen: quietly judging a CPU deploy instead would pass it."""
    if request.device in ("cpu", "mps"):
        return "cpu" if request.device == "cpu" else "mps"
    vendors = {gpu.vendor for gpu in machine.gpus}
    if stack.torch and stack.torch.hip and "amd" in vendors:
        return "rocm"
    if "nvidia" in vendors or machine.nvidia.suggests_a_gpu:
        return "cuda"
    if any(gpu.vendor == "amd" and not gpu.unified for gpu in machine.gpus):
        return "rocm"
    if request.device == "cuda":
        return "rocm" if stack.torch and stack.torch.hip else "cuda"
    return "mps" if "apple" in vendors else "cpu"


def usable_gpus(device: Device, machine: Machine) -> tuple[Gpu, ...]:
    return machine.visible_gpus(VENDORS[device]) if device in VENDORS else ()


def scaled_context(shape: Shape) -> int | None:
    """Some configs state the length before RoPE scaling and others after it."""
    if shape.context is None or shape.rope_type in ("llama3", "longrope", "su") or "gemma3" in shape.model_type:
        return shape.context
    return max(shape.context, int((shape.rope_original_context or shape.context) * shape.rope_factor))
