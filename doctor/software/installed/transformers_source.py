"""Answers from the installed transformers' source, so that no table has to follow its releases."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doctor.facts.model import Implementation
from doctor.facts.stack import Requirement
from doctor.scan_cache import remembered
from doctor.software.installed.python_source import Module, attributes, entries, literal
from doctor.software.installed.torch_modules import Members, members_by_class
from doctor.software.installed.transformers_kernels import hub_kernels_of

OPTIONAL_AT_IMPORT = ("tokenizers", "accelerate")
MINIMUM_VERSIONS = {"bitsandbytes": "BITSANDBYTES_MIN_VERSION", "compressed-tensors": "COMPRESSED_TENSORS_MIN_VERSION"}
WHOLE_MODEL = re.compile(r"Model$|For[A-Z]")
DEFAULT_ACTIVATION = re.compile(r'^    (\w*(?:hidden_act|activation)\w*): [^=\n]+= "(\w+)"', re.M)
ROTARY_PRODUCT = re.compile(r"inv_freq_expanded\S* @ position_ids_expanded")
CACHED_LATENTS = ("k_nope", "kv_nope", "compressed_kv")


def requirements(package: Path) -> tuple[Requirement, ...]:
    """Lists what this release checks when it is imported, and the versions below which it ignores a package."""
    pins = Module(package / "dependency_versions_table.py").constant("deps") or {}
    checked = Module(package / "dependency_versions_check.py").constant("pkgs_to_check_at_runtime") or []
    found = [_at_import(name, _specifier(pins.get(name, ""))) for name in checked if name != "python"]
    utilities = Module(package / "utils/import_utils.py")
    if torch := re.search(r"PyTorch >= ([\d.]+) is required", utilities.text):  # only its message states it
        found.append(_at_import("torch", f">={torch[1]}"))
    for name, constant in MINIMUM_VERSIONS.items():
        if version := utilities.constant(constant):
            found.append(Requirement(name, f">={version}"))
    if (oldest := utilities.constant("KERNELS_MIN_VERSION")) and (beyond := utilities.constant("KERNELS_MAX_VERSION")):
        found.append(Requirement("kernels", f">={oldest},<{beyond}"))
    return tuple(found)


def _at_import(name: str, specifier: str) -> Requirement:
    return Requirement(name, specifier, "importing transformers", optional=name in OPTIONAL_AT_IMPORT, at_import=True)


def _specifier(pin: str) -> str:
    return re.sub(r"^[^<>=!~]*", "", pin.partition(";")[0])


def quantizers(package: Path) -> tuple[str, ...]:
    tables = Module(package / "quantizers/auto.py").values("AUTO_QUANTIZER_MAPPING")
    return tuple(name for table in tables for name, _ in entries(table))


def imports_flash_attn(package: Path) -> bool:
    """Tells whether this release imports flash_attn whenever it is installed, as old ones do."""
    guarded = Module(package / "modeling_flash_attention_utils.py").statements("if is_")
    modules = (node.module or "" for each in guarded for node in ast.walk(each) if isinstance(node, ast.ImportFrom))
    return any(module.partition(".")[0] == "flash_attn" for module in modules)


def model_types(package: Path) -> tuple[str, ...]:
    return tuple(sorted(_registry(package, "CONFIG_MAPPING_NAMES")))


def implementation(package: Path, model_type: str, text_type: str, architecture: str) -> Implementation | None:
    """Gives None when the source is not laid out as expected, which proves nothing about the model."""
    config_classes = _registry(package, "CONFIG_MAPPING_NAMES")
    if not config_classes:
        return None
    if model_type not in config_classes:
        return Implementation(known=False)
    folders = _registry(package, "SPECIAL_MODEL_TYPE_TO_MODULE_NAME")

    def source(kind: str, prefix: str) -> Module:
        name = folders.get(kind, kind.replace("-", "_"))
        current = Module(package / "models" / name / f"{prefix}_{name}.py")
        return current if current.text else Module(package / "models/deprecated" / name / f"{prefix}_{name}.py")

    modeling, text_modeling = source(model_type, "modeling"), source(text_type, "modeling")
    text_modeling = text_modeling if text_modeling.text else modeling
    settings = _class_settings(modeling, architecture)
    return Implementation(
        known=True,
        flash_attention=_supports(settings, "_supports_flash_attn", "_supports_flash_attn_2"),
        sdpa=_supports(settings, "_supports_sdpa"),
        flex_attention=_supports(settings, "_supports_flex_attn"),
        keep_float32=_modules_in(settings, "_keep_in_fp32_modules"),
        always_float32=_modules_in(settings, "_keep_in_fp32_modules_strict"),
        fused_experts=bool({"gate_up_proj", "down_proj"} & _members_made_by(text_modeling, "nn.Parameter")),
        custom_linears=_custom_linears(package, text_modeling),
        latent_cache=_caches_latents(text_modeling),
        hub_kernels=hub_kernels_of(package, modeling.text + text_modeling.text),
        default_activations=dict(DEFAULT_ACTIVATION.findall(source(text_type, "configuration").text)),
        rotary_outer_product=bool(ROTARY_PRODUCT.search(text_modeling.text)),
        defaults=_config_defaults(source(text_type, "configuration"), config_classes.get(text_type)),
        modules=_modules(text_modeling) if f"class {architecture}(" in modeling.text else {},
    )


def _registry(package: Path, name: str) -> dict[str, str]:
    """Reads a table of the auto classes. Newer releases generate it in one file, and add to it in another."""
    sources = [Module(package / "models/auto" / file) for file in ("auto_mappings.py", "configuration_auto.py")]
    texts = [source.identity for source in sources]
    return remembered(("registry", name), texts, dict[str, str], lambda: _table_in(sources, name))


def _table_in(sources: list[Module], name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for source in sources:
        for statement in source.statements(rf"{name}\b"):
            if table := getattr(statement, "value", None):
                found |= {key: text for key, value in entries(table) if isinstance(text := literal(value), str)}
    return found


def _class_settings(modeling: Module, architecture: str) -> dict[str, Any] | None:
    """Gives the attributes of the model's class, with those that it inherits within the file."""
    definition = next(modeling.classes(re.escape(architecture) or "(?!)"), None)
    definition = definition or next(modeling.classes(r"\w*PreTrainedModel"), None)
    if definition is None:
        return None
    settings: dict[str, Any] = {}
    seen = set()
    while definition and definition.name not in seen:
        seen.add(definition.name)
        settings = {name: literal(value) for name, value in attributes(definition)} | settings
        bases = (base.id for base in definition.bases if isinstance(base, ast.Name))
        definition = next((found for base in bases for found in modeling.classes(base)), None)
    return settings


