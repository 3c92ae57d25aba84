"""The cache of scans may save time, and may never change an answer."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from doctor import scan_cache
from doctor.binaries import instructions, linkage
from doctor.engines.common.argparse_source import ParserSource
from doctor.scan_cache import SECOND, file_identity, remembered
from doctor.software.installed.python_source import Module
from tests.support.compiled import PLAIN, SUFFIX, library, scanned
from tests.support.deploys import IVY_BRIDGE, judge, machine

CODE_IDENTITY = scan_cache._code_identity.__wrapped__
TICK_SECONDS = 0.02


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv(scan_cache.SWITCH)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(scan_cache, "_code_identity", lambda: "this code")
    return tmp_path / "caches/llmdoctor/scans"


@pytest.fixture
def settled_scan(tmp_path, monkeypatch):
    """Scans `tmp_path` once its files count as old, which here takes one tick of the kernel's clock."""
    if not tmp_path.stat().st_ctime_ns % SECOND:
        pytest.skip("nothing is cached from this file system")
    monkeypatch.setattr(scan_cache, "SETTLING_NS", int(TICK_SECONDS * SECOND))

    def scan(**modules):
        time.sleep(2 * TICK_SECONDS)
        return scanned(tmp_path, **modules)

    return scan


def ask(answer, question="question", inputs=("file",)):
    return remembered((question,), inputs, str, lambda: answer)


def swap_unseen(path, other):
    """Changes a file's contents, and keeps its inode, size and mtime."""
    before = path.stat()
    path.write_bytes(other.read_bytes().ljust(before.st_size, b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    after = path.stat()
    assert (after.st_ino, after.st_size, after.st_mtime_ns) == (before.st_ino, before.st_size, before.st_mtime_ns)


def test_a_rebuilt_library_changes_the_verdict(tmp_path, settled_scan):
    built = library(tmp_path / f"flash_attn_2_cuda{SUFFIX}", PLAIN)
    built.write_bytes(built.read_bytes() + bytes(1 << 16))

    def statuses():
        software = settled_scan()
        needs = {need.flag for found in software.libraries for need in found.instructions}
        return "avx2" in needs, judge(machine(flags=IVY_BRIDGE), software=software).statuses("cpu.instructions")

    before = statuses()
    swap_unseen(built, library(tmp_path / "new/build.so", PLAIN, "-march=haswell"))
    after = statuses()
    assert (before[0], after[0]) == (False, True) and before[1] != after[1]


def test_a_symbol_that_another_file_loses_is_missed(tmp_path, settled_scan):
    helper = library(tmp_path / "lib/libhelper.so", "int helper(void) { return 1; }")
    library(tmp_path / "ext.so", "int helper(void); int f(void) { return helper(); }", helper, "-Wl,-rpath,$ORIGIN/lib")
    assert not any(found.link_problems for found in settled_scan().libraries)
    swap_unseen(helper, library(tmp_path / "new/libhelper.so", "int hinder(void) { return 1; }"))
    assert [problem.names for found in settled_scan().libraries for problem in found.link_problems] == [("helper",)]


def test_unchanged_libraries_are_not_scanned_again(tmp_path, settled_scan, monkeypatch):
    library(tmp_path / "ext.so", PLAIN + "int gone(void); int call(void) { return gone(); }", "-march=haswell")
    first = settled_scan().libraries
    monkeypatch.delattr(instructions, "required_instructions")
    monkeypatch.delattr(linkage.Elf, "undefined_symbols")
    assert settled_scan().libraries == first and first[0].instructions and first[0].link_problems


def test_changed_source_is_read_again(tmp_path):
    file = tmp_path / "arguments.py"
    for word in ("old", "new", "old"):
        file.write_text(f"TABLE = {{'{word}': 1}}\nparser.add_argument('--mode', choices=['{word}'])")
        assert Module(file).keys("TABLE") == (word,)
        assert ParserSource([file]).choices == {"--mode": (word,)}


def test_an_answer_is_kept_for_its_question_its_inputs_and_this_code(monkeypatch):
    assert [ask("a"), ask("b"), ask("c", "another"), ask("d", inputs=["changed"])] == ["a", "a", "c", "d"]
    assert [ask("e", inputs=["file", None]), ask("f", inputs=["file", None])] == ["e", "f"]
    monkeypatch.setattr(scan_cache, "_code_identity", lambda: "newer code")
    assert ask("g") == "g"


@pytest.mark.parametrize(
    ("changed_ns", "is_trusted"),
    [(90 * SECOND + 1, True), (99 * SECOND + 1, False), (200 * SECOND + 1, False), (90 * SECOND, False), (0, False)],
)
def test_a_file_is_trusted_once_it_has_settled_and_if_its_times_are_real(changed_ns, is_trusted):
    status = SimpleNamespace(st_dev=1, st_ino=2, st_size=3, st_mtime_ns=4, st_ctime_ns=changed_ns)
    assert bool(file_identity(status, 100 * SECOND)) == is_trusted


def test_the_doctors_own_files_are_in_the_key(tmp_path, monkeypatch):
    file = tmp_path / "code/binaries/elf.py"
    file.parent.mkdir(parents=True)
    file.write_text("old")
    monkeypatch.setattr(scan_cache, "OWN_CODE", tmp_path / "code")
    assert CODE_IDENTITY() is None  # it is newer than this process
    monkeypatch.setattr(scan_cache, "file_identity", lambda status, _: str(status.st_size))
    before = CODE_IDENTITY()
    file.write_text("newer")
    assert len({None, before, CODE_IDENTITY()}) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"x"])
def test_a_damaged_entry_is_replaced(folder, damage):
    ask("old")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [ask("new"), ask("newer")] == ["new", "new"]


@pytest.mark.parametrize("trouble", ["a file", "shared", "another's", "switched off"])
def test_a_folder_that_cannot_be_trusted_is_not_used(folder, monkeypatch, trouble):
    ask("old")
    if trouble == "a file":
        folder.rename(folder.with_name("moved"))
        folder.write_text("")
    elif trouble == "shared":
        folder.chmod(0o777)
    elif trouble == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        monkeypatch.setenv(scan_cache.SWITCH, "1")
    assert [ask("new"), ask("newer")] == ["new", "newer"]


def test_nothing_is_made_in_another_users_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert ask("a") == "a" and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_changes_no_answer(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/self/caches")
    assert [ask("a"), ask("b")] == ["a", "b"]


def test_runs_may_share_it():
    words = [str(number % 5) * 9000 for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda word: ask(word, word), words)) == words


def test_it_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(scan_cache, "MAX_ENTRIES", 8)
    monkeypatch.setattr(scan_cache, "WRITES_BETWEEN_TRIMS", 4)
    monkeypatch.setattr(scan_cache, "_writes", itertools.count())
    for number in range(50):
        ask("a", number)
        assert len(list(folder.iterdir())) <= 8 + 4
    ask("a" * scan_cache.LARGEST_ENTRY_BYTES, "large")
    assert ask("b", "large") == "b"
