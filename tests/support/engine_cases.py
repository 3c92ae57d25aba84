"""Commands whose fate is known. `make test-engines` puts them to real engines, and CI replays what those answered."""

import json
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from doctor.pipeline.checking import with_plan
from doctor.runners.dry_run.key import key_of
from doctor.runners.dry_run.runner import read_answer
from tests.support.deploys import facts_of, judge_facts, machine

RECORDINGS = Path(__file__).parent.parent / "recordings"


class Case(NamedTuple):
    name: str
    arguments: str
    cause: str | None = None  # None for one that starts
    words: str = ""  # that the refusal must hold
    cards: tuple[str, ...] = ("H100",)


TWO = ("H100", "H100")
VLLM = (
    Case("plain", "{llama}"),
    Case("awq", "{awq}"),
    Case("block-fp8", "{fp8}"),
    Case("fp8-at-load", "{llama} --quantization fp8 --kv-cache-dtype fp8"),
    Case("tools", "{llama} --enable-auto-tool-choice --tool-call-parser llama3_json"),
    Case("adapter", "{llama} --enable-lora --lora-modules mine={adapter}"),
    Case("n-gram-draft", """{llama} --speculative-config '{{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}}'"""),
    Case("latent-attention", "{deepseek} --max-model-len 8192"),
    Case("tensor-parallel", "{qwen} -tp 2", cards=TWO),
    Case("pipeline", "{llama} -pp 2", cards=TWO),
    Case("data-and-experts", "{mixtral} -dp 2 --enable-expert-parallel", cards=TWO),
    Case("turing", "{small}", cards=("T4",)),
    Case("two-machines", "{llama} -tp 2 -pp 2 --nnodes 2 --node-rank 1 --headless --master-addr 10.0.0.1", cards=TWO),
    Case("template", "{llama} --chat-template '{{{{ messages[0].content }}}}'"),
    Case("template-that-refuses", """{llama} --chat-template '{{{{ raise_exception("Roles must alternate") }}}}'""", "model.files", "Roles must alternate"),
    Case("bad-choice", "{llama} --scheduling-policy lottery", "engine.flags", "lottery"),
    Case("no-such-template", "{llama} --chat-template /absent/chat.jinja", "engine.flags", "chat.jinja"),
    Case("draft-without-count", """{llama} --speculative-config '{{"method": "ngram"}}'""", "engine.flags", "num_speculative_tokens"),
    Case("cache-too-small", "{llama} --gpu-memory-utilization 0.19", "memory.vram"),
    Case("lacks-a-weight", "{lacks_a_norm}", "model.files", "input_layernorm"),
    Case("unknown-activation", "{unknown_activation}", "model.files", "wiggle"),
    Case("no-ray", "{llama} -tp 2 --distributed-executor-backend ray", "engine.packages", "ray", TWO),
)  # fmt: skip
FP8_ON_AMPERE = Case("fp8-cast-on-ampere", "{small} --kv-cache-dtype fp8 --attention-backend TRITON_ATTN", "quant.supported", "fp8e4nv", ("A100",))  # fmt: skip
FITTED_CONTEXT = Case("fitted-context", "{long_llama} --max-model-len -1", cards=("L4",))
# On Hopper it takes sgl-fa3, which packaging/engines.sh leaves out.
AMPERE = ("A100",)
SGLANG = (
    Case("plain", "{llama}", cards=AMPERE),
    Case("awq", "{awq}", cards=AMPERE),
    Case("triton-attention", "{qwen} --attention-backend triton", cards=AMPERE),
    Case("adapter", "{llama} --enable-lora --lora-paths mine={adapter}", cards=AMPERE),
    Case("tensor-parallel", "{qwen} --tp-size 2", cards=AMPERE * 2),
    Case("experts", "{mixtral} --tp-size 2 --ep-size 2", cards=AMPERE * 2),
    Case("pipeline", "{llama} --pp-size 2", cards=AMPERE * 2),
    Case("bad-choice", "{llama} --schedule-policy lottery", "engine.flags", "lottery", AMPERE),
    Case("lacks-a-weight", "{lacks_a_projection}", "model.files", "down_proj", AMPERE),
    Case("unknown-activation", "{unknown_activation}", "model.files", "wiggle", AMPERE),
    Case("no-flash-attention-3", "{llama}", "engine.packages", "sgl_fa3"),
)
PROGRAMS = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path"}
RELEASES = ("vllm-0.11.0", "vllm-0.19.0", "vllm-0.28.0", "vllm-0.35.0", "vllm-0.36.0", "sglang-1.0.1")


def cases_of(release):
    cases = VLLM if release.startswith("vllm") else SGLANG
    if release == "vllm-0.11.0":  # it installs Ray, and has no other way to several machines
        return [case for case in cases if case.name not in ("no-ray", "two-machines")]
    if release == "vllm-0.19.0":  # later releases refuse this before they compile
        return (*cases, FP8_ON_AMPERE)
    if release == "vllm-0.28.0":  # its FlashInfer cannot be imported by Python 3.11, and several ranks import it
        broken = {"cause": "engine.packages", "words": "flashinfer"}
        return [case._replace(**broken) if case.cards == TWO and not case.cause else case for case in cases]
    return (*cases, FITTED_CONTEXT) if release in ("vllm-0.35.0", "vllm-0.36.0") else cases


def facts_for(release, case, shelf, software):
    command = f"{PROGRAMS[release.partition('-')[0]]} {case.arguments.format_map(shelf)}"
    return facts_of(machine(*case.cards), software=software, command=command, depth="dry-run", assume_idle=True)


def with_answer(facts, answer):
    return with_plan(facts.request, replace(facts, dry_runs=(read_answer(answer, key_of(facts)),)))


def assert_holds(case, facts):
    """Looks only at what the engine said: the made-up machine's driver need not suit its binaries."""
    refusals = [finding for finding in judge_facts(facts).findings if finding.is_engines_refusal]
    assert facts.dry_run.outcome != "unknown", facts.dry_run.reason
    assert [finding.id for finding in refusals] == ([case.cause] if case.cause else []), refusals
    assert case.words in repr(refusals)


def recorded(release):
    return json.loads((RECORDINGS / f"{release}.json").read_text())
