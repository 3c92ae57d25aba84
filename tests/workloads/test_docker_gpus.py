"""A container's GPUs and entrypoint are read as Docker and NVIDIA's toolkit read them."""

import pytest

import doctor
from doctor.facts.stack import Stack
from tests.support.deploys import gpu, judge, judged, machine

UUIDS = ("GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "GPU-89aa0c11-0000-4106-c12f-20bd9faed9f6")
MIG_UUID = "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f"
TWO = machine(*(gpu("A100", index, uuid=uuid) for index, uuid in enumerate(UUIDS)))
SLICED = machine(*(gpu("A100", 0, uuid=f"MIG-{number}a", mig="instance") for number in range(2)))


@pytest.fixture
def run(llama_8b):
    def judged_on(hardware, options, flags=""):
        command = f"docker run {options} --ipc host -v {llama_8b}:/m vllm/vllm-openai --model /m {flags}"
        if isinstance(hardware, str):
            return judged(doctor.check(command=command, gpu=hardware, depth="static"))
        return judge(hardware, None, Stack(), command=command)

    return judged_on


@pytest.mark.parametrize(
    ("options", "flags", "status", "words"),
    [
        ("""--gpus '"device=0,1"'""", "-tp 2", "pass", "2 x"),
        ("--gpus device=1", "", "pass", "1 x"),
        ("--gpus count=2,driver=nvidia", "-tp 2", "pass", "2 x"),
        ('--gpus "device=0,1"', "-tp 2", "fail", "the device 0 and a count"),
        ("--gpus=device=0,1", "", "warn", "the device 0 and a count"),
        (f"--gpus device={','.join(UUIDS)}", "", "fail", "as a count"),
        ("--gpus devices=0", "", "fail", "no key 'devices'"),
        ("""--gpus 'device="0,1"'""", "", "fail", "not a line of CSV"),
        ("--gpus all,capabilities=compute,utility", "", "fail", "reads 'utility' as a count"),
        ("--gpus capabilities=compute", "-tp 2", "fail", "1 of the 2"),
        ("""--gpus 'all,"capabilities=compute,utility"'""", "-tp 2", "pass", "2 x"),
        ("--gpus all,capabilities=utility", "", "fail", "not for CUDA"),
        ("--gpus all -e NVIDIA_DRIVER_CAPABILITIES=utility", "", "fail", "not for CUDA"),
        ("--gpus all,capabilities=compute -e NVIDIA_DRIVER_CAPABILITIES=utility", "", "pass", "1 x"),
        ("--gpus all -e NVIDIA_DRIVER_CAPABILITIES=all", "", "pass", "1 x"),
        ("--runtime nvidia -e NVIDIA_DRIVER_CAPABILITIES=utility", "", "warn", "not for CUDA"),
        ("--device nvidia.com/gpu=all -e NVIDIA_DRIVER_CAPABILITIES=utility", "", "pass", "1 x"),
    ],
)
def test_a_request_for_gpus(run, options, flags, status, words):
    result = run(TWO, options, flags)
    assert result.statuses("gpu.visible") == {status}
    assert words in result.text("gpu.visible")


@pytest.mark.parametrize(("capabilities", "status"), [("gpu, utility", "fail"), ("gpu, utility, compute", "pass")])
def test_composes_capabilities(tmp_path, llama_8b, capabilities, status):
    (tmp_path / "compose.yaml").write_text(
        f"services:\n  llm:\n    image: vllm/vllm-openai\n    command: --model /m\n    volumes: ['{llama_8b}:/m']\n"
        f"    deploy: {{resources: {{reservations: {{devices: [{{capabilities: [{capabilities}]}}]}}}}}}"
    )
    (report,) = doctor.check(file=str(tmp_path / "compose.yaml"), gpu="H100", depth="static").reports
    assert judged(report).statuses("gpu.visible") == {status}


@pytest.mark.parametrize(
    "options", ["--device nvidia.com/gpu={}", "--gpus device={}", "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES={}"]
)
def test_a_mig_slice_is_named_by_two_indexes(run, options):
    assert [each.uuid for each in run(SLICED, options.format("0:1")).facts.machine.gpus] == ["MIG-1a"]
    assert run(SLICED, options.format("0:2")).statuses("gpu.visible") == {"fail"}
    assert run("H100:3g.40gb", options.format("0:1")).statuses("gpu.visible") == {"pass"}


@pytest.mark.parametrize("options", ["""--gpus '"device={}"'""", "--gpus all -e CUDA_VISIBLE_DEVICES={}"])
@pytest.mark.parametrize(
    ("hardware", "names", "seen"),
    [
        ("2xH100", UUIDS[:1], [0]),
        ("2xH100", UUIDS, [0, 1]),
        ("H100", UUIDS, [0]),
        ("H100", ["first"], []),
        ("H100", [MIG_UUID], []),
        ("H100:3g.40gb", [MIG_UUID], [0]),
        (TWO, ["GPU-89aa"], [1]),
        (TWO, ["GPU-89"], []),
        (TWO, ["GPU-ffff"], []),
    ],
)
def test_a_uuid_or_its_start_names_a_gpu(run, options, hardware, names, seen):
    visible = run(hardware, options.format(",".join(names))).facts.machine.visible_gpus("nvidia")
    assert [each.index for each in visible] == seen


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("docker run --entrypoint 'vllm serve' {} /m", "engine.flags"),
        ("docker run --entrypoint '/bin/sh -c' {} 'vllm serve /m'", "engine.flags"),
        ("docker run --entrypoint vllm {} serve /m", None),
        ("docker run --entrypoint '/opt/my env/bin/vllm' {} serve /m", None),
        ("""podman run --entrypoint '["vllm", "serve"]' {} /m""", None),
    ],
)
def test_an_entrypoint_is_one_program(llama_8b, start, cause):
    command = start.format(f"--gpus all -v {llama_8b}:/m vllm/vllm-openai")
    report = doctor.check(command=command, gpu="H100", depth="static")
    assert (report.root_cause, report.request.model_id) == (cause, str(llama_8b))
