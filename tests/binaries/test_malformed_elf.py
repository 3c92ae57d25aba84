"""Whatever a file holds, the answer is a scan or "could not read"."""

import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.compiled import CLONED, PLAIN, SUFFIX, library, scanned
from tests.support.deploys import judge, machine, stack

ENTRY = struct.pack("<HHIQ8xHHI8xQ16x", 2, 0x101, 64, 0, 0, 0, 80, 0)
FATBIN = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(ENTRY)) + ENTRY
WITH_GPU_CODE = f'const char code[] __attribute__((section(".nv_fatbin"))) = {{{",".join(map(str, FATBIN))}}};'
USES_LIBC = "int puts(const char *); void greet(void) { puts(code); }"
SEEDED = settings(derandomize=True, max_examples=600, deadline=None, database=None)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    compact = ["-Wl,-z,noseparate-code,-z,max-page-size=16", "-O1", "-w"]
    builds = [(PLAIN, "-march=haswell"), (CLONED, "-Wl,--hash-style=sysv")]
    return [
        library(folder / "a.so", source + WITH_GPU_CODE + USES_LIBC, flag, *compact).read_bytes()
        for source, flag in builds
    ]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")

    def run(content):
        (site / "ext.so").write_bytes(content)
        (found,) = (each for each in scanned(site).libraries if each.is_root)
        return found

    return run


def test_the_originals_are_readable(originals, scan):
    assert [(scan(data).unreadable, scan(data).gpu_code[0].targets) for data in originals] == [(None, ("sm_80",))] * 2


@SEEDED
@given(st.data())
def test_overwritten_bytes_never_raise(originals, scan, data):
    content = bytearray(data.draw(st.sampled_from(originals)))
    values = st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f"]) | st.binary(min_size=1, max_size=4)
    for position, value in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) // 4), values), min_size=1, max_size=12)
    ):
        content[4 * position : 4 * position + len(value)] = value
    assert scan(bytes(content)).name == "ext.so"


@settings(SEEDED, max_examples=150)
@given(st.floats(0, 0.999))
def test_a_truncated_file_could_not_be_read(originals, scan, share):
    assert scan(originals[0][: int(len(originals[0]) * share)]).unreadable


def test_a_pipe_in_place_of_a_library_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "ext.so")
    assert scanned(tmp_path).libraries[0].unreadable


def test_a_truncated_library_that_would_load_fails(originals, tmp_path, tiny):
    (tmp_path / f"flash_attn_2_cuda{SUFFIX}").write_bytes(originals[0][:2000])
    software = scanned(tmp_path, base=stack(packages={"flash-attn": "2.8.3"}))
    result = judge(machine("A10G"), tiny, software, attention="flash_attention_2")
    assert result.root_cause == "binary.links"
    assert "Could not read flash_attn_2_cuda: it is truncated" in result.text("binary.links")
