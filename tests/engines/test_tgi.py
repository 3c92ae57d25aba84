"""TGI's rules, each beside a healthy twin. The right values are from its source at each release's tag."""

import dataclasses
import shlex

import pytest
from msgspec.structs import replace

from doctor.engines.registry import engine_named
from doctor.engines.tgi.launcher import LauncherConfig
from doctor.facts import GIB
from doctor.facts.library import Library
from doctor.facts.stack import Stack, TorchBuild
from doctor.launch.spelling import CommandBuilder
from doctor.pipeline.request import make_request
from doctor.software.installed.hub_kernels import hub_kernels
from doctor.target import Target
from tests.support import checkpoints
from tests.support.deploys import engine_stack, gpu, judge, machine

SMALL = checkpoints.TINY | {"hidden": 512, "intermediate": 1024, "context": 131072}
LONG_8B = checkpoints.LLAMA_8B | {"context": 131072}
H100 = replace(gpu("H100"), name="NVIDIA H100 80GB HBM3")
VISION = {"vision_config": {"hidden_size": 64}}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture
def tgi(tmp_path_factory):
    def judged(version, flags="", cards=("A100",), env="", figures=SMALL, libraries=(), **config):
        folder = checkpoints.llama(tmp_path_factory.mktemp("m"), figures, **config)
        software = replace(engine_stack("tgi", version), libraries=libraries)
        command = f"{env} text-generation-launcher --model-id {folder} {flags}"
        return judge(machine(*cards), None, software, command=command)

    return judged


def rules(judged, status="fail"):
    return {finding.rule for finding in judged.facts.plan.objections if finding.status == status}


def gptq(**changes):
    return {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128} | changes}


@pytest.mark.parametrize(
    ("version", "method", "is_refused"),
    [
        ("3.3.7", "awq", True),
        ("3.3.7", "fp8", True),
        ("3.3.7", "compressed-tensors", True),
        ("2.3.0", "gptq", True),
        ("2.2.0", "gptq", False),
        ("3.3.7", "fbgemm_fp8", False),  # the launcher has no word for it, so it passes none on
    ],
)
def test_a_dtype_beside_a_stored_method(tgi, version, method, is_refused):
    stored = {"quantization_config": {"quant_method": method, "bits": 4}}
    assert ("dtype-or-quantize" in rules(tgi(version, "--dtype float16", **stored))) == is_refused
    assert not rules(tgi(version, **stored))


@pytest.mark.parametrize(
    ("version", "flags", "config", "prefill"),
    [
        ("3.3.7", "", {"model_type": "gemma3", **VISION}, 8000),
        ("3.3.7", "", {"model_type": "qwen2_5_vl", **VISION}, 10000),
        ("3.2.3", "", {"model_type": "llava_next", **VISION}, 4096),
        ("3.3.7", "", {"model_type": "qwen3"}, 4096),
        ("3.3.7", "--speculate 2", {}, 4096),
        ("2.4.1", "", {}, 4096),
    ],
)
def test_without_chunks_the_default_prefill_must_hold_the_input(tgi, version, flags, config, prefill):
    refused = tgi(version, f"{flags} --max-total-tokens 16384", **config)
    assert rules(refused) == {"prefill-holds-input"} and f"({prefill:,})" in refused.text("engine.flags")
    assert not rules(tgi(version, f"{flags} --max-total-tokens 16384 --max-batch-prefill-tokens 16384", **config))
    assert not rules(tgi(version, f"{flags} --max-total-tokens {prefill}", **config))
    assert not rules(tgi(version, flags, **config))


@pytest.mark.parametrize("config", [{}, {"model_type": "llava_next", **VISION}])
def test_with_chunks_the_input_may_pass_the_prefill(tgi, config):
    assert not rules(tgi("3.3.7", "--max-total-tokens 100000", **config))


def test_an_unset_total_is_the_prefill_where_prompts_stay_whole(tgi):
    assert rules(tgi("3.3.7", "--max-input-tokens 4096", env="ATTENTION=paged")) == {"input-below-total"}
    assert not rules(tgi("3.3.7", "--max-input-tokens 4095", env="ATTENTION=paged"))


