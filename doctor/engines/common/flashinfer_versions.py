"""FlashInfer's packages of kernels, which must be of its own version. The source is its jit/env.py."""

from collections.abc import Iterator

from doctor.engines.common.variables import environment
from doctor.engines.deploy import AnyDeploy
from doctor.engines.objections import caution, refusal
from doctor.facts import Finding, Fix
from doctor.facts.base import release

MAIN, CUBIN, JIT_CACHE = "flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache"
NO_CHECK, OWN_CUBINS = "FLASHINFER_DISABLE_VERSION_CHECK", "FLASHINFER_CUBIN_DIR"  # any text but none sets either
VARIABLES = (NO_CHECK, OWN_CUBINS)

CHECKS_FROM = (0, 4)  # a build from source, which calls itself 0.0.0, is spared too
OWN_CUBINS_WIN_FROM = (0, 6, 16)
MATCHES_WHOLE_VERSION_FROM = (0, 7)
IGNORES_MISMATCH_FROM = (0, 7, 2)


def flashinfer_version_objections(deploy: AnyDeploy) -> Iterator[Finding]:
    """Judges a deploy that imports FlashInfer."""
    packages, env = deploy.stack.packages, environment(deploy)
    version = packages.get(MAIN, "")
    if release(version) < CHECKS_FROM or env.get(NO_CHECK):
        return
    has_own_cubins = bool(env.get(OWN_CUBINS)) and release(version) >= OWN_CUBINS_WIN_FROM
    if packages.get(CUBIN) and packages[CUBIN] != version and not has_own_cubins:
        yield _mismatch(deploy, CUBIN, "download its kernels when it needs them")
    if packages.get(JIT_CACHE) and not _cache_matches(packages[JIT_CACHE], version):
        yield _mismatch(deploy, JIT_CACHE, "compile its kernels, which takes nvcc")


def _cache_matches(cache: str, version: str) -> bool:
    """Compares the cache's version with FlashInfer's. It ends in that of its CUDA, as 0.6.14+cu129 does."""
    if release(version) < MATCHES_WHOLE_VERSION_FROM:
        return cache.startswith(version)
    return cache == version or cache.startswith(f"{version}+")


def _mismatch(deploy: AnyDeploy, package: str, instead: str) -> Finding:
    stack, rule = deploy.stack, "flashinfer-versions-match"
    version = stack.packages[MAIN]
    summary = f"{package} {stack.packages[package]} does not match {MAIN} {version}"
    fix = Fix(f"Install {package} {version}, or remove it.", stack.pip(f"uninstall -y {package}"))
    if release(version) >= IGNORES_MISMATCH_FROM:
        why = f"FlashInfer will ignore it, and {instead}."
        return caution("engine.packages", rule, summary, why, fix=fix, subject=package)
    why = f"FlashInfer refuses to be imported then, unless {NO_CHECK} is set."
    # No later release of the engine changes what this release of FlashInfer does, so the rule does not age.
    return refusal("engine.packages", rule, summary, why, fix=fix, basis="observed", subject=package)
