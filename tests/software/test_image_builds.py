"""What an image is built for."""

import pytest

from doctor.facts.stack import Stack
from doctor.machines.what_if import what_if_machine
from tests.support.deploys import judge, machine

AMD = "--device /dev/kfd --device /dev/dri"
TGI = "ghcr.io/huggingface/text-generation-inference:3.3.5"
SGLANG = "python3 -m sglang.launch_server --model /m"


def in_image(model, card, words, **settings):
    hardware = what_if_machine(card, None) if card else machine()
    return judge(hardware, None, Stack(), command=f"docker run --ipc host -v {model}:/m {words}", **settings)


@pytest.mark.parametrize(
    ("card", "words", "device", "status", "said"),
    [
        (None, "vllm/vllm-openai-cpu:latest-x86_64 --model /m", "cpu", "skip", "a CPU deploy"),
        (None, f"{TGI}-intel-cpu --model-id /m", "cpu", "skip", "a CPU deploy"),
        ("H100", "vllm/vllm-openai-cpu --model /m", "cpu", "skip", "a CPU deploy"),
        ("MI300A", "--privileged vllm/vllm-openai-cpu --model /m", "cpu", "skip", "a CPU deploy"),
        ("H100", "--gpus all vllm/vllm-openai-cpu --model /m", "cpu", "warn", "built for the CPU"),
        ("H100", "--gpus all acme/vllm-cpu-offload --model /m", "cuda", "pass", "H100"),
        ("H100", "--gpus all vllm/vllm-openai:v0.11.0 --model /m", "cuda", "pass", "H100"),
        ("H100", "--gpus all vllm/vllm-openai-rocm --model /m", "rocm", "fail", "image for CUDA"),
        ("MI300X", f"{AMD} vllm/vllm-openai-rocm --model /m", "rocm", "pass", "MI300X"),
        ("MI300X", f"{AMD} lmsysorg/sglang:v0.5.9-rocm700-mi30x {SGLANG}", "rocm", "pass", "MI300X"),
        ("MI300X", f"{AMD} vllm/vllm-openai --model /m", "cuda", "fail", "image for ROCm"),
        ("MI300X", f"{AMD} lmsysorg/sglang:v0.5.5.post1 {SGLANG}", "cuda", "fail", "image for ROCm"),
        ("MI300X", f"{AMD} lmsysorg/sglang {SGLANG}", "cuda", "fail", "image for ROCm"),
        ("MI300X", "rocm/vllm vllm serve /m", "rocm", "fail", "/dev/kfd"),
        (None, f"{AMD} acme/server vllm serve /m", "rocm", "fail", "no AMD GPU"),
        (None, "rocm/vllm vllm serve /m", "rocm", "fail", "no AMD GPU"),
        (None, "--gpus all vllm/vllm-openai --model /m", "cuda", "fail", "no NVIDIA GPU or driver"),
    ],
)
def test_an_image_is_judged_for_what_it_is_built_for(tiny, card, words, device, status, said):
    result = in_image(tiny, card, words)
    assert (result.facts.plan.device, result.statuses("gpu.visible")) == (device, {status})
    assert said in result.text("gpu.visible")
    assert "Container Toolkit" not in result.text("gpu.visible")
    assert result.root_cause == ("gpu.visible" if status == "fail" else None)


@pytest.mark.parametrize("options", ["", "--privileged"])
def test_a_cuda_image_without_gpus_is_still_told_how_to_get_them(tiny, options):
    assert "--gpus all" in in_image(tiny, "H100", f"{options} acme/vllm --model /m").text("gpu.visible")


def test_a_cpu_image_fails_where_a_gpu_was_demanded(tiny):
    assert in_image(tiny, None, "vllm/vllm-openai-cpu --model /m", device="cuda").root_cause == "gpu.visible"


@pytest.mark.parametrize(("card", "verdict"), [("MI300X", "pass"), ("MI355X", "warn")])
def test_sglangs_image_for_one_instinct_card_warns_on_another(tiny, card, verdict):
    result = in_image(tiny, card, f"{AMD} lmsysorg/sglang:v0.5.9-rocm700-mi30x {SGLANG}")
    assert (result.verdict, "tagged mi35x" in result.text("gpu.kernels")) == (verdict, verdict == "warn")


def test_sglangs_aiter_is_refused_on_nvidia(tiny):
    result = in_image(tiny, "H100", f"--gpus all lmsysorg/sglang:v0.5.9 {SGLANG} --attention-backend aiter")
    assert result.root_cause == "attention.supported"
