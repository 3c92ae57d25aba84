"""Architectures from vLLM's own registry, each built from transformers' default config with no weights."""

import collections
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks.engines import OFFLINE, VLLM_PYTHON
from doctor.facts import GIB
from tests.support import startable
from tests.support.deploys import gpu
from tests.support.engine_cases import Case
from tests.support.real_engine import RealEngine

COUNT = 48
CARD = gpu("H100", total_bytes=4096 * GIB, free_bytes=4096 * GIB)  # a default config may be of the largest model
LIST_CONFIGS = """
import json, transformers
from vllm import ModelRegistry
configs = {}
for name in sorted(ModelRegistry.get_supported_archs()):
    try:
        if name.endswith("ForCausalLM"):
            configs[name] = getattr(transformers, name).config_class().to_dict()
    except Exception:
        pass  # transformers has no such class, or no default config for it
print(json.dumps(configs, default=str))
"""
ARGUMENTS = "--load-format dummy --dtype bfloat16 --max-model-len 512"


def main():
    listed = subprocess.run([*OFFLINE, VLLM_PYTHON, "-c", LIST_CONFIGS], capture_output=True, text=True, check=True)
    configs = json.loads(listed.stdout.splitlines()[-1])
    names = sorted(random.Random(int(os.environ.get("SEED", "0"))).sample(sorted(configs), COUNT))
    names = os.environ.get("ARCHITECTURES", "").split() or names
    results = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        shelf = startable.Shelf(Path(folder))
        engine = RealEngine(Path(VLLM_PYTHON).parents[1].name, shelf)
        for name in names:
            config = configs[name] | {"architectures": [name]}
            shelf[name] = startable.write(Path(folder, name), config, {"unread": ("BF16", [1])})
            run = engine.ask(Case(name, f"{{{name}}} {ARGUMENTS}", cards=(CARD,))).dry_run
            result = "replies" if run.replied else run.outcome
            results[result + (", with a gap" if run.gaps else "")] += 1
            print(
                f"{name:<36} {result} {run.reason or (run.failure.evidence if run.failure else run.gaps or '')}",
                flush=True,
            )
        engine.close()
    print(f"{len(names)} of {len(configs)}: {dict(results)}")
