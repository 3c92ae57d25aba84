"""Opens the value of --image as a target whose root holds the image's files."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace

from doctor.cache import Lease
from doctor.facts.stack import Image
from doctor.progress import Progress
from doctor.software.image.cache import Cache
from doctor.software.image.errors import BadImage, Unavailable
from doctor.software.image.files import DockerArchive, OciLayout
from doctor.software.image.reference import parse_reference
from doctor.software.image.source import Build, ImageSource
from doctor.target import Platform, Target

FILE_FORMS = {"oci": OciLayout, "oci-archive": OciLayout, "docker-archive": DockerArchive}
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def source_of(reference: str, env: Mapping[str, str], timeout: float | None = None) -> ImageSource:
    if sys.platform == "win32":
        raise BadImage("Windows cannot hold an image's files. Run llmdoctor in WSL.")
    form, colon, place = reference.partition(":")
    if colon and form in FILE_FORMS:
        return FILE_FORMS[form](place)
    if re.search(r"\.(tar(\.\w+)?|tgz)$", reference) and os.path.isfile(reference):
        raise BadImage(f"{reference} is a file. Give docker-archive:{reference}, or oci:{reference}.")
    parsed = parse_reference(reference)
    from doctor.software.image.registry import Registry  # slow to import

    return Registry(parsed, env, Cache(env), timeout)


def open_image(
    reference: str, arch: str, env: Mapping[str, str], timeout: float | None, progress: Progress
) -> tuple[Image, Target | None]:
    """Gives no target for an image that cannot be had, or that a machine of that architecture cannot run."""
    progress.step(f"looking up {reference}")
    try:
        with source_of(reference, env, timeout) as source:
            build = source.build_for(arch)
            if build.config.os != "linux":
                raise BadImage(f"{reference} is an image for {build.config.os}, and only those for Linux are read.")
            if build.config.arch != arch:
                return _described(build, None), None
            target = _target(build, Cache(env).root_of(build, source, reference, progress))
    except Unavailable as trouble:
        return trouble.image, None
    return _described(build, target), target


def _target(build: Build, root: Lease) -> Target:
    defaults, platform = build.defaults, Platform("linux", build.config.arch)
    folder, entrypoint = defaults.working_dir or "/", tuple(defaults.entrypoint or ())
    bare = Target(root.path, {}, platform, folder=folder, entrypoint=entrypoint, lease=root)
    return replace(bare, env={"PATH": USUAL_PATH, "HOME": _home(defaults.user, bare), **defaults.variables})


def _home(user: str | None, target: Target) -> str:
    name, passwd = (user or "").partition(":")[0] or "0", target.file("/etc/passwd")
    rows = [line.split(":") for line in passwd.read_text(errors="replace").splitlines()] if passwd.is_file() else []
    homes = (row[5] for row in rows if len(row) > 5 and name in (row[0], row[2]))
    return next(homes, "/root" if name in ("0", "root") else "/")


def _described(build: Build, target: Target | None) -> Image:
    return Image(
        id=build.id,
        arch=build.config.arch,
        architectures=build.architectures,
        is_read=target is not None,
        entrypoint=next(iter(build.defaults.entrypoint or ()), None),
        compat_driver=_compat_driver(target) if target else None,
    )


def _compat_driver(target: Target) -> str | None:
    """Gives the version of the image's own libcuda, which NVIDIA's container toolkit prefers to an older host's."""
    paths = target.glob("/usr/local/cuda/compat", "libcuda.so.*.*")
    return next((found[1] for path in paths if (found := re.search(r"\.so\.(\d+(\.\d+)+)$", path))), None)
