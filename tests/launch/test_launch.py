"""Launch commands, as people really type them."""

import shlex

import pytest

from doctor.engines.registry import command_builder_for
from doctor.errors import UsageError
from doctor.pipeline.request import make_request


def request(line, **settings):
    return make_request(settings, shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve acme/m -tp 2 --max-model-len 8K --dtype half",
        "/opt/env/bin/vllm serve --port 1 --enable-prefix-caching acme/m --tensor_parallel_size=2 --max-model-len 8192 --dtype float16",
        "python3.12 -u -m vllm.entrypoints.openai.api_server --model acme/m --tensor-parallel 2 --max-model-len 8192 --dtype half",
        "env -u X A=1 nohup vllm serve acme/m -tp 4 -tp 2 --max-model-len 8K --dtype=half",
        """bash -lc 'set -e; export N=2; ldconfig && exec vllm serve "acme/m" -tp $N --max-model-len ${L:-8K} --dtype half > log 2>&1'""",
        "'vllm serve acme/m -tp 2 \\\n --max-model-len 8K --dtype half | tee log # fast'",
        "uv run vllm serve acme/m -tp 2 --max-model-len 8K --dtype half -q None",
        "docker run --entrypoint bash vllm/vllm-openai -c 'A=1 vllm serve acme/m -tp 2 --max-model-len 8K --dtype half'",
        "text-generation-launcher --model-id acme/m --num-shard 2 --max-total-tokens 8192 --dtype float16 --json-output",
        "MODEL_ID=acme/m NUM_SHARD=2 DTYPE=bfloat16 text-generation-launcher --max-total-tokens 8192 --dtype float16",
        "python -m sglang.launch_server --model-path acme/m --tp 2 --context-length 8192 --dtype half",
        "sudo docker run -itd --gpus all -p80:80 -e A vllm/vllm-openai:v0.11.0 --model acme/m -tp 2 --max-model-len 8K --dtype half",
    ],
)
def test_each_spelling_means_the_same(line):
    found = request(line)
    assert (found.model_id, found.num_shard, found.max_total_tokens, found.dtype) == ("acme/m", 2, 8192, "float16")
    assert (found.launch.refused, found.launch.unmodelled) == ((), ())
    again = make_request({}, ["sh", "-c", command_builder_for(found).shell_line()])
    assert (again.container is None, again.quantize) == (found.container is None, None)
    assert (again.engine, again.model_id, again.num_shard, again.dtype) == (found.engine, "acme/m", 2, "float16")


@pytest.mark.parametrize(
    ("line", "settings", "expected"),
    [
        ("vllm serve m -q awq_marlin", {"quantize": "awq_marlin"}, "awq_marlin"),
        ("vllm serve m -q awq_marlin", {"quantize": "awq"}, "awq_marlin"),
        ("vllm serve m -q brand_new", {"quantize": "brand_new"}, "brand_new"),
        ("vllm serve m -q bitsandbytes", {"quantization": "bitsandbytes"}, "nf4"),
        ("", {"engine": "vllm", "quantize": "experts_int8"}, "experts_int8"),
        ("", {"engine": "sglang", "quantize": "w8a8_fp8"}, "w8a8_fp8"),
        ("", {"quantize": "awq_marlin"}, "awq"),
    ],
)
def test_an_engines_own_word_is_taken_by_the_doctors_option_too(line, settings, expected):
    assert request(line, **settings).quantize == expected


def test_python_takes_every_spelling_that_the_command_line_does():
    found = request("", model="m", tp=2, context="8k", quantization="nf4")
    assert (found.model_id, found.num_shard, found.max_total_tokens, found.quantize) == ("m", 2, 8000, "nf4")
    with pytest.raises(UsageError, match="set twice"):
        request("", tp=2, num_shard=2)


def test_a_fix_for_a_container_with_an_entrypoint_names_the_program_once():
    found = request("docker run --entrypoint vllm vllm/vllm-openai serve m")
    assert command_builder_for(found).shell_line() == "docker run --entrypoint env vllm/vllm-openai vllm serve m"


def test_bitsandbytes_means_what_each_engine_means_by_it():
    assert request("vllm serve m -q bitsandbytes").quantize == "nf4"
    assert request("--quantize bitsandbytes --model-id m", engine="tgi").quantize == "int8"
    assert make_request({"engine": "vllm", "quantize": "bitsandbytes"}).quantize == "nf4"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_yaml_config(tmp_path, encoding):
    text = "model: acme/m\r\nmax_model_len: 4096\r\nenforce-eager: true\r\ndtype: half\r\nspeculative-config: {model: acme/d}\r\n"
    (tmp_path / "serve.yaml").write_text(text, encoding=encoding, newline="")
    found = request(f"sh -c 'cd {tmp_path} && vllm serve --config serve.yaml --dtype bfloat16'")
    assert (found.model_id, found.max_total_tokens, found.dtype, found.options["eager"]) == (
        "acme/m",
        4096,
        "bfloat16",
        True,
    )
    assert [(each.role, each.id) for each in found.companions] == [("draft", "acme/d")]


