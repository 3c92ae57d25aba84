"""The host, read from trees of /proc and /sys files."""

import pytest
from msgspec.structs import replace

import doctor
from doctor.facts import GIB
from doctor.facts.machine import Cpu, Gpu, NvidiaDriver
from doctor.facts.stack import Stack, TorchBuild
from doctor.machines.local import host
from doctor.machines.local.amd import amd_gpus
from doctor.machines.local.apple import apple_gpu
from doctor.machines.local.cpu import from_kernel, observe_cpu, usable
from doctor.machines.local.ram import observe_ram
from doctor.target import Target
from tests.support.deploys import facts_of, gpu, judge, judged, machine, stack
from tests.support.environments import write_snapshot


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def test_cpuid_agrees_with_the_kernel(tmp_path):
    asked, listed = (
        observe_cpu(Target.here().platform, tmp_path.parents[-1]),
        from_kernel("x86_64", tmp_path.parents[-1]),
    )
    judged = {"ssse3", "sse4_1", "sse4_2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "avx512f"}
    assert judged & set(asked.flags) == judged & set(listed.flags)


def test_a_feature_that_the_os_does_not_enable_is_not_usable():
    flags = {"sse2", "avx", "avx2", "fma", "bmi2", "avx512f"}
    assert usable(flags, 0x03) == ("bmi2", "sse2")
    assert usable(flags, 0x07) == ("avx", "avx2", "bmi2", "fma", "sse2")
    assert set(usable(flags, 0xE7)) == flags


def test_cgroup_v2_takes_the_tightest_ancestor_and_counts_page_cache_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": GIB,
        "sys/fs/cgroup/pod/memory.current": GIB * 3 // 4,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {GIB // 4}\nactive_file {GIB // 4}",
    }
    ram = observe_ram(tree(tmp_path, files))
    assert (ram.total_bytes, ram.available_bytes, ram.limited_by) == (GIB, GIB * 3 // 4, "cgroup v2")


@pytest.mark.parametrize(("limit", "limited_by"), [(GIB, "cgroup v1"), (9223372036854771712, None)])
def test_cgroup_v1_inside_a_container(tmp_path, limit, limited_by):
    files = {"proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc", "sys/fs/cgroup/memory/memory.limit_in_bytes": limit}
    ram = observe_ram(tree(tmp_path, files))
    assert ram.limited_by == limited_by
    assert (ram.total_bytes == GIB) == bool(limited_by)


@pytest.mark.parametrize(
    ("files", "env", "kind"),
    [
        ({}, {}, None),
        ({".dockerenv": ""}, {}, "docker"),
        ({"run/.containerenv": ""}, {}, "podman"),
        ({".dockerenv": ""}, {"KUBERNETES_SERVICE_HOST": "x"}, "kubernetes"),
    ],
)
def test_containers(tmp_path, files, env, kind):
    assert host.container(tree(tmp_path, files), env) == kind


def test_wsl(tmp_path):
    assert not host.is_wsl(tmp_path)
    assert host.is_wsl(tree(tmp_path, {"proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2"}))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"container": "docker", "nvidia": NvidiaDriver(pci_gpus=1)}, "--gpus all"),
        ({"container": "kubernetes", "nvidia": NvidiaDriver(pci_gpus=1)}, "nvidia.com/gpu"),
        ({"nvidia": NvidiaDriver(pci_gpus=1)}, "but no driver"),
        ({"nvidia": NvidiaDriver(unsearched_folder="/usr/local/nvidia/lib64")}, "LD_LIBRARY_PATH=/usr/local/nvidia"),
    ],
)
def test_a_gpu_that_is_present_but_unusable_fails(changes, words):
    result = judge(machine(**changes))
    assert result.root_cause == "gpu.visible"
    assert words in result.text("gpu.visible")


def test_no_sign_of_a_gpu_warns_unless_one_was_asked_for(tiny):
    assert judge(machine(), tiny).statuses("gpu.visible") == {"warn"}
    assert judge(machine(), tiny, device="cpu").verdict == "pass"
    assert judge(machine(), tiny, device="cuda").root_cause == "gpu.visible"


def amd_tree(root, vram=192 * GIB):
    files = {"sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0", "dev/kfd": ""}
    for node in (1, 2):
        properties = f"simd_count 1216\ngfx_target_version 90402\ndrm_render_minor {127 + node}\nunique_id {node}"
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = properties
        files[f"sys/class/drm/renderD{127 + node}/device/mem_info_vram_total"] = vram
        files[f"sys/class/drm/renderD{127 + node}/device/mem_info_vram_used"] = GIB // 4
        files[f"dev/dri/renderD{127 + node}"] = ""
    return tree(root, files)


