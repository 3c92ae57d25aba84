"""What an installed engine says of itself: in its source, or when its program is asked for help."""

import contextlib
import mmap
import re
from collections.abc import Mapping
from pathlib import Path

from doctor.facts import Implementation, InstalledEngine, Library
from doctor.observe.files import text_of
from doctor.process import Child

ANSWER_SECONDS = 20.0
BACKENDS = "v1/attention/backends/registry.py"
FLAG_LITERAL = re.compile(r"""["'](--[\w-]+)["'=]""")
FIELD = re.compile(r"^    ([a-z]\w*): ", re.M)
# Fewer would mean that the source has moved, and that a flag's absence proves nothing.
PLAUSIBLE_FLAGS = 40


def python_engines(modules: Mapping[str, str], packages: Mapping[str, str]) -> dict[str, InstalledEngine]:
    found = {}
    if "transformers" in modules:
        found["transformers"] = InstalledEngine(version=packages.get("transformers", ""))
    # TGI's image holds a cut-down vllm, with the kernels and no engine.
    if "vllm" in modules and ("text_generation_server" not in modules or Path(modules["vllm"], "engine").is_dir()):
        found["vllm"] = _vllm(Path(modules["vllm"]), packages.get("vllm", ""))
    if "sglang" in modules:
        root = Path(modules["sglang"], "srt")
        sources = [root / "server_args.py", *root.glob("arg_groups/**/*.py")]
        found["sglang"] = InstalledEngine(version=packages.get("sglang", ""), flags=_flags_in(sources))
    return found


def _flags_in(sources: list[Path]) -> tuple[str, ...]:
    """Generously: many flags are made from a dataclass's fields."""
    text = "".join(map(text_of, sources))
    flags = {*FLAG_LITERAL.findall(text), *(f"--{field}" for field in FIELD.findall(text))}
    return (
        tuple(sorted({flag.replace("_", "-") for flag in flags} | {"--config"})) if len(flags) > PLAUSIBLE_FLAGS else ()
    )


def _vllm(package: Path, version: str) -> InstalledEngine:
    def names(file: str, block: str, name: str) -> tuple[str, ...]:
        blocks = re.findall(rf"^{block}.*?^[\]}})]", text_of(package / file), re.S | re.M)
        return tuple(sorted({found for text in blocks for found in re.findall(name, text, re.M)}))

    parsers = ["engine/arg_utils.py", "entrypoints/cli/serve.py", "entrypoints/api_server.py"]
    flags = _flags_in([*(package / name for name in parsers), *package.glob("entrypoints/**/cli_args.py")])
    registry, key = "model_executor/models/registry.py", r'^    "([\w.-]+)":'
    return InstalledEngine(
        version=version,
        flags=flags if {"--port", "--dtype"} <= set(flags) else (),
        choices={
            "--kv-cache-dtype": names("config/cache.py", r"CacheDType = Literal\[\n", r'"(\w+)"'),
            "--tool-call-parser": names("tool_parsers/__init__.py", "_TOOL_PARSERS_TO_REGISTER =", key),
            "--attention-backend": tuple(re.findall(r"^    ([A-Z][A-Z\d_]+) = ", text_of(package / BACKENDS), re.M)),
        },
        architectures=names(registry, r"_(?!PREVIOUSLY|OOT)\w+_MODELS = \{", key),
        dropped_architectures=names(registry, "_PREVIOUSLY_SUPPORTED_MODELS", key),
        model_types=names("transformers_utils/config.py", "_CONFIG_REGISTRY", r'^ +"?([\w-]+)"?[=:]'),
        quantizations=names("model_executor/layers/quantization/__init__.py", "QuantizationMethods =", r'"([\w-]+)"'),
    )


def native_engine(program: str, env: Mapping[str, str]) -> InstalledEngine:
    with contextlib.ExitStack() as running:
        asked = [running.enter_context(Child([program, flag], {}, env)) for flag in ("--version", "--help")]
        said, manual = map(_output, asked)
    version = re.search(r"launcher v?(\d[\w.+-]*)|version: b?(\d{3,})", said)
    flags = sorted(set(re.findall(r"(?<![\w-])(?:--[a-z][\w.-]*\w|-[A-Za-z][A-Za-z-]*(?=[,\s]))", manual)))
    return InstalledEngine(
        version=(version[1] or version[2]) if version else "",
        program=program,
        flags=tuple(flags) if len(flags) > PLAUSIBLE_FLAGS else (),
    )


def _output(child: Child) -> str:
    for _ in child.events(ANSWER_SECONDS):
        pass
    return "\n".join(child.log)


def llama_implementation(architecture: str, libraries: tuple[Library, ...]) -> Implementation | None:
    """A build knows an architecture only if the name is among its strings."""
    for library in libraries:
        if library.title == "libllama" or (library.is_root and not library.title.startswith("lib")):
            with (
                contextlib.suppress(OSError, ValueError),
                open(library.path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                if content.find(b"gptneox\0") >= 0:
                    return Implementation(known=content.find(architecture.encode() + b"\0") >= 0)
    return None
