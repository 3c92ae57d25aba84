"""The files in a folder that are of no known form. One may be a deploy file with a slip in it."""

import os
import re
from collections.abc import Sequence

from doctor.facts.source import Form, Source
from doctor.workloads import systemd
from doctor.workloads.deploy_file import DeployFile, Reading, Server
from doctor.workloads.unparsed_servers import unparsed_servers

# Most JSON is data, such as a report, which names its image too.
DEPLOYS = re.compile(rb'"(apiVersion|spec|services?)"\s*:\s*["{]', re.I)
TEMPLATE = re.compile(r"\.(ya?ml|json|sh|sbatch|service)\.(j2|jinja2?|tpl|(go)?tmpl|template|in)$", re.I)
LACKS: dict[Form, str] = {
    "systemd": "a unit needs a [Service] or a [Container] section",
    "kubernetes": "a manifest needs `apiVersion` and `kind`, and a Compose file `services`",
}


def recognises(file: DeployFile) -> bool:
    is_data = file.name.lower().endswith(".json") and not DEPLOYS.search(file.content)
    return file.is_found and not is_data and not os.path.basename(file.name).startswith(".")


def read(files: Sequence[DeployFile], reading: Reading) -> list[Server]:
    servers = []
    for file in files:
        form: Form = "systemd" if file.name.endswith(systemd.SUFFIXES) else "kubernetes"
        why = "it is a template, to be rendered first" if TEMPLATE.search(file.name) else LACKS[form]
        servers += unparsed_servers("", form, file.text, Source(file.name, 1), why, reading.is_server)
    return servers
