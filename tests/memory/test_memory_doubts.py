"""A doubt about memory has a direction and a size, and never waives a verdict."""

import json

import pytest

import doctor
from doctor.facts import GIB
from doctor.facts.machine import Ram
from tests.support import checkpoints
from tests.support.deploys import gpu, served

ONLY_ADD_A_LITTLE = [
    """--compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
    "--task generate",
    """--limit-mm-per-prompt '{"image": 2}'""",
    """--hf-overrides '{"use_cache": true}'""",
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
    "--decode-context-parallel-size 1 --enable-eplb --mamba-cache-mode all",
]


@pytest.mark.parametrize("flags", ONLY_ADD_A_LITTLE)
def test_weights_that_overflow_fail_whatever_is_in_doubt(llama_70b, flags):
    result = served("vllm 0.19.0", "L4", llama_70b, f"--max-model-len 4096 {flags}")
    assert result.root_cause == "memory.vram"


@pytest.mark.parametrize("flags", ONLY_ADD_A_LITTLE)
def test_what_fits_at_the_highest_bound_passes(llama_8b, flags):
    assert served("vllm 0.19.0", "H100", llama_8b, flags).statuses("memory.vram") == {"pass"}


def test_a_doubt_that_straddles_the_limit_warns_and_gives_its_size(llama_8b):
    flags = "--gpu-memory-utilization 0.84 --max-num-seqs 64"
    assert served("vllm 0.19.0", "L4", llama_8b, flags).statuses("memory.vram") == {"pass"}
    result = served("vllm 0.19.0", "L4", llama_8b, f"{flags} --kv-cache-dtype-skip-layers 0")
    assert result.statuses("memory.vram") == {"warn"}
    assert "--kv-cache-dtype-skip-layers: it may need up to 3.00 GiB more." in result.text("memory.vram")


def test_a_flag_that_only_saves_spares_what_overflows_and_leaves_a_pass_alone(llama_70b, llama_8b):
    def verdict(flags):
        return served("vllm 0.19.0", "H100", llama_70b, f"--max-model-len 4k {flags}").verdict

    assert verdict("--offload-group-size 4 --offload-num-in-group 3") == "warn"
    assert verdict("--offload-group-size 4") == verdict("--offload-backend auto") == "fail"
    assert served("vllm 0.19.0", "H100", llama_8b, "--offload-group-size 4").verdict == "pass"


def test_an_unbounded_doubt_denies_a_pass_but_not_a_failure(llama_70b, llama_8b):
    roomy = served("vllm 0.19.0", "H100", llama_8b, "--num-gpu-blocks-override 99999")
    assert roomy.statuses("memory.vram") == {"warn"}
    assert roomy.facts.plan.tightest.highest_bytes is None
    assert served("vllm 0.19.0", "H100", llama_70b, "--num-gpu-blocks-override 9").root_cause == "memory.vram"


def test_a_cache_that_may_shrink_is_not_saved_twice_where_the_engine_can_do_without_it(llama_70b):
    result = served("sglang 0.5.12", "H100", llama_70b, "--context-length 131072 --hybrid-kvcache-ratio 1")
    budget = result.facts.plan.tightest
    assert budget.kv_bytes == 40 * GIB
    assert budget.lowest_bytes > budget.weights_bytes
    assert result.root_cause == "memory.vram"


def test_a_gpu_that_shares_the_ram_needs_room_for_the_processes_too(llama_8b):
    def ram_statuses(gib):
        cards = [gpu("H100", unified=True, total_bytes=gib * GIB, free_bytes=gib * GIB)]
        ram = Ram(total_bytes=gib * GIB, available_bytes=gib * GIB)
        return served("vllm 0.19.0", cards, llama_8b, "--max-num-seqs 8", ram=ram).statuses("memory.ram")

    assert (ram_statuses(18), ram_statuses(24)) == ({"warn"}, {"pass"})


def test_weights_from_a_config_alone_are_in_doubt_both_ways(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.llama_config(**checkpoints.LLAMA_8B)))
    memory = doctor.check(tmp_path, gpu="H100", engine="vllm").memory
    assert memory.may_save_bytes == memory.may_add_bytes == pytest.approx(memory.weights_bytes / 10)


def test_a_cache_that_is_sized_by_hand_must_fit_whole(llama_8b):
    assert served("vllm 0.19.0", "L4", llama_8b, "--kv-cache-memory-bytes 40G").root_cause == "memory.vram"
    assert served("vllm 0.19.0", "L4", llama_8b, "--kv-cache-memory-bytes 4G").verdict == "pass"
