"""The instruction scan, against what really dies on an old CPU."""

import contextlib
import json
import subprocess
import sys

import pytest

import doctor
from doctor.binaries.elf import Elf
from doctor.binaries.instructions import required_instructions
from tests.support.compiled import CLONED, PLAIN, SUFFIX, library, needs_qemu, scanned
from tests.support.deploys import HASWELL, IVY_BRIDGE, LLMDOCTOR, NEHALEM, finding, judge, judged, machine, stack
from tests.support.faults import python_with

ASKS_FIRST = (
    PLAIN
    + """
__attribute__((target("avx2"), noinline)) void fast(int *restrict a) { for (int i = 0; i < 64; i++) a[i] *= 7; }
void choose(int *a) { if (__builtin_cpu_supports("avx2")) fast(a); }
"""
)
BASELINE_BALLAST = "".join(
    f'__attribute__((target("no-avx"))) double old{n}(double x) {{ return x * {n}.5; }}' for n in range(40)
)
AT_LOAD = "volatile double seen; __attribute__((constructor)) void start(void) { seen = seen * 1.5; }"
BUILDS = {
    "baseline": (PLAIN, "-march=x86-64"),
    "cloned": (CLONED, "-march=x86-64"),
    "asks first": (ASKS_FIRST, "-march=x86-64"),
    "sandybridge": (PLAIN, "-march=sandybridge"),
    "haswell": (PLAIN, "-march=haswell"),
    "haswell, diluted": (PLAIN + BASELINE_BALLAST + AT_LOAD, "-march=haswell"),
    "skylake": (PLAIN, "-march=skylake-avx512"),
}
CPUS = {"Nehalem": NEHALEM, "IvyBridge": IVY_BRIDGE, "Haswell": HASWELL}


def needs(path):
    with contextlib.closing(Elf(str(path))) as elf:
        return required_instructions(elf, is_kernel_package=True)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    program = tmp_path_factory.mktemp("caller") / "caller"
    source = """#include <dlfcn.h>
        int main(int n, char **a) { ((void (*)(void))dlsym(dlopen(a[1], RTLD_NOW), "run"))(); return 0; }"""
    subprocess.run(["gcc", "-x", "c", "-", "-o", program, "-ldl"], input=source, text=True, check=True)
    return program


@needs_qemu
@pytest.mark.parametrize("build", BUILDS)
def test_the_scan_predicts_which_cpus_die(tmp_path, caller, build):
    path = library(tmp_path / "kernel.so", *BUILDS[build])
    for cpu, flags in CPUS.items():
        died = subprocess.run(["qemu-x86_64", "-cpu", cpu, caller, path], capture_output=True, cwd=tmp_path).returncode
        assert any(need.certain and need.flag not in flags for need in needs(path)) == (died == -4), cpu


def test_a_finding_names_the_library_the_extension_and_an_instruction(tmp_path, tiny):
    path = library(tmp_path / f"site/flash_attn_2_cuda{SUFFIX}", *BUILDS["haswell"])
    software = scanned(path.parent, base=stack(packages={"flash-attn": "2.8.3"}))
    old = machine("A10G", flags=IVY_BRIDGE)
    used = judge(old, tiny, software, attention="flash_attention_2")
    assert used.root_cause == "cpu.instructions"
    assert "flash_attn_2_cuda needs AVX2, FMA, BMI2" in used.text("cpu.instructions")
    assert "FMA: vfmadd" in used.text("cpu.instructions")
    assert judge(old, tiny, software).statuses("cpu.instructions") == {"warn"}
    assert judge(machine("A10G"), tiny, software, attention="flash_attention_2").verdict == "pass"


def test_modern_code_with_no_sign_of_a_check_is_uncertain(tmp_path):
    unguarded = (
        PLAIN + '__attribute__((target("avx2"))) void fast(int *restrict a) { for (int i = 0; i < 64; i++) a[i] *= 7; }'
    )
    assert {(need.flag, need.certain) for need in needs(library(tmp_path / "k.so", unguarded))} == {
        ("avx", False),
        ("avx2", False),
    }


def test_in_the_real_environment_only_bitsandbytes_needs_avx2_and_nothing_needs_avx512():
    found = {each.title: {need.flag for need in each.instructions if need.certain} for each in stack().libraries}
    assert "libtorch_cpu" in found
    assert {title: flags for title, flags in found.items() if flags} == {"libbitsandbytes_cpu": {"avx", "avx2"}}


@needs_qemu
def test_the_doctor_on_an_emulated_ivy_bridge(tiny):
    arguments = ["check", "--json", "--depth", "static", "--device", "cpu", "--model", tiny, "--quantize", "nf4"]
    done = subprocess.run(
        ["qemu-x86_64", "-cpu", "IvyBridge", sys.executable, LLMDOCTOR, *arguments], capture_output=True
    )
    assert "libbitsandbytes_cpu needs AVX2" in finding(json.loads(done.stdout), "cpu.instructions")["summary"]


def crash_in(tmp_path, fault, emulate=None):
    return judged(doctor.check(python=python_with(tmp_path / "python", fault, emulate), device="cpu"))


@needs_qemu
def test_a_sigill_in_a_native_thread_is_traced_to_its_instruction(tmp_path):
    source = """#include <pthread.h>
        void *work(void *_) { __asm__("vpbroadcastd %xmm0, %ymm1"); return 0; }
        void run(void) { pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0); }"""
    path = library(tmp_path / "libfancy.so", source)
    result = crash_in(tmp_path, f"import ctypes; ctypes.CDLL('{path}').run()", "IvyBridge")
    listing = subprocess.run(["objdump", "-d", path], capture_output=True, text=True).stdout
    offset = next(line for line in listing.splitlines() if "vpbroadcastd" in line).split(":")[0].strip()
    assert result.root_cause == "cpu.instructions"
    assert "SIGILL in libfancy.so while importing torch: `vpbroadcastd ymm1,xmm0` needs AVX2" in result.text(
        "cpu.instructions"
    )
    assert f"offset 0x{offset} " in result.text("cpu.instructions")


@pytest.mark.parametrize(
    ("body", "words"), [("__builtin_trap();", "deliberate trap"), ("*(volatile int *)8 = 1;", "SIGSEGV in libbad.so")]
)
def test_other_crashes_are_located_and_not_blamed_on_the_cpu(tmp_path, body, words):
    path = library(tmp_path / "libbad.so", f"void run(void) {{ {body} }}")
    result = crash_in(tmp_path, f"import ctypes; ctypes.CDLL('{path}').run()")
    assert result.root_cause == "warmup.run"
    assert words in result.text("warmup.run")


@pytest.mark.parametrize(("folder", "cause"), [("/dev/shm", "memory.shm"), (None, "model.files")])
def test_a_bus_error_is_filed_by_the_file_behind_it(tmp_path, folder, cause):
    fault = (
        f"import mmap, tempfile; file = tempfile.TemporaryFile(dir='{folder or tmp_path}'); file.truncate(4096)\n"
        "pages = mmap.mmap(file.fileno(), 4096); file.truncate(0); pages[0]"
    )
    assert crash_in(tmp_path, fault).root_cause == cause


@pytest.mark.parametrize(("counts", "cause", "verdict"), [([7, 8], "memory.ram", "fail"), ([7, 7], None, "incomplete")])
def test_a_kill_is_out_of_memory_only_if_the_kernel_counted_one(tmp_path, monkeypatch, counts, cause, verdict):
    monkeypatch.setattr("doctor.runners.worker.oom_kills", iter(counts).__next__)
    result = crash_in(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")
    assert (result.root_cause, result.verdict) == (cause, verdict)
