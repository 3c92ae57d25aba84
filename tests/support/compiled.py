"""Real shared libraries, compiled for the test."""

import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace

import pytest

from doctor.engines.installed import interests
from doctor.software.installed.interpreter import Interpreter
from doctor.software.installed.libraries import observe_libraries
from doctor.target import Target
from tests.support.deploys import stack

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="old CPUs come from Debian's qemu-user")

# Ordinary code, of the kind in which a compiler uses whatever -march allows.
ORDINARY = (
    "".join(
        f"KERNEL void blend{n}(float *restrict out, const float *restrict in, int *restrict bits, int by) {{"
        f" for (int i = 0; i < 64; i++) {{ out[i] = in[i] * {n + 2}.25f + out[i]; bits[i] += by * {n + 3}; }}"
        f" bits[0] <<= by; }}\ndouble mix{n}(double x, long y) {{ return x * {n}.75 + y; }}\n"
        for n in range(10)
    )
    + "void run(void) { static float a[64], b[64]; static int c[64]; blend1(a, b, c, 1); a[0] = mix1(a[1], c[2]); }\n"
)
PLAIN = "#define KERNEL __attribute__((noinline))\n" + ORDINARY
CLONED = '#define KERNEL __attribute__((target_clones("avx512f", "avx2", "default")))\n' + ORDINARY


def library(path, source="int answer(void) { return 42; }", *flags, language="c"):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-O3", "-s", f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", "-o", path]
    subprocess.run([*command, "-x", language, "-", "-x", "none", *flags], input=source, text=True, check=True)
    return path


def scanned(site, env=None, base=None, **modules):
    """A stack whose libraries are those under `site`."""
    software = base or stack()
    places = {name: str(place) for name, place in modules.items()}
    interpreter = Interpreter(sys.executable, [str(site)], [SUFFIX, ".abi3.so", ".so"])
    libraries = observe_libraries(
        stack(modules=places, torch=software.torch),
        interpreter,
        replace(Target.here(), env=env or {}),
        interests().kernels,
    )
    return stack(torch=software.torch, packages=software.packages, libraries=libraries)
