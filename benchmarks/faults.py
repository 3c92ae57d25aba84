"""Planted faults and sound models, through transformers, a real llama-server and a real vLLM server on the CPU.

ENGINE=llama.cpp,vllm narrows the engines, and CASE is a regular expression for the rows.
"""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.support import cpu_vllm, ggufs, planted
from tests.support.deploys import SMOL, cli_report

LARGER, BASE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# For each engine, a model and its flags. Those of llama.cpp are SmolLM2's quantization and flags.
SOUND = {
    "transformers": [
        SMOL,
        f"{SMOL} --quantize nf4",
        f"{SMOL} --quantize fp4",
        f"{SMOL} --max-total-tokens 96",
        f"{SMOL} --max-total-tokens 8192",
        LARGER,
        BASE,
        "openai-community/gpt2 --max-total-tokens 1024",
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m --dtype float32 --max-total-tokens 2048",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "google/flan-t5-small",
        EMBEDDER,
        "intfloat/e5-small-v2",
    ],
    "llama.cpp": ["F16", "Q8_0", "Q4_0", "Q4_K_M -c 2048", "F16 -c 2048 -fa on -ctk q8_0 -ctv q8_0"],
    "vllm": [
        SMOL,
        f"{SMOL} --max-model-len 96",
        f"{SMOL} --max-logprobs 0",
        BASE,
        "openai-community/gpt2",
        EMBEDDER,
        RERANKER,
    ],
}


def outcome(report: dict[str, Any]) -> str:
    """Gives the gravest thing that was said of the output, or else why it was not judged."""
    findings = [each for each in report["findings"] if each["depth"] == "warmup" or each["status"] == "fail"]
    for status in ("fail", "warn"):
        if found := next((each for each in findings if each["status"] == status and not each["ignored"]), None):
            return f"{status}: {found['summary'][:90]}"
    return "pass" if report["depth_reached"] == "warmup" else "incomplete"


def in_transformers(model: object, *flags: str) -> str:
    return outcome(cli_report("--device", "cpu", "--model-id", model, *flags)[1])


def in_llama_server(file: Path, *flags: str) -> str:
    return outcome(cli_report("--", "llama-server", "-m", file, "-ngl", "0", "-t", "1", *flags)[1])


def in_vllm(model: object, *flags: str) -> str:
    with cpu_vllm.serving(model, *flags) as server:
        return outcome(server.check()[1])


def converted(folder: Path) -> Path:
    return ggufs.smol(folder.with_suffix(".gguf"), folder=folder)


def quantized(scratch: Path, kind: str) -> Path:
    whole, file = scratch / "F16.gguf", scratch / f"{kind}.gguf"
    if not whole.exists():
        ggufs.smol(whole)
    if not file.exists():
        subprocess.run(["llama-quantize", whole, file, kind], check=True, capture_output=True)
    return file


def main() -> None:
    is_wanted = functools.partial(re.search, os.environ.get("CASE", ""))
    engines = os.environ.get("ENGINE", ",".join(SOUND)).split(",")
    runs = {"transformers": in_transformers, "llama.cpp": in_llama_server, "vllm": in_vllm}
    print("| Engine | Case | Outcome |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for engine in engines:
            for case in (each for each in SOUND[engine] if is_wanted(f"sound {each}")):
                model, *flags = case.split()
                found = runs[engine](quantized(scratch, model) if engine == "llama.cpp" else model, *flags)
                print(f"| {engine} | sound: {case} | {found} |", flush=True)
        for kind in (each for each in planted.FAULTS if is_wanted(f"fault {each}")):
            folder = planted.planted(kind, scratch / "planted")
            for engine in engines:
                flags = ["--max-model-len", "8192"] if engine == "vllm" else []  # a scaled rope asks for more cache
                found = runs[engine](converted(folder) if engine == "llama.cpp" else folder, *flags)
                print(f"| {engine} | {kind} | {found} |", flush=True)
            shutil.rmtree(folder)
