"""Images share their layers on disk, the cache is bounded, and `llmdoctor cache` shows and clears it."""

import errno
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from doctor.errors import UsageError
from doctor.facts.base import GIB, MIB
from tests.software.test_image_registry import Watching, needs_registry
from tests.support import images
from tests.support.deploys import cli
from tests.support.images import image, layer, opened, push

LIMIT = "LLMDOCTOR_IMAGE_CACHE_GIB"
ROOM_FOR_TWO = {LIMIT: f"{2.5 * MIB / GIB:f}"}


def mebibyte(name):
    return layer({name: os.urandom(MIB)})


def on_disk(folder):
    return int(subprocess.run(["du", "-sk", folder], capture_output=True, check=True).stdout.split()[0]) * 1024 / MIB


@pytest.fixture
def caches(tmp_path):
    return tmp_path / "caches"


@pytest.fixture
def three(tmp_path):
    return [image(tmp_path / name, mebibyte(name)) for name in "abc"]


@pytest.fixture
def command(tmp_path, caches):
    """Runs `llmdoctor cache` where it finds no Docker but the one that a test writes."""
    env = {"XDG_CACHE_HOME": str(caches), "PATH": str(tmp_path)}
    return lambda *options, **more: cli("cache", *options, env=env | more)


def test_images_share_a_layer_and_each_keeps_its_own_view(tmp_path, caches):
    base = layer({"big": os.urandom(8 * MIB), "says": "base", "gone": ""})
    tops = [{"says": "a"}, {".wh.gone": ""}, {"new": ""}]
    roots = [opened(image(tmp_path / str(n), base, layer(top)), caches)[1].root for n, top in enumerate(tops)]
    assert on_disk(caches) < 9
    assert [(root / "says").read_text() for root in roots] == ["a", "base", "base"]
    assert [(root / "gone").exists() for root in roots] == [True, False, True]


@needs_registry
def test_a_layer_that_another_image_brought_is_not_downloaded(tmp_path, caches):
    base, asked = mebibyte("base"), Watching()
    with images.registry(tmp_path / "registry") as address:
        for name in "ab":
            opened(push(image(tmp_path / name, base, layer({name: ""})), f"{address}/{name}"), caches, progress=asked)
    assert asked.asked[0] > MIB > 1000 * asked.asked[1]


def test_the_least_recently_used_image_goes_first(three, caches):
    a, b, _, c = (opened(three[place], caches, **ROOM_FOR_TWO)[1].root for place in (0, 1, 0, 2))
    assert [root.exists() for root in (a, b, c)] == [True, False, True]
    assert on_disk(caches) < 2.5


def test_nothing_goes_while_there_is_room(three, caches):
    assert all(root.exists() for root in [opened(each, caches)[1].root for each in three])


def test_a_shared_layer_outlives_the_image_that_brought_it(tmp_path, caches):
    base = mebibyte("base")
    for name in "abc":
        root = opened(image(tmp_path / name, base, mebibyte(name)), caches, **ROOM_FOR_TWO)[1].root
    assert on_disk(caches) < 2.5
    assert (root / "base").stat().st_nlink == 2


def test_an_image_that_another_run_is_using_stays_until_that_run_ends(three, caches, command):
    hold = "import sys; from tests.support.images import opened; it = opened(*sys.argv[1:]); print(it[1].root); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", hold, three[0], caches], **pipes) as other:
        held = other.stdout.readline().strip()
        idle, _ = (opened(each, caches, **{LIMIT: "0"})[1].root for each in three[1:])
        assert "A running check uses the rest." in command("--clear").stdout
        assert (os.listdir(held), idle.exists()) == (["a"], False)
        other.kill()
    command("--clear")
    assert not os.path.exists(held)


def test_runs_that_evict_each_other_each_see_a_whole_image(tmp_path, caches):
    base = layer({f"f{number}": "x" for number in range(40)})
    references = [image(tmp_path / name, base, layer({name: ""})) for name in "abcd"]

    def files_seen(reference):
        _, target = opened(reference, caches, **{LIMIT: "0"})
        return len(os.listdir(target.root))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(files_seen, references * 15)) == {41}


def test_old_images_make_way_on_a_full_disk(three, caches, monkeypatch):
    first = opened(three[0], caches)[1].root
    usage = type("Usage", (), {"free": property(lambda _: (256 if first.exists() else 300) * MIB)})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage())
    assert opened(three[1], caches)[0].is_read


def test_a_file_system_without_hard_links_gets_copies(three, caches, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    assert (opened(three[0], caches)[1].root / "a").stat().st_size == MIB


def test_a_limit_that_is_no_number_is_refused(three, caches):
    with pytest.raises(UsageError, match=f"{LIMIT} is 'lots'"):
        opened(three[0], caches, **{LIMIT: "lots"})


def test_the_command_shows_everything_and_clears_only_its_own(three, caches, command):
    assert re.search(r"total +0 ", command().stdout)
    assert not caches.exists()
    for each in three:
        opened(each, caches)
    own = [caches / "llmdoctor" / name for name in (f"scans/{'a' * 40}", f"images/sha256-{'b' * 64}/without-record")]
    foreign = caches / "llmdoctor/notes/mine"
    for file in (*own, foreign):
        file.parent.mkdir()
        file.write_bytes(os.urandom(MIB))
    shown = command().stdout
    sizes = {name: round(float(amount)) for name, amount in re.findall(r"(\w+) +([\d.]+) MiB  [^u]", shown)}
    assert sizes == {"scans": 1, "notes": 1, "total": 6}
    assert re.search(r"images +4[\d.]* MiB", shown)
    assert re.findall(r"oci:\S+", shown) == three[::-1]
    assert re.match(r"Freed 5[\d.]* MiB\.\n", command("--clear").stdout)
    assert [path for path in caches.rglob("*") if path.is_file()] == [foreign]
    assert opened(three[0], caches)[0].is_read


def test_the_copies_in_dockers_store_are_shown_and_cleared(tmp_path, command):
    (tmp_path / "docker").write_text(
        f'#!/bin/sh\ncd {tmp_path}\nif [ "$2" = rm ]; then echo "$3" > removed\n'
        "elif [ ! -e removed ]; then echo sha256-abc 21.4GB; fi"
    )
    (tmp_path / "docker").chmod(0o755)
    assert "sha256-abc  21.4GB" in command().stdout
    assert "Docker" not in command("--clear").stdout
    assert (tmp_path / "removed").read_text() == "localhost/llmdoctor-image:sha256-abc\n"