@pytest.mark.parametrize(
    ("version", "name", "shards", "prefill"),
    [
        ("3.3.7", "NVIDIA H100 80GB HBM3", 1, 59_870),
        ("3.3.7", "NVIDIA H100 80GB HBM3", 2, 119_741),
        ("3.3.7", "NVIDIA A100-SXM4-80GB", 1, 20_755),
        ("3.3.7", "NVIDIA H100 PCIe", 1, 4096),
        ("3.1.0", "NVIDIA H200", 1, 65_791),
        ("3.0.2", "NVIDIA H200", 1, 4096),
    ],
)
def test_the_default_prefill_follows_the_cards_flops(tgi, version, name, shards, prefill):
    cards = [replace(gpu("H100", index), name=name) for index in range(shards)]
    found = tgi(version, f"--speculate 2 --max-total-tokens 131072 --num-shard {shards}", cards, figures=LONG_8B)
    assert f"--max-batch-prefill-tokens ({prefill:,})" in found.text("engine.flags")


def test_the_launcher_cuts_its_prefill_to_its_own_sum_of_the_memory():
    config = LauncherConfig(checkpoints.llama_config(**LONG_8B), reads_text_config=True)
    assert config.tokens_held_by(16 * GIB) == 10_496
    assert config.tokens_held_by(8 * GIB) is None


def test_activations_are_counted_for_the_computed_prefill(tgi):
    def activations(flags):
        return tgi("3.3.7", flags, [H100], figures=LONG_8B).facts.plan.tightest.overhead_parts["activations"]

    assert activations("") == pytest.approx(activations("--max-batch-prefill-tokens 4096") * 59_870 / 4096)


def test_the_warm_up_reserves_the_total_for_each_of_its_prompts(tgi):
    lengths = "--max-input-tokens 1000 --max-total-tokens 32000"
    assert tgi("3.3.7", lengths, [H100], figures=LONG_8B).root_cause == "memory.vram"
    for fixed in ("--max-batch-prefill-tokens 4096", "--max-batch-size 4"):
        assert tgi("3.3.7", f"{lengths} {fixed}", [H100], figures=LONG_8B).statuses("memory.vram") == {"pass"}


def test_the_warm_ups_cache_may_reach_into_the_wiggle_room(tgi):
    cards = [replace(H100, index=index, ordinal=index) for index in range(2)]
    flags = "--num-shard 2 --max-total-tokens 40000"
    assert tgi("3.3.7", flags, cards, figures=checkpoints.LLAMA_70B).statuses("memory.vram") == {"warn"}


@pytest.mark.parametrize(
    ("flags", "config"),
    [("--quantize bitsandbytes-nf4", {}), ("--quantize eetq", {}), ("", {"stored": "awq"}), ("", {"stored": "gptq"})],
)
def test_most_methods_need_tgis_own_code_for_the_model(tgi, flags, config):
    assert rules(tgi("3.3.7", flags, model_type="qwen3", **config)) == {"method-needs-own-code"}
    assert not rules(tgi("3.3.7", flags, model_type="qwen2", **config))


def test_transformers_is_given_only_8_bit_bitsandbytes(tgi):
    ignored, applied = (tgi("3.3.7", f"--quantize {name}", model_type="qwen3") for name in ("fp8", "bitsandbytes"))
    assert ignored.facts.plan.quantization is None and "method-is-applied" in rules(ignored, "warn")
    assert applied.facts.plan.quantization.method == "int8" and not rules(applied)


def test_a_model_without_code_of_its_own_is_sharded_from_3_0_2(tgi):
    def sharded(version):
        return tgi(version, "--num-shard 2", ["A100"] * 2, model_type="olmo2")

    assert rules(sharded("3.0.1")) == {"shards-need-flash"} and not rules(sharded("3.0.2"))


