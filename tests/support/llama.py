"""The buffers that a real llama-server reports."""

import re
import subprocess

from doctor.runners.private_places import free_port
from tests.support.ggufs import LLAMA_SERVER


def buffers(model, *flags):
    """Bytes of the model and of the KV cache. Repacking would hold some tensors twice, once as mapped pages."""
    command = [LLAMA_SERVER, "-m", model, "--port", str(free_port()), "-v", "--no-warmup", "--no-repack", *flags]
    found = {"model": 0.0, "KV": 0.0}
    with subprocess.Popen([*command, "--fit", "off"], stderr=subprocess.STDOUT, stdout=subprocess.PIPE) as server:
        for line in server.stdout:
            if size := re.search(rb"(model|KV) buffer size = +([\d.]+) MiB", line):
                found[size[1].decode()] += float(size[2]) * 2**20
            if b"listening on" in line:
                break
        server.kill()
    return found["model"], found["KV"]