def _supports(settings: dict[str, Any] | None, *names: str) -> bool | None:
    return None if settings is None else any(settings.get(name) for name in names)


def _modules_in(settings: dict[str, Any] | None, name: str) -> tuple[str, ...]:
    listed = (settings or {}).get(name) or ()
    return tuple(sorted(listed) if isinstance(listed, set) else listed)


def _members_made_by(modeling: Module, *makers: str) -> set[str]:
    """Finds the names in `self.name = maker(...)`."""
    if not any(f"_proj = {maker}" in modeling.text or f"class {maker}" in modeling.text for maker in makers):
        return set()  # most files, which are then not parsed whole
    return {
        node.targets[0].attr
        for node in modeling.nodes()
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Attribute)
        and isinstance(node.value, ast.Call)
        and ast.unparse(node.value.func) in makers
    }


def _modules(modeling: Module) -> dict[str, Members]:
    """Leaves out the whole models, which are no part of a layer."""
    classes = remembered(("members",), [modeling.identity], dict[str, Members], lambda: members_by_class(modeling))
    return {name: members for name, members in classes.items() if members and not WHOLE_MODEL.search(name)}


def _custom_linears(package: Path, modeling: Module) -> tuple[str, ...]:
    subclasses = [each.name for each in modeling.classes(r"\w+(?=\(nn\.Linear\))")]
    if not subclasses or "type(module) is nn.Linear" not in Module(package / "integrations/bitsandbytes.py").text:
        return ()
    return tuple(sorted(_members_made_by(modeling, *subclasses)))


def _caches_latents(modeling: Module) -> bool:
    if not any(name in modeling.text for name in CACHED_LATENTS):
        return False
    return any(ast.unparse(call.args[0]).startswith(CACHED_LATENTS) for call in _calls(modeling.nodes(), "update"))


def _calls(nodes: Iterator[ast.AST], *methods: str) -> Iterator[ast.Call]:
    for node in nodes:
        if isinstance(node, ast.Call) and node.args and getattr(node.func, "attr", None) in methods:
            yield node


def _config_defaults(configuration: Module, name: str | None) -> dict[str, int]:
    """Reads a config class's defaults. 4.x keeps them in __init__'s signature, and 5.x in class attributes."""
    definition = next(configuration.classes(name), None) if name else None
    if definition is None:
        return {}
    declared = dict(attributes(definition))
    for method in definition.body:
        if isinstance(method, ast.FunctionDef) and method.name == "__init__":
            names = [argument.arg for argument in method.args.args]
            declared |= dict(zip(reversed(names), reversed(method.args.defaults), strict=False))
    for call in _calls(ast.walk(definition), "get", "pop"):
        if literal(call.args[0]) == "sliding_window_pattern":
            declared["sliding_window_pattern"] = call.args[-1]
    return {key: number for key, value in declared.items() if isinstance(number := literal(value), int)}
