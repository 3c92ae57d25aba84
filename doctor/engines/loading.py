"""Which of the scanned libraries a deploy would load."""

import fnmatch
import re
from collections.abc import Iterable

from msgspec.structs import replace

from doctor.engines import bitsandbytes
from doctor.engines.deploy import Deploy
from doctor.facts import BITSANDBYTES_METHODS, Plan, Stack

PYTHON_BASE = ("numpy/*", "tokenizers/*", "safetensors/*", "torchvision/*")  # transformers imports those that it finds


def loaded_by(patterns: Iterable[str], stack: Stack) -> tuple[str, ...]:
    """The names of the libraries that match, and of all that they link to."""
    wanted = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
    by_name = {library.name: library for library in stack.libraries}
    names = [name for name, library in by_name.items() if library.is_root and wanted.match(name)]
    seen = set(names)
    for name in names:
        for need in by_name[name].needs:
            if need in by_name and need not in seen:
                seen.add(need)
                names.append(need)
    return tuple(names)


def with_libraries(plan: Plan, deploy: Deploy, launched: Iterable[str], imported: Iterable[str] = ()) -> Plan:
    """For an engine built on torch. The kernels of `launched` will run; `imported` is merely loaded."""
    stack = deploy.stack
    uses_bitsandbytes = plan.quantization is not None and plan.quantization.method in BITSANDBYTES_METHODS
    library = bitsandbytes.library_for(plan.device, deploy.machine, stack) if uses_bitsandbytes else None
    running = ["torch/*", *launched, *([f"bitsandbytes/{library.file}"] if library else [])]
    loaded = [*running, *imported, *PYTHON_BASE, *(["triton/*"] if plan.compiles else [])]
    if stack.transformers_imports_flash_attn and plan.device == "cuda":
        loaded.append("flash_attn_2_cuda.*")
    return replace(plan, bitsandbytes=library, libraries=loaded_by(loaded, stack), launched=loaded_by(running, stack))
