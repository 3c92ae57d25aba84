"""Whatever a checkpoint's JSON holds, the answer is a report."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from doctor.models import keys
from doctor.pipeline.plugins import load_checks
from doctor.pipeline.reporting import report_of
from doctor.report.redaction.redact import redacted
from tests.support import checkpoints, startable
from tests.support.deploys import cli_report, engine_stack, finding, judge, machine

CONFIG = checkpoints.llama_config(**checkpoints.TINY)
FILES = ("config.json", "tokenizer_config.json", "generation_config.json", "model.safetensors.index.json")
FUZZ = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")),
    deadline=None,
    database=None,
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("value", "words"),
    [("[" * 900 + "]" * 900, "levels deep"), ("9" * 5000, "digits"), ('"\\ud800"', "lone surrogate")],
    ids=["deep", "long", "surrogate"],
)
def test_json_that_python_cannot_carry(tmp_path, file, value, words):
    (checkpoints.llama(tmp_path, shards=2) / file).write_text(f'{{"a": {value}}}')
    result = judge(machine(), tmp_path)
    assert f"{file} is malformed" in result.text("model.files")
    assert words in result.text("model.files")


def test_what_real_configs_hold_is_no_damage(tmp_path):
    folder = checkpoints.llama(tmp_path, name="🦙", time_step_limit=[0, float("inf")], model_max_length=10**30)
    assert judge(machine(), folder).statuses("model.files") == {"pass"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "neither model_type nor architectures"),
        (CONFIG | {"rope_scaling": {"factor": [2]}}, "rope_scaling.factor is [2]"),
        (CONFIG | {"rope_scaling": "yarn"}, "rope_scaling is 'yarn'"),
        (CONFIG | {"num_hidden_layers": True}, "num_hidden_layers is True"),
        (CONFIG | {"model_type": ["llama"]}, "model_type is ['llama']"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(tiny, config, words):
    (tiny / "config.json").write_text(json.dumps(config))
    code, report = cli_report("--model-id", tiny, "--gpu", "H100")
    assert (code, report["root_cause"]) == (1, "model.files")
    assert words in finding(report, "model.files")["evidence"][0]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('{"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}', "not a safetensors header"),
        ('{"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 4]}', "do not hold [2, 2]"),
        ("[" * 100_000, "not a safetensors header"),
    ],
    ids=["negative", "short", "deep"],
)
def test_a_header_that_safetensors_refuses(tiny, entry, words):
    header = f'{{"a": {entry}}}'.encode()
    (tiny / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    assert words in judge(machine(), tiny).text("model.files")


KEYS = st.sampled_from(
    sorted(
        {*CONFIG, *startable.DEEPSEEK_V3, *keys.EXPERTS, *keys.KV_HEADS, *keys.HEAD_DIM}
        | {"text_config", "vision_config", "auto_map", "layer_types", "hybrid_override_pattern", "sliding_window"}
        | {"quantization_config", "rope_parameters", "is_encoder_decoder", "mamba_d_state", "attn_config", "dtype"}
        | {"transformers_version", "num_nextn_predict_layers", "mlp_layer_types", "attn_layer_period", "o_lora_rank"}
    )
)
INNER_KEYS = KEYS | st.sampled_from(
    [
        *("factor", "rope_type", "quant_method", "bits", "group_size", "config_groups", "weights", "ignore", "targets"),
        *("weight_map", "AutoTokenizer", "tokenizer_class", "quantization", "quant_algo", "weight_block_size", "depth"),
    ]
)
WORDS = st.sampled_from(["", "awq", "fp8", "yarn", "re:(", "a.b\0", "x" * 300 + ".y", "mamba", "NVFP4", "\ud800"])
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | WORDS | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(INNER_KEYS, inner), max_leaves=5
)


def report_on(folder, engine):
    software = engine_stack("vllm", "0.35.0") if engine == "vllm" else None
    result = judge(machine("H100"), folder, software, engine=engine, trust_remote_code=True)
    return redacted(report_of(result.facts, load_checks(), result.findings))


@FUZZ
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=3), st.booleans(), st.sampled_from(["transformers", "vllm"]))
def test_any_config_gets_a_verdict(tmp_path_factory, changes, has_weights, engine):
    folder = checkpoints.write(
        tmp_path_factory.mktemp("m"), CONFIG | changes, checkpoints.llama_tensors(**checkpoints.TINY)
    )
    if not has_weights:
        (folder / "model.safetensors").unlink()
    assert report_on(folder, engine).verdict in ("pass", "warn", "fail")


@FUZZ
@given(
    st.sampled_from([*FILES[1:], "quantize_config.json", "hf_quant_config.json", "tokenizer.json"]),
    st.dictionaries(INNER_KEYS, VALUES, max_size=3) | VALUES,
)
def test_any_other_json_file_gets_a_verdict(tmp_path_factory, file, content):
    folder = checkpoints.llama(tmp_path_factory.mktemp("m"), shards=2)
    (folder / file).write_text(json.dumps(content))
    assert report_on(folder, "vllm").verdict in ("pass", "warn", "fail")
