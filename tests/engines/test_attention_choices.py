"""Which attention kernel each engine takes, and that a guess at it fails nothing."""

import pytest
from msgspec.structs import replace

from tests.support import checkpoints
from tests.support.checkpoints import TINY
from tests.support.deploys import gpu, served

B200 = [replace(gpu("H100"), name="B200", capability=(10, 0))]


@pytest.fixture
def model(tmp_path):
    def build(head=128, sinks=False, **config):
        figures = TINY | {"hidden": 4 * head}
        tensors = checkpoints.llama_tensors(**figures)
        tensors |= {f"model.layers.{layer}.self_attn.sinks": ("BF16", [4]) for layer in range(2) if sinks}
        return checkpoints.write(tmp_path, checkpoints.llama_config(**figures) | config, tensors)

    return build


@pytest.mark.parametrize(
    ("engine", "cards", "traits", "kernel"),
    [
        ("vllm 0.11.0", "A100", {"head": 80}, "flex_attention"),
        ("vllm 0.19.0", "A100", {"head": 80}, "flash_attention_2"),
        ("vllm 0.19.0", B200, {}, "flashinfer"),
        ("vllm 0.19.0", "T4", {}, "flashinfer"),
        ("vllm 0.28.0", "T4", {}, "triton"),
        ("vllm 0.19.0", "A100", {"sinks": True}, "triton"),
        ("vllm 0.19.0", "H100", {"sinks": True}, "flash_attention_3"),
        ("vllm 0.19.0", "H100", {"head": 512}, "triton"),
        ("sglang 1.0.1", B200, {}, "trtllm_mha"),
        ("sglang 0.5.3", B200, {}, "flashinfer"),
        ("sglang 1.0.1", "A100", {"sinks": True}, "triton"),
        ("sglang 1.0.1", "H100", {"head": 512}, "triton"),
        ("sglang 1.0.1", "H100", {"index_head_dim": 128}, "nsa"),
    ],
)
def test_the_kernel_is_the_one_that_the_engine_would_take(model, engine, cards, traits, kernel):
    result = served(engine, cards, model(**traits))
    assert result.facts.plan.attention.name == kernel
    assert result.statuses("attention.supported") == {"pass"}


def test_only_a_kernel_that_was_asked_for_can_fail(model):
    guessed = served("sglang 1.0.1", "H100", model(), "--dtype float32")
    assert guessed.statuses("attention.supported") == {"warn"}
    asked = served("sglang 1.0.1", "H100", model(), "--dtype float32 --attention-backend fa3")
    assert asked.root_cause == "attention.supported"


@pytest.mark.parametrize("engine", ["vllm 0.19.0", "sglang 0.5.16"])
def test_sparse_attention_before_hopper_warns(model, engine):
    assert served(engine, "A100", model(index_head_dim=128)).statuses("attention.supported") == {"warn"}


@pytest.mark.parametrize(
    ("engine", "back_end", "latent", "refusing", "taking"),
    [("sglang 1.0.1", "fa3", {}, B200, "H100"), ("vllm 0.35.0", "CUTLASS_MLA", {"kv_lora_rank": 512}, "H100", B200)],
)
def test_a_named_back_end_may_be_for_one_generation_alone(model, engine, back_end, latent, refusing, taking):
    folder, flags = model(**latent), f"--attention-backend {back_end}"
    assert served(engine, refusing, folder, flags).statuses("attention.supported") == {"fail"}
    assert served(engine, taking, folder, flags).statuses("attention.supported") == {"pass"}


def test_a_latent_back_end_needs_a_latent_model(model):
    assert served("vllm 0.35.0", "H100", model(), "--attention-backend FLASHMLA").root_cause == "attention.supported"
