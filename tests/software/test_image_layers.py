"""Layers are laid over each other as a runtime lays them, and none can reach outside the cache."""

import gzip
import json
import os
import resource
import stat
import tarfile
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest

from doctor.errors import UsageError
from doctor.facts.base import GIB, MIB
from tests.support import images
from tests.support.deploys import cli
from tests.support.images import entry, image, layer, link, opened


@pytest.fixture
def root(tmp_path):
    return lambda *layers, **options: opened(image(tmp_path / "image", *layers, **options), tmp_path / "caches")[1].root


def files(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("compression", ["gzip", "zstd", ""])
def test_a_later_layer_replaces_and_deletes(root, compression):
    lower = layer({"a": "old", "gone": "", "tree/leaf": "", "was-file": "", "was-folder/x": ""})
    upper = layer(
        {"a": "new", ".wh.gone": "", ".wh.tree": "", "was-folder": "file"}, entry("was-file", tarfile.DIRTYPE)
    )
    assert files(root(lower, upper, layer(), compression=compression)) == {"a": "new", "was-folder": "file"}


@pytest.mark.parametrize("order", [1, -1])
def test_an_opaque_folder_hides_only_lower_layers(root, order):
    lower = layer({"d/old": "", "d/sub/old": "", "beside": "kept"})
    upper = layer(*[{"d/.wh..wh..opq": ""}, {"d/sub/new": "new"}][::order])
    assert files(root(lower, upper)) == {"beside": "kept", "d/sub/new": "new"}


def test_a_hard_link_keeps_the_contents_that_it_was_made_with(root):
    lower = layer({"a": "first"}, entry("b", tarfile.LNKTYPE, "a"))
    assert files(root(lower, layer({"a": "second"}))) == {"a": "second", "b": "first"}


def test_a_file_lands_where_the_images_own_links_lead(root):
    made = root(layer({"usr/lib/a": "a"}, link("lib", "/usr/lib")), layer({"lib/b": "b", "lib/.wh.a": ""}))
    assert os.listdir(made / "usr/lib") == ["b"]


def test_no_entry_writes_reads_or_deletes_outside_the_root(root, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_text("mine")
    up = "../" * 30 + str(outside)[1:]
    made = root(
        layer(link("absolute", str(outside)), link("relative", up), link("file", f"{outside}/precious")),
        layer({f"{up}/a": "", f"{outside}/b": "", "absolute/c": "", "relative/d": "", "file": "theirs"}),
        layer(entry("hard", tarfile.LNKTYPE, f"{up}/precious"), {"relative/.wh.precious": "", ".wh...": ""}),
        layer(link("here", "."), link("peek", f"here/../here/{up}/precious"), link("direct", f"{outside}/precious")),
    )
    assert files(outside) == {"precious": "mine"}
    assert sorted(os.listdir(made / "absolute")) == ["a", "b", "c", "d"]
    assert not any((made / name).exists() for name in ("hard", "peek", "direct"))
    assert all(path.resolve().is_relative_to(made) for path in made.rglob("*"))


def test_devices_and_setuid_bits_are_dropped(root):
    made = root(layer(entry("disk", tarfile.BLKTYPE), entry("pipe", tarfile.FIFOTYPE), entry("su", mode=0o6111)))
    assert os.listdir(made) == ["su"]
    assert stat.S_IMODE((made / "su").stat().st_mode) == 0o711


@pytest.mark.parametrize(
    ("header", "says"),
    [
        (entry("zeros", size=500 * GIB), "decompression bomb"),
        (entry("pax", tarfile.XHDTYPE, size=4 * GIB), "header is too long"),
        (entry("name", tarfile.GNUTYPE_LONGNAME, size=4 * GIB), "header is too long"),
    ],
)
def test_a_bomb_is_refused_under_a_memory_cap(tmp_path, header, says):
    bomb = gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(bytes(16 * MIB)) * 256
    done = cli(
        *("check", "--gpu", "L4", "--image", image(tmp_path / "image", bomb, compression="")),
        env={"XDG_CACHE_HOME": str(tmp_path / "caches")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (GIB, GIB)),
    )
    assert done.returncode == 2
    assert says in " ".join(done.stderr.split())
    assert os.listdir(tmp_path / "caches/llmdoctor/images") == ["locks"]


def test_a_file_of_zeros_is_no_bomb(root):
    assert (root(layer({"lastlog": bytes(30 * MIB)})) / "lastlog").stat().st_size == 30 * MIB


def test_too_little_disk_leaves_the_question_open(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(260 * MIB))
    described, target = opened(image(tmp_path / "image", layer({"big": bytes(30 * MIB)})), tmp_path)
    assert target is None
    assert "too little free disk" in described.trouble


@pytest.mark.parametrize("damage", [lambda stored: stored[:-40], lambda _: gzip.compress(layer({"a": "other"}))])
def test_a_damaged_layer_is_refused_and_not_kept(tmp_path, damage):
    reference = image(tmp_path / "image", layer({"a": "true"}))
    stored = next(path for path in tmp_path.glob("image/blobs/*/*") if path.read_bytes().startswith(b"\x1f"))
    whole = stored.read_bytes()
    stored.write_bytes(damage(whole))
    with pytest.raises(UsageError, match="the layer sha256"):
        opened(reference, tmp_path)
    stored.write_bytes(whole)
    assert files(opened(reference, tmp_path)[1].root) == {"a": "true"}


def test_runs_at_once_share_one_copy_and_clear_what_a_killed_run_left(tmp_path):
    reference = image(tmp_path / "image", layer({f"f{number}": "x" for number in range(300)}))
    first = opened(reference, tmp_path)[1].root
    first.rename(first.with_suffix(".partial"))
    (first.with_suffix(".partial") / "stray").touch()
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda _: len(files(opened(reference, tmp_path)[1].root)), range(4)))
    assert counts == [300] * 4
    assert not list(first.parent.glob("*.partial"))


