"""Answers from the installed transformers' source text, so that no table has to follow its releases."""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any

from doctor.facts import Implementation, Requirement
from doctor.observe.files import text_of

IMPORTING = "importing transformers"


def requirements(package: Path) -> tuple[Requirement, ...]:
    """What this release checks when it is imported, and the minimum versions below which it ignores a package."""
    pins = dict(re.findall(r'"([\w-]+)": "[\w-]+([<>=!~][^";]*)?"', text_of(package / "dependency_versions_table.py")))
    listed = re.search(r"pkgs_to_check_at_runtime = \[(.*?)\]", text_of(package / "dependency_versions_check.py"), re.S)
    found = [
        Requirement(name, pins.get(name, ""), IMPORTING, optional=name in ("tokenizers", "accelerate"))
        for name in re.findall(r'"([\w-]+)"', listed[1] if listed else "")
        if name != "python"
    ]
    utilities = text_of(package / "utils/import_utils.py")
    if torch := re.search(r"PyTorch >= ([\d.]+) is required", utilities):
        found.append(Requirement("torch", f">={torch[1]}", IMPORTING))
    for name, version in re.findall(r'^(BITSANDBYTES|COMPRESSED_TENSORS)_MIN_VERSION = "(.+)"', utilities, re.M):
        found.append(Requirement(name.lower().replace("_", "-"), f">={version}"))
    return tuple(found)


def quantizers(package: Path) -> tuple[str, ...]:
    mapping = re.search(r"^AUTO_QUANTIZER_MAPPING = \{(.*?)^\}", text_of(package / "quantizers/auto.py"), re.S | re.M)
    return tuple(re.findall(r'"([\w-]+)":', mapping[1])) if mapping else ()


def imports_flash_attn(package: Path) -> bool:
    source = text_of(package / "modeling_flash_attention_utils.py")
    return bool(re.search(r"^(el)?if is_flash_attn_2_available\(\):\n\s+from flash_attn", source, re.M))


def implementation(package: Path, model_type: str, text_type: str, architecture: str) -> Implementation | None:
    """None when the source is not laid out as expected, which proves nothing about the model."""
    registry = "".join(text_of(package / "models/auto" / f) for f in ("configuration_auto.py", "auto_mappings.py"))
    config_classes = dict(re.findall(r'"([\w.-]+)"[,:]\s+"(\w+Config)"', registry))
    if not config_classes:
        return None
    if model_type not in config_classes:
        return Implementation(known=False)

    def source(kind: str, prefix: str) -> str:
        renamed = re.findall(rf'"{re.escape(kind)}"[,:]\s+"([a-z0-9_]+)"', registry)
        names = [*renamed, kind.replace("-", "_")]
        folders = [package / parent / name for name in names for parent in ("models", "models/deprecated")]
        return next(filter(None, (text_of(folder / f"{prefix}_{folder.name}.py") for folder in folders)), "")

    modeling = source(model_type, "modeling")
    text_modeling = source(text_type, "modeling") or modeling
    attributes = _class_attributes(modeling, architecture)
    config_class = config_classes.get(text_type, "")
    return Implementation(
        known=True,
        flash_attention=_supports(attributes, "_supports_flash_attn", "_supports_flash_attn_2"),
        sdpa=_supports(attributes, "_supports_sdpa"),
        flex_attention=_supports(attributes, "_supports_flex_attn"),
        keep_float32=tuple(attributes.get("_keep_in_fp32_modules") or ()),
        always_float32=tuple(attributes.get("_keep_in_fp32_modules_strict") or ()),
        fused_experts=bool(re.search(r"self\.(gate_up|down)_proj = nn\.Parameter", text_modeling)),
        custom_linears=_custom_linears(package, text_modeling),
        latent_cache=bool(re.search(r"\.update\(\s*(kv?_nope|compressed_kv)", text_modeling)),
        defaults=_config_defaults(source(text_type, "configuration"), config_class),
    )


def _custom_linears(package: Path, modeling: str) -> tuple[str, ...]:
    subclasses = re.findall(r"^class (\w+)\(nn\.Linear\)", modeling, re.M)
    if not subclasses or "type(module) is nn.Linear" not in text_of(package / "integrations/bitsandbytes.py"):
        return ()
    return tuple(sorted(set(re.findall(rf"self\.(\w+) = (?:{'|'.join(subclasses)})\(", modeling))))


def _classes(source: str) -> dict[str, tuple[list[str], str]]:
    """Name: bases and body. Splitting the text takes a millisecond, and parsing it all takes fifty."""
    found = {}
    for block in re.split(r"^class ", source, flags=re.M)[1:]:
        if head := re.match(r"(\w+)\((.*?)\):", block, re.S):
            found[head[1]] = (re.findall(r"\w+", head[2]), block[head.end() :])
    return found


def _class_attributes(source: str, name: str) -> dict[str, Any]:
    classes = _classes(source)
    if name not in classes:
        name = next((known for known in classes if known.endswith("PreTrainedModel")), "")
    attributes: dict[str, Any] = {"class": name} if name else {}
    while name in classes:
        bases, body = classes.pop(name)
        for key, value in re.findall(r"^    (_\w+)(?::.*?)? = (\[[^\]]*\]|\w+)", body, re.M):
            with contextlib.suppress(ValueError, SyntaxError):
                attributes.setdefault(key, ast.literal_eval(value))
        name = next((base for base in bases if base in classes), "")
    return attributes


def _supports(attributes: dict[str, Any], *names: str) -> bool | None:
    return any(attributes.get(name) for name in names) if attributes else None


def _config_defaults(source: str, name: str) -> dict[str, Any]:
    """4.x keeps them in __init__'s signature, and 5.x in annotated class attributes."""
    _, body = _classes(source).get(name, ([], ""))
    declared = re.findall(r"^(?:    (\w+): [^=\n]+ = | {8}(\w+)(?:: [^=\n]+ )?= ?)([\w.]+),?$", body, re.M)
    defaults: dict[str, Any] = {}
    for attribute, parameter, value in declared:
        with contextlib.suppress(ValueError, SyntaxError):
            defaults.setdefault(attribute or parameter, ast.literal_eval(value))
    if pattern := re.search(r'"sliding_window_pattern", (\d+)', body):
        defaults["sliding_window_pattern"] = int(pattern[1])
    return {key: value for key, value in defaults.items() if isinstance(value, int)}