def test_every_flag_is_modelled_harmless_or_listed():
    launch = request(
        "vllm serve m --api-key k --kv-transfer-config '{}' --brand-new 3 --no-enable-prefix-caching"
    ).launch
    assert (launch.unmodelled_memory, launch.unmodelled) == (("--kv-transfer-config",), ("--brand-new",))


@pytest.mark.parametrize(
    "arguments", ["--dtype fp16", "-tp 0", "--max-model-len lots", "--gpu-memory-utilization 90", "extra", "-q"]
)
def test_what_the_engine_would_refuse_is_kept_for_the_verdict(arguments):
    assert len(request(f"vllm serve m {arguments}").launch.refused) == 1


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("lmdeploy serve", {}, "cannot tell the engine"),
        ("vllm serve m", {"engine": "tgi"}, "the command starts vllm"),
        ("vllm serve m --max-model-len 8k", {"max_total_tokens": 4096}, "the launch command sets 8000"),
        ("sh -c 'vllm serve $NO_SUCH_VARIABLE'", {}, "NO_SUCH_VARIABLE, which is not set"),
        ("sh -c 'vllm serve $(cat model)'", {}, "runs a command"),
        ('sh -c "vllm serve \'m"', {}, "never closed"),
        ("vllm serve --config /no/such.yaml", {}, "cannot be read"),
        ("docker run --shm-size lots vllm/vllm-openai", {}, "not a size"),
        ("docker run --gpus all", {}, "names no image"),
    ],
)
def test_a_command_that_cannot_be_read_says_why(line, settings, message):
    with pytest.raises(UsageError, match=message):
        request(line, **settings)


@pytest.mark.parametrize(
    ("engine", "name", "word", "meaning"),
    [
        ("vllm", "quantize", "Experts-Int8", "experts_int8"),
        ("vllm", "quantize", "AWQ-Marlin", "awq_marlin"),
        ("vllm", "quantize", "BitsAndBytes", "nf4"),
        ("vllm", "quantize", "None", None),
        ("vllm", "attention", "torch-sdpa", "sdpa"),
        ("sglang", "quantize", "w8a8_int8", "w8a8_int8"),
        ("tgi", "quantize", "bitsandbytes", "int8"),
        ("tgi", "quantize", "awq_marlin", "awq"),
    ],
)
def test_an_engines_own_words_are_taken_in_any_case(engine, name, word, meaning):
    assert getattr(request("", engine=engine, **{name: word}), name) == meaning


def test_an_unknown_word_is_answered_with_the_engines_own_too():
    with pytest.raises(UsageError, match=r"Did you mean experts_int8\? They are nf4, .* experts_int8, "):
        request("", engine="vllm", quantize="expert_int8")


def test_a_container_is_described_and_its_paths_are_followed(tmp_path):
    found = request(
        f"""docker run -d --name tgi --gpus '"device=1,2"' --shm-size=1g -m 16g -v {tmp_path}:/data:ro -e MAX_TOTAL_TOKENS=512"""
        " ghcr.io/huggingface/text-generation-inference:2.2.0 --model-id /data/m"
    )
    assert (found.engine, found.engine_version, found.model_id, found.max_total_tokens) == (
        "tgi",
        "2.2.0",
        f"{tmp_path}/m",
        512,
    )
    assert (found.container.gpus, found.container.shm_bytes, found.container.memory_bytes) == (
        "device=1,2",
        2**30,
        2**34,
    )


def test_a_command_is_built_in_the_engines_own_flags():
    settings = {"model_id": "acme/m", "quantize": "nf4", "max_total_tokens": 4096, "num_shard": 2}
    built = {
        engine: " ".join(command_builder_for(make_request(settings | {"engine": engine})).server_arguments())
        for engine in ("vllm", "tgi", "sglang")
    }
    assert built == {
        "vllm": "acme/m --quantization bitsandbytes --max-model-len 4096 --tensor-parallel-size 2",
        "tgi": "--model-id acme/m --quantize bitsandbytes-nf4 --max-total-tokens 4096 --num-shard 2",
        "sglang": "--model-path acme/m --quantization bitsandbytes --context-length 4096 --tp-size 2",
    }


@pytest.mark.parametrize("arguments", ["--ctx-size=512", "--no-mmap true", "-sm foo"])
def test_llama_server_has_a_plainer_grammar(arguments):
    assert len(request(f"llama-server -m m.gguf -fa on {arguments}").launch.refused) == 1


def test_only_the_engines_own_images_are_tagged_with_its_version():
    assert request("docker run nvcr.io/nvidia/vllm:25.09-py3 vllm serve m").engine_version is None


def test_llama_cpps_unified_cache_is_modelled():
    assert request("llama-server -m m.gguf --kv-unified").options == {"shares_cache": True}
