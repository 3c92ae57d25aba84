"""The servers in Kubernetes manifests."""

import re
from collections.abc import Sequence

from doctor.workloads.deploy_file import DeployFile, Reading, Server
from doctor.workloads.kubernetes.unrendered import is_kustomization, is_template, start_of

# Key and value are on one line in a manifest, but not in a schema that describes one.
API_VERSION = re.compile(r"""apiVersion["']?[ \t]*:[ \t]*["']?[\w{]""")
KIND = re.compile(r"""kind["']?[ \t]*:[ \t]*["']?[A-Z{]""")
# A script or a Compose file may hold a manifest, to apply it or to mount it.
OTHER_FORM = re.compile(r"\A#!|^services:|^\[Service\]", re.M)


def recognises(file: DeployFile) -> bool:
    """Says, without parsing it, whether a file holds manifests or is something from which they are made."""
    text = start_of(file)
    if file.name.endswith((".sh", ".bash", ".sbatch", ".slurm")) or OTHER_FORM.search(text):
        return False
    return bool(API_VERSION.search(text) and KIND.search(text)) or is_kustomization(file) or is_template(file)


def read(files: Sequence[DeployFile], reading: Reading) -> list[Server]:
    """Gives the servers in all the files, which may refer to each other's objects."""
    from doctor.workloads.kubernetes.kinds import servers_in_files  # PyYAML is slow to import

    return servers_in_files(files, reading)
