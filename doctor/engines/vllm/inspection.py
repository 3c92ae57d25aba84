"""What the installed vLLM's source says of it."""

from pathlib import Path

from doctor.engines.common.argparse_source import ParserSource
from doctor.engines.common.rocm import methods_in
from doctor.engines.vllm.options import paired_switch
from doctor.facts.stack import InstalledEngine
from doctor.small_files import text_of
from doctor.software.installed.python_source import Module, attributes

PARSERS = ("engine/arg_utils.py", "entrypoints/cli/serve.py", "entrypoints/api_server.py")
MODEL_TABLES = r"_(?!PREVIOUSLY|OOT|ROCM)\w+_MODELS"


def inspect(package: Path, version: str) -> InstalledEngine:
    parser = ParserSource([*(package / name for name in PARSERS), *package.glob("entrypoints/**/cli_args.py")])
    flags = parser.flags
    if any(Module(package / "utils/argparse_utils.py").classes("EnableDisableAction")):
        flags = tuple(sorted({*flags, *map(paired_switch, flags)}))
    models = _first_of(package, "model_executor/models/registry.py", "model_executor/models/__init__.py")
    methods = Module(package / "model_executor/layers/quantization/__init__.py")
    cache_types = _first_of(package, "config/cache.py", "config/__init__.py", "config.py").keys("CacheDType")
    back_ends = Module(package / "v1/attention/backends/registry.py").classes()
    has_both_parsers = {"--port", "--dtype"} <= set(flags)  # the server's and the engine's
    return InstalledEngine(
        version=version,
        flags=flags if has_both_parsers else (),
        choices=parser.choices
        | {
            "--kv-cache-dtype": cache_types or parser.choices.get("--kv-cache-dtype", ()),
            "--tool-call-parser": Module(package / "tool_parsers/__init__.py").keys("_TOOL_PARSERS_TO_REGISTER"),
            "--attention-backend": tuple(name for each in back_ends for name, _ in attributes(each) if name.isupper()),
        },
        architectures=models.keys(MODEL_TABLES),
        dropped_architectures=models.keys("_PREVIOUSLY_SUPPORTED_MODELS"),
        model_types=Module(package / "transformers_utils/config.py").keys(r"_CONFIG_REGISTRY\w*"),
        quantizations=methods.keys("QuantizationMethods") or methods.keys("QUANTIZATION_METHODS"),
        rocm_quantizations=methods_in(text_of(package / "platforms/rocm.py"), "supported_quantization"),
    )


def _first_of(package: Path, *names: str) -> Module:
    """Reads a file that has moved between releases, given its places from the newest."""
    return Module(next((package / name for name in names if (package / name).exists()), package / names[0]))
