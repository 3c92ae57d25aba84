"""Tells the files from which manifests are made: a Helm chart's templates, and a kustomization."""

import os
import re

from doctor.workloads.deploy_file import DeployFile

HELM_VALUE = re.compile(r"(?<!\$)\{\{[^{}\n]{0,200}?(\.(Values|Release|Chart)\b|\b(include|template) \")")
# An action where YAML takes no brace: as a line of its own, or as a whole unquoted value.
BARE_ACTION = re.compile(r"^[ \t]*(?:- +)?(?:[\w./-]+: +)?\{\{", re.M)
KUSTOMIZATION_KIND = re.compile(r"""^kind: *["']?Kustomization\b""", re.M)
RENDER = "{} is a template that was not rendered. Pipe it in: `helm template CHART | llmdoctor check -f -`."
BUILD = "{} is a kustomization that was not built. Pipe it in: `kustomize build FOLDER | llmdoctor check -f -`."
LOOKED_AT_CHARACTERS = 4_000_000


def start_of(file: DeployFile) -> str:
    """Gives as much of a file's text as tells its form."""
    return file.text[:LOOKED_AT_CHARACTERS]


def is_template(file: DeployFile) -> bool:
    """Tells a Helm template from a chart's values, which hold actions only inside strings."""
    if file.name != "-" and not file.name.endswith((".yaml", ".yml")):
        return False
    text = start_of(file)
    return bool(HELM_VALUE.search(text) and BARE_ACTION.search(text))


def is_kustomization(file: DeployFile) -> bool:
    if os.path.basename(file.name).lower() in ("kustomization.yaml", "kustomization.yml", "kustomization"):
        return True
    text = start_of(file)
    return "kustomize.config.k8s.io/" in text and bool(KUSTOMIZATION_KIND.search(text)) and "\n---" not in text.strip()
