"""What the installed SGLang's source says of it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from doctor.engines.common.argparse_source import ParserSource
from doctor.engines.common.rocm import methods_in
from doctor.facts.stack import InstalledEngine
from doctor.small_files import text_of
from doctor.software.installed.python_source import Module, literal

# Newer releases hand these lists to the parser by name.
NAMED_CHOICES = {
    "--quantization": "QUANTIZATION_CHOICES",
    "--load-format": "LOAD_FORMAT_CHOICES",
    "--attention-backend": "ATTENTION_BACKEND_CHOICES",
}
CONFIG_FILES = ("configs/**/*.py", "hf_transformers*.py", "utils/hf_transformers*.py", "utils/hf_transformers/*.py")
ROCM_METHODS = "rocm_supported_quantization"
MODEL_TYPE = re.compile(r"""(?:model_type(?:: \w+)? = |AutoConfig\.register\(\s*)["']([\w.-]+)["']""")
CLASS_NAME = re.compile(r"\b[A-Za-z]\w*[A-Z]\w*")


def inspect(package: Path, version: str) -> InstalledEngine:
    server = package / "srt"
    configs = {file: text_of(file) for pattern in CONFIG_FILES for file in server.glob(pattern)}
    with_flags = (file for file, text in configs.items() if "arg_groups.arg_utils import" in text)  # a model's own
    parser = ParserSource(
        [server / "server_args.py", *server.glob("arg_groups/**/*.py"), *with_flags, package / "cli/serve.py"]
    )
    named = {flag: words for flag, name in NAMED_CHOICES.items() if (words := parser.words(name))}
    return InstalledEngine(
        version=version,
        flags=parser.flags,
        choices=parser.choices | named,
        architectures=tuple(sorted({name for file in server.glob("models/*.py") for name in _entry_classes(file)})),
        model_types=tuple(sorted({name for text in configs.values() for name in MODEL_TYPE.findall(text)})),
        quantizations=_quantizations(Module(server / "layers/quantization/__init__.py")),
        rocm_quantizations=methods_in(configs.get(server / "configs/model_config.py", ""), ROCM_METHODS),
    )


def _entry_classes(file: Path) -> Iterator[str]:
    """Finds the EntryClass that its registry takes from a model's file. The files are too many to parse."""
    for assigned in re.findall(r"\nEntryClass\b[^=\n]*= (\[[^\]]*|\([^)]*|\w+)", text_of(file)):
        yield from CLASS_NAME.findall(re.sub("#.*", "", assigned))


def _quantizations(source: Module) -> tuple[str, ...]:
    """Lists the keys of every table, since some methods are added only on certain platforms."""
    keys = (literal(key) for node in source.nodes() if isinstance(node, ast.Dict) for key in node.keys)
    return tuple(sorted({key for key in keys if isinstance(key, str)}))
