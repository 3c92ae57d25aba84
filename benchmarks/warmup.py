"""The warm-up beside a bare script, and a 70B rehearsal beside the imports that it cannot avoid."""

import sys
import tempfile
from pathlib import Path

from benchmarks.timing import print_table, side_by_side
from tests.support import checkpoints
from tests.support.deploys import LLMDOCTOR, SMOL

# The same prompts, list and passage, with nothing judged.
BARE = f"""
import torch, transformers
from kernels_probe.warmup import copying
from kernels_probe.warmup.prompts import NEW_TOKENS, PASSAGE, PROMPTS
tokenizer = transformers.AutoTokenizer.from_pretrained({SMOL!r}, padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype="auto")
chats = [[{{"role": "user", "content": prompt}}] for prompt in PROMPTS]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
words = ", ".join(copying.WORDS)
listed = " ".join([words, *[PASSAGE] * copying.USUAL_PASSAGES, words[: len(words) // 2]])
with torch.no_grad():
    model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    model.generate(**tokenizer(listed, return_tensors="pt"), max_new_tokens=copying.NEW_TOKENS, do_sample=False)
    model(**tokenizer(PASSAGE, return_tensors="pt"))
"""


def main() -> None:
    check = [LLMDOCTOR, "check", "--device", "cpu", "--model-id"]
    warmups = {"a bare script": [sys.executable, "-c", BARE], "the default warm-up of SmolLM2": [*check, SMOL]}
    print_table(side_by_side(warmups, 3), "a bare script")
    with tempfile.TemporaryDirectory() as name:
        model = str(checkpoints.llama(Path(name), checkpoints.LLAMA_70B, shards=30))
        imports = "import torch and a model class"
        rehearsals = {
            imports: [sys.executable, "-c", "import torch; from transformers import LlamaForCausalLM"],
            "rehearsing Llama-70B in bfloat16": [*check, model, "--depth", "probe", "--ignore", "memory.ram"],
        }
        print_table(side_by_side(rehearsals, 3), imports)
