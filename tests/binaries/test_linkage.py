"""The static loader, against the real one."""

import os
import subprocess
import sys

import pytest

from doctor.binaries.linkage import read_loader_cache
from doctor.target import Target
from tests.support.compiled import SUFFIX, library, scanned
from tests.support.deploys import judge, machine, stack

USES = "int helper(void); int call(void) { return helper(); }"
HELPS = "int helper(void) { return 1; }"
RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib"
TORCH_SYMBOL = "_ZN3c104cuda9SetDeviceEi"


def direct(site, *flags, replacement=None):
    helper = library(site / "lib/libhelper.so", HELPS)
    library(site / "ext.so", USES, helper, *flags)
    if replacement:
        library(helper, *replacement)


def indirect(site, flag):
    middle = library(site / "lib/libmiddle.so", USES, library(site / "lib/libhelper.so", HELPS))
    library(site / "ext.so", "int call(void); int go(void) { return call(); }", middle, flag)


def shadowed(site, flag):
    direct(site, flag)
    return {"LD_LIBRARY_PATH": str(library(site / "other/libhelper.so").parent)}


def versioned(site, offered):
    def helper(version):
        (site / "map").write_text(f"{version} {{ global: helper; }};")
        return library(site / "lib/libhelper.so", HELPS, f"-Wl,--version-script,{site}/map")

    library(site / "ext.so", USES, helper("GLIBCXX_3.4.99"), RPATH)
    helper(offered)


def on_library_path(site):
    direct(site)
    return {"LD_LIBRARY_PATH": f"/nowhere:{site}/lib"}


SCENES = {
    "rpath": (lambda site: direct(site, RPATH), None),
    "runpath": (lambda site: direct(site, RUNPATH), None),
    "library path": (on_library_path, None),
    "no path": (direct, "library"),
    "rpath is inherited": (lambda site: indirect(site, RPATH), None),
    "runpath is not inherited": (lambda site: indirect(site, RUNPATH), "library"),
    "rpath beats the library path": (lambda site: shadowed(site, RPATH), None),
    "the library path beats runpath": (lambda site: shadowed(site, RUNPATH), "symbol"),
    "symbol removed": (lambda site: direct(site, RPATH, replacement=["int other;"]), "symbol"),
    "old hash table": (lambda site: direct(site, RPATH, replacement=[HELPS, "-Wl,--hash-style=sysv"]), None),
    "weak symbol": (lambda site: library(site / "ext.so", "__attribute__((weak)) " + USES) and None, None),
    "nothing exported": (lambda site: library(site / "ext.so", USES, "-fvisibility=hidden") and None, "symbol"),
    "version present": (lambda site: versioned(site, "GLIBCXX_3.4.99"), None),
    "version too old": (lambda site: versioned(site, "GLIBCXX_3.4.1"), "version"),
}


@pytest.mark.parametrize("scene", SCENES)
def test_it_agrees_with_the_real_loader(tmp_path, scene):
    arrange, expected = SCENES[scene]
    env = arrange(tmp_path) or {}
    load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", tmp_path / "ext.so"]
    loads = subprocess.run(load, env=os.environ | env, capture_output=True).returncode == 0
    kinds = {problem.kind for found in scanned(tmp_path, env).libraries for problem in found.link_problems}
    assert (loads, kinds) == (expected is None, {expected} - {None})


def test_a_missing_symbol_is_found_among_many_names(tmp_path):
    library(tmp_path / "ext.so", USES + "".join(f"int {'long' * 20}{number};" for number in range(500)))
    assert [problem.names for found in scanned(tmp_path).libraries for problem in found.link_problems] == [("helper",)]


def test_the_cache_reader_agrees_with_ldconfig():
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout.splitlines()
    expected = {(line.split()[0], line.split()[-1]) for line in listing if "=>" in line and "hwcap" not in line}
    assert {(name, path) for name, paths in read_loader_cache(Target.here()).items() for path in paths} == expected


def test_the_real_environment_has_no_link_problem():
    assert len(stack().libraries) > 8
    assert not [found for found in stack().libraries if found.link_problems or found.unreadable]


def beside_torch(tmp_path, symbol, needs="libc10.so"):
    """An extension with no metadata and no RPATH, which can load only because torch came first."""
    stub = library(tmp_path / "stub" / needs)
    source = f"void {symbol}(void); void call(void) {{ {symbol}(); }}"
    library(tmp_path / f"site/flash_attn_2_cuda{SUFFIX}", source, stub)
    base = stack(packages={"flash-attn": "2.8.3"})
    return scanned(tmp_path / "site", base=base, torch=base.modules["torch"])


@pytest.mark.parametrize(
    ("symbol", "needs", "words"),
    [
        (TORCH_SYMBOL, "libc10.so", "flash_attn_2_cuda was built for another torch"),
        ("_ZN3c105ErrorC2ENS_14SourceLocationESs", "libc10.so", "old C++ string ABI"),
        ("cudaFree", "libcudart.so.9", "built for another CUDA"),
    ],
)
def test_a_broken_extension_fails_only_the_deploy_that_loads_it(tmp_path, tiny, symbol, needs, words):
    software = beside_torch(tmp_path, symbol, needs)
    result = judge(machine("A10G"), tiny, software, attention="flash_attention_2")
    assert result.root_cause == "binary.links"
    assert words in result.text("binary.links")
    assert judge(machine("A10G"), tiny, software).verdict == "warn"


def test_an_extension_finds_what_the_real_torch_has_loaded(tmp_path, tiny):
    software = beside_torch(tmp_path, "_ZN3c1013IsNUMAEnabledEv")
    assert judge(machine("A10G"), tiny, software, attention="flash_attention_2").verdict == "pass"


def test_the_drivers_libraries_belong_to_the_machine_and_not_to_the_scan(tmp_path, tiny):
    software = beside_torch(tmp_path, "cuInit", "libcuda.so.1")
    assert judge(machine("A10G"), tiny, software, attention="flash_attention_2").verdict == "pass"
    without = judge(machine(), tiny, software, attention="flash_attention_2", device="cuda")
    assert [(found.status, found.caused_by) for found in without.findings if found.id == "binary.links"] == [
        ("fail", "gpu.visible")
    ]
