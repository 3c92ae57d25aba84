"""Made-up models and builds of Ollama."""

from doctor.facts.stack import InstalledEngine, Stack
from tests.support import ggufs
from tests.support.deploys import judge, machine

EIGHT_B = {"layers": 32, "context": 131072, "hidden": 4096, "intermediate": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256}  # fmt: skip
KV_BYTES = 2 * 32 * 1024 * 2  # for each token
LIBRARY = "registry.ollama.ai/library"
OFFICIAL = ("cuda_v12/libggml-cuda.so", "cuda_v13/libggml-cuda.so", "vulkan/libggml-vulkan.so")


def weights(path, architecture="llama", window=None, **figures):
    def change(made):
        made.add_tokenizer_model("gpt2")
        if window:
            made.add_sliding_window(window)

    return ggufs.sparse(path, EIGHT_B | figures, architecture=architecture, change=change)


def build(back_ends=OFFICIAL, version="0.24.0", **more):
    return Stack(engines={"ollama": InstalledEngine(version=version, back_ends=back_ends, **more)})


def served(cards="A100", variables="", model="big", software=None, **settings):
    hardware = machine(*cards.split()) if isinstance(cards, str) else cards
    assignments = " ".join(f"OLLAMA_{each}" for each in variables.split())
    return judge(hardware, model, software or build(), command=f"env {assignments} ollama serve", **settings)


def rules(judged, status="warn"):
    return {finding.rule for finding in judged.findings if finding.status == status and finding.rule}
