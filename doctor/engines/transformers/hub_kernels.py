"""The kernels that transformers fetches from the Hub while it loads a model onto a GPU."""

import re
from collections.abc import Iterator

from doctor.engines.common.offline import is_offline, offline_kernel_cache
from doctor.engines.objections import caution, refusal
from doctor.engines.transformers.behaviour import TransformersDeploy
from doctor.facts import Finding, Fix
from doctor.facts.plan import Device
from doctor.models.figures import text_section

ON = ("true", "1", "y", "yes", "on")
ACTIVATION_KEY = re.compile(r"hidden_act|activation")
WRITTEN_IN_TRITON = ("kernels-community/liger-kernels", "kernels-community/fla")
DO_WITHOUT = Fix(
    "Have transformers use torch's own kernels. Or load the model once with the Hub in reach, and keep the cache.",
    "export USE_HUB_KERNELS=0",
)


def uses_hub_kernels(deploy: TransformersDeploy) -> bool:
    return deploy.behaviour.fetches_kernels and deploy.options.use_hub_kernels.lower() in ON


def fetched_triton_kernels(deploy: TransformersDeploy, device: Device) -> list[str]:
    return [name for name in map(_repository, _used(deploy, device)) if name in WRITTEN_IN_TRITON]


def offline_objections(deploy: TransformersDeploy, device: Device) -> Iterator[Finding]:
    """Objects to kernels that an offline load lacks. transformers does not fall back to its own."""
    cache = offline_kernel_cache(deploy.request, deploy.machine, deploy.stack)
    if cache and (lacking := [each for each in _fetched(deploy, device) if each not in cache.versions]):
        summary = "The Hub is set to offline, and kernels that transformers takes from it are not cached"
        evidence = f"{cache.folder} lacks {', '.join(lacking)}."
        yield refusal("engine.packages", "kernels-are-cached", summary, evidence, fix=DO_WITHOUT)
    elif not cache and _is_told_to_be_offline(deploy) and (needed := _fetched(deploy, device)):
        summary = "The Hub is set to offline, so transformers starts only if its kernels are in the server's cache"
        evidence = f"That cache was not seen. It needs {', '.join(needed)}."
        yield caution("engine.packages", "kernel-cache-is-seen", summary, evidence, fix=DO_WITHOUT)


def fetches_not_checked(deploy: TransformersDeploy, device: Device) -> Iterator[str]:
    """Notes that transformers asks the Hub at every start, even for cached kernels, which only a load tests."""
    is_left_open = deploy.request.depth in ("static", "dry-run") and not _is_told_to_be_offline(deploy)
    if is_left_open and (needed := _fetched(deploy, device)):
        yield (
            f"Whether the server can reach the Hub. transformers asks it for {', '.join(needed)} at every start, and"
            " stops if it cannot, unless USE_HUB_KERNELS=0."
        )


def _is_told_to_be_offline(deploy: TransformersDeploy) -> bool:
    """Tells whether the deploy is offline. This machine's variables say nothing of another's."""
    request = deploy.request
    inherits = request.image or (deploy.machine.origin == "here" and not request.definition)
    return is_offline(request, deploy.stack.env if inherits else {})


def _used(deploy: TransformersDeploy, device: Device) -> list[str]:
    model = deploy.model
    if not (uses_hub_kernels(deploy) and model and model.implementation):
        return []
    if "accelerate" not in deploy.stack.packages:  # the model is then loaded for the CPU, and moved afterwards
        return []
    if model.remote_code and deploy.request.trust_remote_code:  # its own layers take the place of transformers'
        return []
    settings = model.implementation.default_activations | dict(text_section(model.config))
    activations = [None, *(value for key, value in settings.items() if ACTIVATION_KEY.search(key))]
    kernels = model.implementation.hub_kernels
    return sorted({each.version for each in kernels if device in each.devices and each.activation in activations})


def _fetched(deploy: TransformersDeploy, device: Device) -> list[str]:
    local = [entry.partition("=")[0] for entry in deploy.options.local_kernels.split(":")]
    return [each for each in _used(deploy, device) if _repository(each) not in local]


def _repository(version: str) -> str:
    return version.partition("@")[0]
