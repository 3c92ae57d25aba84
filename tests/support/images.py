"""Builds images as files, and serves them from a real registry on loopback."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from pathlib import Path

import httpx2

from doctor.progress import Progress
from doctor.runners.private_places import free_port
from doctor.software.image.layer import zstd
from doctor.software.image.opening import open_image

MEDIA = "application/vnd.oci.image"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
SITE = f"usr/local/lib/{PYTHON}/site-packages"
COMPRESSORS = {"gzip": lambda plain: gzip.compress(plain, 1), "zstd": zstd.compress, "": bytes}
# What a machine with no network tools and low limits needs. None of it is the product's business.
CONTAINERS_CONF = """
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
"""
# A store of its own, so that tests which run side by side do not see each other's containers.
STORAGE_CONF = """
[storage]
driver = "vfs"
graphroot = "{folder}/store"
runroot = "{runroot}"
"""


def entry(name, kind=tarfile.REGTYPE, to="", mode=0o755, size=0):
    member = tarfile.TarInfo(name)
    member.type, member.linkname, member.mode, member.size = kind, to, mode, size
    return member


def link(name, to):
    return entry(name, tarfile.SYMTYPE, to)


def layer(*parts):
    """Each part is an entry, or a dictionary of files: their text, their bytes, or the Path to copy."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:
        for part in parts:
            for name, content in part.items() if isinstance(part, dict) else ():
                if isinstance(content, Path):
                    tar.add(content, name)
                else:
                    data = content.encode() if isinstance(content, str) else content
                    tar.addfile(entry(name, size=len(data)), io.BytesIO(data))
            if not isinstance(part, dict):
                tar.addfile(part)
    return buffer.getvalue()


def python_layer():
    """This interpreter, a shell and the libraries that they need. It runs, and has no packages."""
    program, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    linked = subprocess.run(["ldd", program, *stdlib.glob("lib-dynload/*.so")], capture_output=True, text=True).stdout
    libraries = [Path(each) for each in re.findall(r"(/\S+) \(0x", linked)]
    beside_libc = next(each.parent for each in libraries if each.name.startswith("libc.so"))
    for name in ("stdc++.so.6", "gcc_s.so.1", "dl.so.2", "rt.so.1", "pthread.so.0", "util.so.1"):
        libraries.append(beside_libc / f"lib{name}")
    files = {str(each if each.name.startswith("ld-") else beside_libc / each.name)[1:]: each for each in libraries}
    left_out = re.compile(r"(site-packages|test|idlelib|tkinter|ensurepip|__pycache__|lib2to3|config-.*)$")
    files |= {f"usr/local/lib/{PYTHON}/{each.name}": each for each in stdlib.iterdir() if not left_out.match(each.name)}
    files |= {f"usr/local/bin/{PYTHON}": program, "bin/sh": Path("/bin/sh"), "etc/passwd": "root:x:0:0::/root:/bin/sh"}
    return layer(files, link("usr/local/bin/python3", PYTHON), entry("tmp", tarfile.DIRTYPE, mode=0o1777))


def readable_python(*packages):
    """What the doctor reads of an interpreter and of some packages, such as "vllm-0.11.0". It does not run."""
    files = {f"usr/local/bin/{PYTHON}": Path("/bin/true"), f"usr/local/lib/{PYTHON}/os.py": ""}
    for package in packages:
        files |= {f"{SITE}/{package.partition('-')[0]}/__init__.py": "", f"{SITE}/{package}.dist-info/METADATA": ""}
    return layer(files, link("usr/local/bin/python3", PYTHON))


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def blob(folder, kind, content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (folder / "blobs" / digest(content).replace(":", "/")).write_bytes(content)
    return {"mediaType": f"{MEDIA}.{kind}", "digest": digest(content), "size": len(content)}


def manifest(folder, layers, arch="amd64", compression="gzip", **defaults):
    rootfs = {"type": "layers", "diff_ids": [digest(each) for each in layers]}
    config = blob(folder, "config.v1+json", {"architecture": arch, "os": "linux", "config": defaults, "rootfs": rootfs})
    kind = f"layer.v1.tar+{compression}".rstrip("+")
    stored = [blob(folder, kind, COMPRESSORS[compression](each)) for each in layers]
    document = {"schemaVersion": 2, "mediaType": f"{MEDIA}.manifest.v1+json", "config": config, "layers": stored}
    return blob(folder, "manifest.v1+json", document) | {"platform": {"os": "linux", "architecture": arch}}


def index(folder, *manifests):
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}"


def image(folder, *layers, **options):
    """Writes an OCI layout, and gives its reference."""
    return index(folder, manifest(folder, layers, **options))


def opened(reference, caches, arch="x86_64", progress=None, **env):
    env = {"XDG_CACHE_HOME": str(caches), "HOME": str(caches), "XDG_RUNTIME_DIR": str(caches), **env}
    return open_image(reference, arch, env, None, progress or Progress())


def skopeo(*arguments):
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *map(str, arguments)], check=True)


def push(reference, name, *options):
    skopeo("--dest-tls-verify=false", *options, reference, f"docker://{name}")
    return name


@contextlib.contextmanager
def registry(folder, **settings):
    """Runs Debian's docker-registry, and gives its address. Its log is `log` in the folder."""
    address = f"127.0.0.1:{free_port()}"
    folder.mkdir(exist_ok=True)
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": address}, **settings}
    (folder / "config.yml").write_text(json.dumps(config))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        for _ in range(300):
            with contextlib.suppress(httpx2.TransportError):
                httpx2.get(f"http://{address}/v2/", trust_env=False)
                break
            time.sleep(0.05)
        yield address
    finally:
        server.kill()
        server.wait()


def lacks(*programs):
    return not all(map(shutil.which, programs))


@contextlib.contextmanager
def podman_variables(folder):
    # With a runroot of over 50 characters, as pytest's folders can be, podman never removes a container that has ended.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as runroot:
        (folder / "containers.conf").write_text(CONTAINERS_CONF)
        (folder / "storage.conf").write_text(STORAGE_CONF.format(folder=folder, runroot=runroot))
        yield {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "XDG_CACHE_HOME": str(folder / "caches"),
        }


def containers(env):
    listing = ["podman", "ps", "--all", "--quiet", "--filter", "name=llmdoctor-"]
    return subprocess.run(listing, env=os.environ | env, capture_output=True, text=True, check=True).stdout.split()


def torch_image(folder):
    """This environment's own torch and transformers, in /usr/local, with the doctor's dependencies beside them."""
    site = Path(sysconfig.get_path("purelib"))
    if not (site / "torch").is_dir():  # an environment that borrows another's packages
        site = next(Path(each) for each in sys.path if Path(each, "torch").is_dir())
    left_out = re.compile(r".*\.pth|__pycache__|mypy.*|ruff.*|hypothesis.*|nvidia(_cuda.*)?|.*llmdoctor.*|.*__mypyc.*")
    packages = {f"{SITE}/{each.name}": each for each in site.iterdir() if not left_out.fullmatch(each.name)}
    # Guarded as pip writes it: a process that the server spawns imports this script again.
    start = 'from transformers.cli.transformers import main\nif __name__ == "__main__":\n    main()\n'
    script = f"#!/usr/local/bin/python3\n{start}"
    layers = python_layer(), layer(packages, {"usr/local/bin/transformers": script})
    return image(folder, *layers, compression="zstd", Env=["PATH=/usr/local/bin:/bin", "OMP_NUM_THREADS=1"])
