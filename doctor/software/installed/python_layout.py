"""Works out from files where an interpreter would find its packages, as its own start-up does, and runs nothing."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from doctor.small_files import text_of
from doctor.software.installed.interpreter import Interpreter
from doctor.software.installed.python_source import Module
from doctor.target import Target

VERSIONED = re.compile(r"python(3\.\d+t?)")
TRUE = ("true", "1")


def read_interpreter(python: str, modules: Iterable[str], target: Target) -> Interpreter | None:
    """Gives None where no standard library goes with it, as for a shim that chooses an interpreter when it runs."""
    venv, settings = _virtual_environment(python, target)
    stdlib = _standard_library(python, venv, settings, target)
    if stdlib is None:
        return None
    prefix, name = str(PurePosixPath(stdlib).parents[1]), os.path.basename(stdlib)
    listed = [target.absolute(entry) for entry in target.env.get("PYTHONPATH", "").split(":") if entry]
    path = [*listed, stdlib, f"{stdlib}/lib-dynload"]
    for site in _sites(stdlib, venv, settings, target):
        path += [site, *_added_by_pth_files(site, target)]
    path = list(dict.fromkeys(path))
    tag = f"cpython-{re.sub('python|[.]', '', name)}-{target.platform.arch}-linux"
    suffixes = [f".{tag}-gnu.so", f".{tag}-musl.so", ".abi3.so", ".so"]
    return Interpreter(
        executable=python,
        path=path,
        extension_suffixes=suffixes,
        version=_version(f"{prefix}/include/{name}", settings, target) or name.removeprefix("python"),
        has_headers=target.file(f"{prefix}/include/{name}/Python.h").is_file(),
        modules=_located(modules, path, [*suffixes, ".py", ".pyc"], target),
    )


def _virtual_environment(python: str, target: Target) -> tuple[str | None, dict[str, str]]:
    folder = os.path.dirname(python)
    for place in (folder, os.path.dirname(folder)):
        if text := text_of(target.file(f"{place}/pyvenv.cfg")):
            rows = (line.partition("=") for line in text.splitlines())
            return os.path.dirname(folder), {key.strip().lower(): value.strip() for key, _, value in rows}
    return None, {}


def _standard_library(python: str, venv: str | None, settings: dict[str, str], target: Target) -> str | None:
    real = target.real_path(python)
    with target.file(real).open("rb") as program:
        if program.read(2) == b"#!":
            return None
    own = target.glob(venv, "lib/python3.*") if venv else []
    named = next(filter(None, (VERSIONED.fullmatch(os.path.basename(each)) for each in (real, *own))), None)
    starts = [real, *([f"{target.real_path(settings['home'])}/python"] if "home" in settings else [])]
    home = target.env.get("PYTHONHOME", "").partition(":")[0]
    for prefix in [home] if home else (str(each) for start in starts for each in PurePosixPath(start).parents):
        for library in ("lib", "lib64"):
            if landmarks := target.glob(os.path.join(prefix, library), f"{named[0] if named else 'python3.*'}/os.py*"):
                return os.path.dirname(landmarks[0])
    return None


def _sites(stdlib: str, venv: str | None, settings: dict[str, str], target: Target) -> list[str]:
    env, name, site_module = target.env, os.path.basename(stdlib), text_of(target.file(f"{stdlib}/site.py"))

    def under(prefix: str) -> list[str]:
        usual = [f"{prefix}/{library}/{name}/site-packages" for library in (PurePosixPath(stdlib).parent.name, "lib")]
        if "dist-packages" in site_module:  # Debian's patch
            debian = (f"local/lib/{name}", "lib/python3", f"lib/{name}")
            return [*(usual if venv else ()), *(f"{prefix}/{each}/dist-packages" for each in debian)]
        return usual

    sites = under(venv) if venv else []
    if not venv or settings.get("include-system-site-packages", "true").lower() in TRUE:
        if not env.get("PYTHONNOUSERSITE"):
            sites.append(f"{env.get('PYTHONUSERBASE') or target.expand_user('~/.local')}/lib/{name}/site-packages")
        prefix = str(PurePosixPath(stdlib).parents[1]).rstrip("/")
        sites += [*(under("/usr/local") if "RPM_BUILD_ROOT" in site_module else ()), *under(prefix)]  # Fedora's patch
    return [site for site in dict.fromkeys(sites) if target.file(site).is_dir()]


def _added_by_pth_files(site: str, target: Target) -> Iterator[str]:
    for file in target.glob(site, "[!.]*.pth"):
        for line in text_of(target.file(file)).splitlines():
            if line.strip() and not line.startswith(("#", "import ", "import\t")) and "\0" not in line:
                folder = os.path.normpath(os.path.join(site, line.rstrip()))
                if os.path.exists(target.file(folder)):
                    yield folder


def _located(modules: Iterable[str], path: list[str], suffixes: list[str], target: Target) -> dict[str, str]:
    """Finds each module's folder or file. A folder with no __init__ does not count: an uninstall leaves those."""
    listings = {folder: set(os.listdir(place)) for folder in path if os.path.isdir(place := target.file(folder))}
    editable = _editable_packages(listings, target)

    def candidates(module: str) -> Iterator[str]:
        for folder, names in listings.items():
            yield from (f"{folder}/{module}{suffix}" for suffix in ("", *suffixes) if module + suffix in names)
        if module in editable:
            yield from (editable[module] + suffix for suffix in ("", *suffixes))

    def is_importable(place: str) -> bool:
        files = [place] if place.endswith(tuple(suffixes)) else [f"{place}/__init__{each}" for each in suffixes[::-1]]
        return any(os.path.isfile(target.file(file)) for file in files)

    found = {module: next(filter(is_importable, candidates(module)), None) for module in modules}
    return {module: place for module, place in found.items() if place}


def _editable_packages(listings: dict[str, set[str]], target: Target) -> dict[str, str]:
    """Reads the table of the finder that setuptools writes for `pip install -e`."""
    places: dict[str, str] = {}
    for folder, names in listings.items():
        for name in (name for name in names if name.startswith("__editable__") and name.endswith("_finder.py")):
            mapping = Module(target.file(f"{folder}/{name}")).constant("MAPPING")
            if isinstance(mapping, dict):
                places = {key: str(place) for key, place in mapping.items()} | places
    return places


def _version(headers: str, settings: dict[str, str], target: Target) -> str | None:
    defined = re.search(r'#define PY_VERSION\s+"([\d.]+)', text_of(target.file(f"{headers}/patchlevel.h")))
    stated = re.match(r"\d+(\.\d+){1,2}", settings.get("version") or settings.get("version_info", ""))
    return (defined and defined[1]) or (stated and stated[0])
