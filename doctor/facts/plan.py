"""What the engine will really do with a request, stated so that no check needs to know which engine it is."""

from typing import Any, Literal

from doctor.facts.base import Fact, MajorMinor
from doctor.facts.cluster import Topology
from doctor.facts.finding import Finding
from doctor.facts.machine import Gpu
from doctor.facts.model import Scheme
from doctor.facts.stack import RecordUsed, Requirement

Device = Literal["cuda", "rocm", "mps", "cpu"]
FileKind = Literal["tokenizer", "weights"]
BITSANDBYTES_METHODS = ("nf4", "fp4", "int8")


class Limits(Fact, frozen=True, kw_only=True):
    """Where a kernel runs. An empty value sets no limit."""

    devices: tuple[Device, ...] = ()
    min_capability: MajorMinor | None = None
    generations: tuple[int, ...] = ()  # the major numbers of the only compute capabilities that it is written for
    needs_latents: bool = False
    dtypes: tuple[str, ...] = ()
    max_head_dim: int | None = None
    head_dims: tuple[int, ...] = ()


class Attention(Fact, frozen=True):
    name: str
    limits: Limits = Limits()
    is_guess: bool = False  # it was not asked for, and the engine was not asked


class Quantization(Fact, frozen=True, kw_only=True):
    method: str
    at_load: bool = False  # made from 16-bit weights while loading, rather than stored
    double_quant: bool = False
    dequantized_because: str | None = None  # the engine will expand it to 16 bits
    limits: Limits = Limits()
    schemes: tuple[Scheme, ...] = ()  # those that the checkpoint is stored in

    @property
    def label(self) -> str:
        """Names the schemes too, where the method's name does not show them."""
        if all(scheme.weights in self.method for scheme in self.schemes):
            return self.method
        everywhere = {scheme.weights for scheme in self.schemes if not scheme.of_experts}
        names = (scheme.weights if scheme.weights in everywhere else scheme.label for scheme in self.schemes)
        return f"{self.method} ({', '.join(dict.fromkeys(names))})"


class Compiles(Fact, frozen=True):
    """Triton kernels that are built when the server starts."""

    what: str
    certain: bool = True


class BitsandbytesLibrary(Fact, frozen=True):
    """The native library that bitsandbytes will try to load."""

    file: str
    chosen_by: Literal["torch", "nearest", "override", "invalid-override", "no-gpu"]
    override: str | None = None  # VARIABLE=value


class CpuBaseline(Fact, frozen=True, kw_only=True):
    """CPU features that a package is known to need."""

    subject: str
    flags: tuple[str, ...]
    source: str
    fix: str


class MemoryBudget(Fact, frozen=True, kw_only=True, rename={"reclaimable_bytes": "yielding_bytes"}):
    """One device's memory under this plan."""

    device: str  # a label for people
    gpu: str | None = None  # the GPU's id; None for RAM
    weights_bytes: int
    kv_bytes_per_token: int
    kv_bytes: int
    overhead_bytes: int
    uncertainty_bytes: int  # the estimate's own error, either way
    available_bytes: int
    kv_capacity_bytes: int
    max_context: int
    overhead_parts: dict[str, int] = {}
    reclaimable_bytes: int = 0  # what the engine can do without, at the cost in Plan.when_short
    held_bytes: int | None = None  # what it keeps from other servers, where its cache fills more than it needs
    may_save_bytes: int = 0  # how far the plan's doubts can lower the need
    may_add_bytes: int | None = 0  # and raise it; None where nothing bounds them

    @property
    def needed_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.overhead_bytes

    @property
    def spare_bytes(self) -> int:
        return self.kv_capacity_bytes - self.kv_bytes

    @property
    def lowest_bytes(self) -> int:
        """Gives the least with which the engine could start, if every doubt turns out well."""
        return self.needed_bytes - self.uncertainty_bytes - self.may_save_bytes - self.reclaimable_bytes

    @property
    def highest_bytes(self) -> int | None:
        return None if self.may_add_bytes is None else self.needed_bytes + self.uncertainty_bytes + self.may_add_bytes

    @property
    def surely_fits(self) -> bool:
        return self.may_add_bytes is not None and self.spare_bytes >= self.uncertainty_bytes + self.may_add_bytes

    @property
    def cannot_fit(self) -> bool:
        return self.spare_bytes + self.needed_bytes < self.lowest_bytes


