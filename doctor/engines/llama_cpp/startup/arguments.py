"""The user's arguments, as a dry run passes them on."""

import re
from collections.abc import Iterator, Sequence

from doctor.engines.common.ggml_startup.copies import Copies
from doctor.engines.llama_cpp.options import LlamaCommandLine

SHORT_CONTEXT = 1024
# To read these is already to look for a GPU, to reach the network or to write a file.
NEVER_PASSED = re.compile(
    r"-(mu|dr|hf\w*|mmu|dev\w*|ot\w*)|--(model-url|docker-repo|(spec-draft-)?hf.*|mmproj-url|(spec-draft-)?device.*"
    r"|.*override-tensor.*|rpc|log-(file|disable|colors))"
)
# These are read, but left out of the load. They name the files, the address or its guards, place layers and threads,
# make the load costly, or write a file.
ONLY_READ = re.compile(
    r"-(m|md|mm|ts|sm|mg|n?dio|lm|c|cd|tb?d?|C\w*|fit|nr|lv|lcd)|--(model|(spec-draft-model|model-draft)|mmproj|lora"
    r"|host|port|ssl-.*|api-(key.*|prefix)|tensor-split|split-mode|main-gpu|.*(threads|cpu-(mask|range|strict)|prio).*"
    r"|(no-)?(mmap|direct-io|repack|warmup)|mlock|load-mode|numa|.*ctx-size.*|fit|check-tensors|(log-)?verbosity"
    r"|lookup-cache-dynamic)"
)
FOR_EVERY_LAYER = re.compile(r"--(lora-scaled|control-vector.*)")  # their files do not suit a miniature
LEFT_OUT_VARIABLES = re.compile(
    r"LLAMA_(LOG_\w+|API_KEY)|LLAMA_ARG_(MODEL(_URL)?|DOCKER_REPO|\w*HF\w+|MMPROJ(_URL)?|\w*DRAFT_MODEL|MODEL_DRAFT"
    r"|HOST|PORT|SSL_\w+|API_\w+|DEVICE|OVERRIDE_TENSOR|TENSOR_SPLIT|SPLIT_MODE|MAIN_GPU|RPC|LOG_\w+|(NO_)?MMAP|DIO"
    r"|MLOCK|LOAD_MODE|NUMA|(NO_)?REPACK|CTX_SIZE\w*|FIT)"
)
# --fit stays on. It tries the context early, and the server that cannot make one may crash before its log is written.
THRIFT = ("--no-warmup", "--no-repack")


class Arguments:
    def __init__(self, words: Sequence[str]) -> None:
        self._uses = list(LlamaCommandLine().uses(words))

    def to_read(self) -> list[str]:
        return [word for use in self._uses if not NEVER_PASSED.fullmatch(use.flag) for word in use.words]

    def to_load(self, copies: Copies, manual: str) -> list[str]:
        """Gives the arguments for a cheap load of the copies. `manual` is the build's own help."""
        patterns = (NEVER_PASSED, ONLY_READ, *([FOR_EVERY_LAYER] if "model" in copies.shrunk else []))
        kept = (use for use in self._uses if not any(pattern.fullmatch(use.flag) for pattern in patterns))
        words = [word for use in kept for word in use.words]
        words += ["-m", str(copies.model[0]), "-c", str(SHORT_CONTEXT), "-t", "1"]
        words += [word for adapter in copies.adapters for word in ("--lora", str(adapter))]
        words += ["-md", str(copies.draft[0])] if copies.draft else []
        words += ["--mmproj", str(copies.projector)] if copies.projector and "--mmproj " in manual else []
        return words + [flag for flag in THRIFT if flag in manual]

    def gaps(self, copies: Copies) -> Iterator[str]:
        for flag in dict.fromkeys(use.flag for use in self._uses):
            is_too_deep = "model" in copies.shrunk and FOR_EVERY_LAYER.fullmatch(flag)
            if is_too_deep or re.fullmatch(r"-mmu|--(mmproj-url|ssl-.*-file)", flag):
                yield f"The dry run did not load what {flag} names."