def test_the_build_for_the_machine_is_picked_from_an_index(tmp_path):
    builds = [images.manifest(tmp_path, [layer({"arch": arch})], arch) for arch in ("arm64", "amd64")]
    attestation = builds[0] | {"platform": {"os": "unknown", "architecture": "unknown"}}
    reference = images.index(tmp_path, images.blob(tmp_path, "index.v1+json", {"manifests": [attestation, *builds]}))
    for arch, name in (("x86_64", "amd64"), ("aarch64", "arm64")):
        assert files(opened(reference, tmp_path, arch)[1].root) == {"arch": name}


def test_one_of_several_images_must_be_named(tmp_path):
    key = "org.opencontainers.image.ref.name"
    builds = [images.manifest(tmp_path, [layer({"is": name})]) | {"annotations": {key: name}} for name in ("a", "b")]
    reference = images.index(tmp_path, *builds)
    assert files(opened(f"{reference}:b", tmp_path)[1].root) == {"is": "b"}
    with pytest.raises(UsageError, match="several images: a, b"):
        opened(reference, tmp_path)


@pytest.mark.skipif(images.lacks("skopeo"), reason="needs skopeo")
@pytest.mark.parametrize(("form", "is_compressed"), [("docker-archive", 0), ("docker-archive", 1), ("oci-archive", 0)])
def test_an_archive_that_skopeo_wrote_is_read(tmp_path, form, is_compressed):
    archive = tmp_path / "saved.tar"
    images.skopeo(image(tmp_path / "image", layer({"a": "1", "b": ""}), layer({".wh.b": ""})), f"{form}:{archive}:a:1")
    if is_compressed:
        archive.write_bytes(gzip.compress(archive.read_bytes()))
    assert files(opened(f"{form}:{archive}", tmp_path)[1].root) == {"a": "1"}


@pytest.mark.parametrize(
    ("reference", "says"),
    [
        ("oci:{}/absent", "does not exist"),
        ("oci:{}", "has no index.json"),
        ("docker-archive:{}/notes/index.json", "not a whole tar file"),
        ("oci:{}/notes", "not that of a container image"),
        ("saved.tar", "Give docker-archive:saved.tar"),
        ("Acme/Server", "lower case"),
        ("https://localhost/acme", "not the name of an image"),
        ("localhost/acme@sha256:abc", "not the name of an image"),
    ],
)
def test_a_wrong_reference_says_what_is_wrong(tmp_path, monkeypatch, reference, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved.tar").touch()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/index.json").write_text(json.dumps({"manifests": [{"digest": "sha256:../../x"}]}))
    with pytest.raises(UsageError, match=says):
        opened(reference.format(tmp_path), tmp_path)
