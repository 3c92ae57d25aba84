"""Predictions from headers, against what transformers and llama.cpp really hold."""

import logging
import subprocess
import tempfile
from pathlib import Path

import doctor
from tests.support import ggufs, llama, loads
from tests.support.deploys import SMOL

TOKENS = 256
MODELS = {SMOL: "causal", "openai-community/gpt2": "causal", "google/flan-t5-small": "encoder-decoder"}


def _row(name: str, memory, weights: float, cache: float) -> None:
    errors = f"{memory.weights_bytes / weights - 1:+.2%} | {cache / 2**20:.1f} | {memory.kv_bytes / cache - 1:+.2%}"
    print(f"| {name} | {weights / 2**20:.1f} | {errors} |", flush=True)


def main() -> None:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    print("| Load | Weights, MiB | Error | KV cache, MiB | Error |\n|---|---|---|---|---|")
    for model, task in MODELS.items():
        for quantize in (None, "nf4", "int8"):
            report = doctor.check(model, quantize=quantize, device="cpu", depth="static", max_total_tokens=TOKENS)
            measured = loads.measure(model, task, report.plan.dtype, quantize, TOKENS)
            _row(f"{model.partition('/')[2]}, {quantize or 'as stored'}", report.memory, *measured)
    if not ggufs.LLAMA_SERVER:
        print("llama-server is not on PATH: `make tools` installs it.")
        return
    with tempfile.TemporaryDirectory() as name:
        source = ggufs.smol(Path(name, "source.gguf"))
        for kind, flags in (("F16", "-c 2048"), ("Q8_0", "-c 8192"), ("Q4_K_M", "-c 3000 -ctk q8_0 -ctv q4_0 -fa on")):
            subprocess.run(
                ["llama-quantize", source, path := Path(name, "m.gguf"), kind], check=True, capture_output=True
            )
            report = doctor.check(command=f"llama-server -m {path} -ngl 0 {flags}", depth="static")
            _row(f"llama.cpp, SmolLM2 {kind}, `{flags}`", report.memory, *llama.buffers(path, *flags.split()))