def test_amd_gets_memory_checks_and_no_nvidia_rules(tmp_path, llama_8b):
    gpus = amd_gpus(amd_tree(tmp_path), {"HIP_VISIBLE_DEVICES": "1"})
    assert [(gpu.name, gpu.ordinal) for gpu in gpus] == [("AMD gfx942", None), ("AMD gfx942", 0)]
    rocm = stack(torch=TorchBuild("2.13.0+rocm7.1", hip="7.1.25424"), packages={"flash-attn": "2.8.3"})
    result = judge(machine(*gpus), llama_8b, rocm, attention="flash_attention_2", quantize="nf4")
    assert (result.verdict, result.statuses("gpu.driver"), result.statuses("memory.vram")) == (
        "pass",
        {"skip"},
        {"pass"},
    )
    assert result.facts.plan.bitsandbytes.file == "libbitsandbytes_rocm71.so"
    assert "ROCm" in judge(machine(*gpus), llama_8b).text("gpu.visible")


@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_each_of_amds_masks_counts_against_a_snapshot_and_is_shown(tmp_path, tiny, variable):
    snapshot = write_snapshot(tmp_path / "amd.json", machine(*amd_gpus(amd_tree(tmp_path), {})))
    one, both = (
        doctor.check(machine=snapshot, command=f"{variable}={mask} vllm serve {tiny} -tp 2") for mask in ("0", "0,1")
    )
    assert (len(one.plan.gpus), len(both.plan.gpus)) == (1, 2)
    assert f"{variable}='0' leaves the process 1 of the 2" in judged(one).text("gpu.visible")
    assert one.request.launch.env == {variable: "0"}


def test_amds_masks_leave_nvidias_gpus_alone(tiny):
    hardware = machine("L4", "L4", origin="snapshot")
    assert len(facts_of(hardware, command=f"HIP_VISIBLE_DEVICES=0 vllm serve {tiny} -tp 2").plan.gpus) == 2


@pytest.mark.parametrize(("options", "cause"), [("", "gpu.visible"), ("--device /dev/kfd --device /dev/dri", None)])
def test_a_container_on_an_amd_host_is_told_of_amds_devices(tmp_path, tiny, options, cause):
    command = f"docker run {options} -v {tiny}:/m rocm/vllm vllm serve /m"
    result = judge(machine(*amd_gpus(amd_tree(tmp_path), {})), None, Stack(), command=command)
    assert result.root_cause == cause
    assert ("--device /dev/kfd" in result.text("gpu.visible")) == bool(cause)
    assert "NVIDIA" not in result.text("gpu.visible")


def test_mig_instances_with_one_label_keep_their_own_budgets(llama_8b):
    slices = [gpu("A100", mig="instance", uuid=f"MIG-aaaaaaaa-{n}", ordinal=n, used_mib=70000 * n) for n in (0, 1)]
    memory = facts_of(machine(*slices), llama_8b, num_shard=2).plan.memory
    assert slices[0].label == slices[1].label
    assert [each.available_bytes for each in memory] == [each.free_bytes for each in slices]


def test_a_laptops_integrated_radeon_is_not_a_missing_gpu(tmp_path, tiny):
    assert judge(machine(*amd_gpus(amd_tree(tmp_path, vram=GIB // 2), {})), tiny).facts.plan.device == "cpu"


def test_apple_silicon_is_judged_on_its_share_of_ram(llama_8b):
    cpu = Cpu(arch="aarch64", name="Apple M3")
    for gib, verdict in ((16, "fail"), (64, "pass")):
        ram = replace(machine().ram, total_bytes=gib * GIB, available_bytes=gib * GIB)
        result = judge(
            machine(*apple_gpu("darwin", cpu, ram), os="darwin", cpu=cpu, ram=ram), llama_8b, stack(cuda=None)
        )
        assert (result.verdict, result.facts.plan.device, result.statuses("cpu.instructions")) == (
            verdict,
            "mps",
            {"skip"},
        )


def test_arm_is_judged_by_arm_rules_alone(tmp_path, tiny):
    cpu = from_kernel("aarch64", tree(tmp_path, {"proc/cpuinfo": "Features\t: fp asimd crc32"}))
    assert judge(machine(cpu=cpu), tiny, device="cpu", quantize="nf4").statuses("cpu.instructions") == {"pass"}
    assert "LSE" in judge(machine(cpu=cpu), tiny, stack(packages={"torch": "2.10.0"})).text("cpu.instructions")


def test_windows_looks_for_a_dll(tiny):
    software = stack(bitsandbytes_libraries=("libbitsandbytes_cuda128.dll",))
    card = Gpu(index=0, ordinal=0, name="RTX 4090", capability=(8, 9), total_bytes=24 * GIB, free_bytes=24 * GIB)
    assert judge(machine(card, os="windows", shm=None), tiny, software, quantize="nf4").verdict == "pass"
