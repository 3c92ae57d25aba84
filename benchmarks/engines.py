"""The real vLLM that the dry run's benchmarks use. `make engines` installs it."""

import os
from pathlib import Path

VLLM_PYTHON = str(Path(os.environ.get("ENGINES", ".engines")).absolute() / "vllm-0.35.0" / "bin" / "python")
# Outside a dry run, vLLM may call other hosts.
OFFLINE = ["unshare", "--map-root-user", "--net"]
