"""A whole `check --depth dry-run`, against the mere import of vLLM's server and worker."""

import tempfile
from pathlib import Path

from benchmarks.engines import OFFLINE, VLLM_PYTHON
from benchmarks.timing import print_table, side_by_side
from tests.support import startable
from tests.support.deploys import LLMDOCTOR

BASELINE = "import vLLM's server and worker"
IMPORTS = "import vllm.entrypoints.openai.api_server, vllm.v1.worker.gpu_worker"


def main():
    check = [*OFFLINE, LLMDOCTOR, "check", "--depth", "dry-run", "--python", VLLM_PYTHON]
    with tempfile.TemporaryDirectory() as folder:
        llama, deepseek = startable.llama(Path(folder, "llama")), startable.deepseek(Path(folder, "v3"), shards=163)
        commands = {
            BASELINE: [*OFFLINE, VLLM_PYTHON, "-c", IMPORTS],
            "an 8B model on an H100": [*check, "--gpu", "H100", "--", "vllm", "serve", str(llama)],
            "DeepSeek-V3 on eight H200": [*check, "--gpu", "8xH200", "--", "vllm", "serve", str(deepseek), "-tp", "8"],
        }
        print_table(side_by_side(commands, rounds=1), BASELINE)