@pytest.mark.parametrize(
    ("card", "flags", "is_refused"),
    [
        ("T4", "--max-input-tokens 8000", True),
        ("T4", "--max-input-tokens 4096", False),
        ("T4", "--max-total-tokens 8000", False),  # the shards are not told an input limit that was not given
        ("A100", "--max-input-tokens 8000", False),
    ],
)
def test_a_window_needs_ampere_even_with_flashinfer(tgi, card, flags, is_refused):
    found = tgi("3.3.7", flags, [card], model_type="mistral", sliding_window=4096)
    assert found.facts.plan.attention.name == "flashinfer"
    assert rules(found) == ({"attention-has-window"} if is_refused else set())


def test_only_transformers_reads_stored_bitsandbytes(tgi):
    assert rules(tgi("3.3.7", quantization_config=BITSANDBYTES)) == {"reads-stored-scales"}
    assert not rules(tgi("3.3.7", model_type="qwen3", quantization_config=BITSANDBYTES))


@pytest.mark.parametrize(
    ("version", "env", "broken", "rule", "fixed"),
    [
        ("3.3.7", "", "--sharded --num-shard 2", "command-parses", "--sharded true --num-shard 2"),
        ("3.3.7", "", "--sharded 1 --num-shard 2", "command-parses", "--sharded false --num-shard 2"),
        ("3.3.7", "", "--sharded true", "shards-are-counted", "--num-shard 2"),
        ("3.3.7", "", "--trust-remote-code true", "switch-stands-alone", "--trust-remote-code"),
        ("3.3.7", "TRUST_REMOTE_CODE=1", "", "command-parses", "--trust-remote-code"),
        ("1.4.5", "", "--quantize fp8", "method-exists", "--quantize eetq"),
        ("1.1.0", "", "--quantize bitsandbytes --dtype float16", "dtype-or-quantize", "--quantize bitsandbytes"),
    ],
)
def test_what_the_launcher_refuses(tgi, version, env, broken, rule, fixed):
    assert rules(tgi(version, broken, ["A100"] * 2, env)) == {rule}
    assert not rules(tgi(version, fixed, ["A100"] * 2, env))


def test_a_built_command_gives_sharded_its_value():
    request = replace(make_request({"engine": "tgi", "model_id": "m"}, []), options={"sharded": True})
    words = shlex.split(CommandBuilder(request, engine_named("tgi").command_line).shell_line())
    assert words[-2:] == ["--sharded", "true"]


@pytest.mark.parametrize(
    ("version", "flags", "rule"),
    [
        ("2.3.1", "--max-batch-prefill-tokens 8192 --max-batch-total-tokens 4096", "batch-holds-sequence"),
        ("2.4.0", "--max-batch-prefill-tokens 8192 --max-batch-total-tokens 4096", None),
        ("3.3.7", "--max-batch-prefill-tokens 8192 --max-batch-total-tokens 4096", None),
        ("2.3.1", "--kv-cache-dtype fp8_e5m2", "flag-exists"),
        ("2.4.0", "--kv-cache-dtype fp8_e5m2", None),
    ],
)
def test_rules_that_came_or_went(tgi, version, flags, rule):
    assert rules(tgi(version, flags)) == ({rule} if rule else set())


def test_a_padded_model_still_needs_a_batch_that_holds_the_prefill(tgi):
    flags = "--max-batch-prefill-tokens 8192 --max-batch-total-tokens 4096"
    assert rules(tgi("3.3.7", flags, model_type="opt")) == {"batch-holds-sequence"}


def test_an_old_release_must_be_told_the_stored_method(tgi):
    assert rules(tgi("1.4.5", stored="awq")) == {"method-is-detected"}
    assert not rules(tgi("1.4.5", "--quantize awq", stored="awq")) | rules(tgi("2.0.0", stored="awq"))


def test_the_gptq_kernels_read_awq_weights(tgi):
    assert not rules(tgi("3.3.7", "--quantize gptq", stored="awq"))
    assert rules(tgi("3.3.7", "--quantize awq", stored="gptq")) == {"method-matches-checkpoint"}


