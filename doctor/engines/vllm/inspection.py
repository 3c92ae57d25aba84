"""What the installed vLLM's source says of it."""

from pathlib import Path

from doctor.engines.common.argparse_source import flags_in
from doctor.engines.vllm.options import paired_switch
from doctor.facts import InstalledEngine
from doctor.observe.python_source import Module, attributes

PARSERS = ("engine/arg_utils.py", "entrypoints/cli/serve.py", "entrypoints/api_server.py")


def inspect(package: Path, version: str) -> InstalledEngine:
    flags = flags_in([*(package / name for name in PARSERS), *package.glob("entrypoints/**/cli_args.py")])
    if any(Module(package / "utils/argparse_utils.py").classes("EnableDisableAction")):
        flags = tuple(sorted({*flags, *map(paired_switch, flags)}))
    models = Module(package / "model_executor/models/registry.py")
    back_ends = Module(package / "v1/attention/backends/registry.py").classes()
    return InstalledEngine(
        version=version,
        flags=flags
        if {"--port", "--dtype"} <= set(flags)
        else (),  # one from the server's parser, one from the engine's
        choices={
            "--kv-cache-dtype": Module(package / "config/cache.py").keys("CacheDType"),
            "--tool-call-parser": Module(package / "tool_parsers/__init__.py").keys("_TOOL_PARSERS_TO_REGISTER"),
            "--attention-backend": tuple(name for each in back_ends for name, _ in attributes(each) if name.isupper()),
        },
        architectures=models.keys(r"_(?!PREVIOUSLY|OOT)\w+_MODELS"),
        dropped_architectures=models.keys("_PREVIOUSLY_SUPPORTED_MODELS"),
        model_types=Module(package / "transformers_utils/config.py").keys(r"_CONFIG_REGISTRY\w*"),
        quantizations=Module(package / "model_executor/layers/quantization/__init__.py").keys("QuantizationMethods"),
    )
