"""What a config file that nobody named may do. Whoever can change the checkout can change it, so it only describes."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from doctor.errors import UsageError
from doctor.facts import FoundConfig, Request
from doctor.pipeline.config import Config
from doctor.pipeline.values import listed
from doctor.workloads.reach import is_in_checkout

ONLY_FOR_THE_CALLER = {
    "python": "run a program",
    "image": "fetch an image and run it",
    "cluster": "run programs on other machines",
    "url": "contact another host",
    "api_key_env": "send one of your variables",
    "env": "hand over your variables",
    "allow_read": "read outside the checkout",
}
RUNNING_DEPTHS = ("probe", "warmup")


def found_config(config: Config) -> FoundConfig | None:
    """Gives None for a file that was named, or that sets nothing."""
    return FoundConfig(file=str(config.path)) if config.is_found and config.settings else None


def require_only_descriptions(config: Config, given: Mapping[str, Any]) -> None:
    """Refuses, before anything is read, each key that is the caller's alone and that the call does not override."""
    own = _own_settings(config, given)
    for key in sorted(own.keys() & ONLY_FOR_THE_CALLER.keys()):
        _refuse(config, key, ONLY_FOR_THE_CALLER[key])
    for key in ("file", "machine"):
        _require_in_checkout(config, key, listed(own.get(key)), "read")
    if own.get("depth") in RUNNING_DEPTHS and (given.get("image") or given.get("cluster")):
        _refuse(config, "depth", "run programs in the image or on the cluster")


def require_outputs_in_checkout(config: Config) -> None:
    if config.is_found:
        _require_in_checkout(config, "output", config.settings["output"], "write")


def require_nothing_runs(config: Config, given: Mapping[str, Any], request: Request, has_its_command: bool) -> None:
    """Refuses the keys that only describe a deploy at static depth, where the request goes further."""
    own = _own_settings(config, given)
    if config.is_found and has_its_command and (request.depth in RUNNING_DEPTHS or request.cluster):
        _refuse(config, "command", "run it", otherwise="pass --depth static")
    if own.get("trust_remote_code") and request.depth != "static":
        _refuse(config, "trust_remote_code", "run the model's code", otherwise="pass --trust-remote-code yourself")
    if own.get("yes") and (request.depth == "warmup" or request.image):
        _refuse(config, "yes", "download any amount", otherwise="pass --yes yourself")


def _own_settings(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.settings.items() if config.is_found and given.get(key) is None}


def _require_in_checkout(config: Config, key: str, paths: Iterable[Any], verb: str) -> None:
    if not all(is_in_checkout(str(path)) for path in paths):
        _refuse(config, key, f"{verb} outside the checkout")


def _refuse(config: Config, key: str, deed: str, otherwise: str = "skip it with --no-config") -> NoReturn:
    raise UsageError(
        f"{config.path}: `{key.replace('_', '-')}` would have llmdoctor {deed}, which a file that was only found may"
        f" not. If you trust it, pass --config {config.path}. Or {otherwise}."
    )