@pytest.mark.parametrize(("version", "share"), [("3.0.0", 0.95), ("3.1.0", 0.93), ("3.2.3", 0.93), ("3.3.0", 0.9)])
def test_the_wiggle_room_of_each_release(tgi, version, share):
    assert tgi(version).facts.plan.tightest.available_bytes == pytest.approx(share * gpu("A100").total_bytes)


@pytest.mark.parametrize(
    ("version", "value", "is_refused"), [("3.3.7", "1", True), ("3.3.7", ".98", False), ("2.2.0", "1", False)]
)
def test_a_stated_wiggle_room_is_below_one(tgi, version, value, is_refused):
    assert bool(rules(tgi(version, env=f"TGI_WIGGLE_ROOM={value}"))) == is_refused


@pytest.mark.parametrize(
    ("version", "card", "attention"),
    [
        ("2.1.1", "A100", "flash_attention_2"),
        ("2.2.0", "A100", "flashdecoding"),
        ("2.3.1", "A100", "flashdecoding"),
        ("2.3.1", "T4", "flash_attention_1"),
        ("2.4.0", "A100", "flashinfer"),
    ],
)
def test_gemma_2s_attention(tgi, version, card, attention):
    assert tgi(version, cards=[card], model_type="gemma2").facts.plan.attention.name == attention


@pytest.mark.parametrize("flags", ["", "--dtype float16"])
def test_llama_4_is_always_in_bfloat16(tgi, flags):
    assert tgi("3.3.7", flags, model_type="llama4").facts.plan.dtype == "bfloat16"


def libraries(*names):
    return tuple(Library(name=name, path=f"/{name}", is_root=True) for name in names)


def test_the_rotary_kernel_comes_from_the_hub_from_3_1_1(tgi):
    both = libraries("rotary_emb.so", "hub-rotary/_rotary.abi3.so")
    assert tgi("3.1.0", libraries=both).facts.plan.launched == ("rotary_emb.so",)
    seen, unseen = (tgi("3.1.1", libraries=each).facts.plan for each in (both, both[:1]))
    assert seen.launched == ("hub-rotary/_rotary.abi3.so",) and not seen.not_checked
    assert unseen.launched == () and "HF_KERNELS_CACHE" in unseen.not_checked[0]


def test_only_the_hub_kernels_for_this_torch_are_read(tmp_path):
    here = Target.here()
    for variant in ("torch27-cxx11-cu128", "torch26-cxx98-cu124"):
        build = tmp_path / "models--kernels-community--rotary/snapshots/1/build"
        module = build / f"{variant}-{here.platform.arch}-linux" / "rotary"
        module.mkdir(parents=True)
        (module / "_rotary.abi3.so").touch()
    target = dataclasses.replace(here, env={"HF_KERNELS_CACHE": str(tmp_path)})
    [(name, path)] = hub_kernels(Stack(torch=TorchBuild("2.7.0+cu128", (12, 8))), target)
    assert name == "hub-rotary/_rotary.abi3.so" and "torch27" in path


@pytest.mark.parametrize(
    ("version", "card", "config", "launched", "needs_triton"),
    [
        ("2.2.0", "A100", gptq(sym=True, desc_act=True), ("marlin_kernels/_m.so",), False),
        ("2.2.0", "A100", gptq(), ("exllamav2_kernels.so",), False),
        ("2.2.0", "A100", gptq(desc_act=True), (), True),
        ("2.2.0", "A100", gptq(bits=8), (), True),
        ("2.0.4", "T4", gptq(), (), True),
        ("1.3.3", "A100", gptq(desc_act=True), ("exllamav2_kernels.so",), False),
    ],
)
def test_the_kernel_for_gptq(tgi, version, card, config, launched, needs_triton):
    present = libraries("marlin_kernels/_m.so", "exllamav2_kernels.so")
    plan = tgi(version, "--quantize gptq", [card], libraries=present, **config).facts.plan
    assert (plan.launched, bool(plan.compiles and plan.compiles.certain)) == (launched, needs_triton)