class Plan(Fact, frozen=True, kw_only=True, rename={"topology": "spread"}):
    engine: str
    engine_version: str | None = None
    assumed_version: str | None = None  # the release whose rules apply, where none is known
    engine_installed: bool = False
    record: RecordUsed | None = None  # what was judged in place of an installed engine
    rules_are_current: bool = True  # False for a release newer than the written rules, which then only warn
    uses_torch: bool = True
    device: Device
    chooses_cpu: bool = False  # by the engine's own flags, rather than for want of a GPU
    gpus: tuple[Gpu, ...] = ()  # those of `gpus_needed` that a process can see
    gpus_needed: int = 0
    tensor_parallel: int = 1
    attention_parallel: int = 1  # the GPUs that share a layer's heads
    expert_parallel: int = 1  # and those that share its experts
    spans_machines: bool = False
    topology: Topology | None = None  # None for an engine that serves from one machine only
    uses_nccl: bool = False  # a process for each GPU, and shared memory between them
    least_shm_bytes: int = 0  # what the engine itself insists on finding free in /dev/shm
    cuda_runtime: MajorMinor | None = None
    dtype: str
    computes_in_dtype: bool = True  # False where each tensor keeps its own type, and `dtype` is "mixed"
    emulates_bfloat16: bool = False  # rather than refusing a GPU that has no hardware for it
    float16_unsafe: bool = False
    quantization: Quantization | None = None
    attention: Attention | None = None
    kv_cache_dtype: str | None = None  # where it differs from `dtype`
    compiles: Compiles | None = None
    max_total_tokens: int = 0
    max_input_tokens: int = 0
    batch_size: int = 1
    context_limit: int | None = None
    context_enforced: bool = False  # a longer sequence is refused or crashes, rather than degrading
    requirements: tuple[Requirement, ...] = ()
    unread_files: tuple[FileKind, ...] = ()  # the checkpoint's own, for which the engine is given others
    bitsandbytes: BitsandbytesLibrary | None = None
    libraries: tuple[str, ...] = ()  # the names of those that will be loaded
    launched: tuple[str, ...] = ()  # those of them whose GPU kernels will run
    cpu_baselines: tuple[CpuBaseline, ...] = ()
    memory: tuple[MemoryBudget, ...] = ()  # one for each of `gpus`, or one for the RAM of a CPU deploy
    memory_doubts: tuple[str, ...] = ()  # what the estimate leaves out, and how far each can move it
    when_short: str | None = None  # what the engine does, rather than fail, when memory is short
    host_ram_bytes: int = 0  # for the processes, beside the GPUs
    offloaded_bytes: int = 0  # of weights and cache that must stay in RAM
    objections: tuple[Finding, ...] = ()  # the engine's own rules that this request breaks, by check id
    implied: dict[str, Any] = {}  # what a command must state, if the doctor builds it, to get this plan
    image_build: Device | None = None  # what a container's image is built for, where its name says
    inside_image: str | None = None  # the command that judges a container deploy from within
    assumptions: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()

    @property
    def tightest(self) -> MemoryBudget | None:
        return min(self.memory, key=lambda budget: budget.spare_bytes, default=None)

    def objections_to(self, check_id: str) -> list[Finding]:
        return [objection for objection in self.objections if objection.id == check_id]


def assumed_release(engine: str, version: str) -> str:
    return f"{engine} {version} is assumed: set --engine-version."
