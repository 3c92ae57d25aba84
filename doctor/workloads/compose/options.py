"""A service's GPUs, limits and mounts, as the options of the `docker run` that would give the same."""

import re
from collections.abc import Iterator

from doctor.workloads.command.docker import SIZE
from doctor.workloads.compose.values import Value
from doctor.workloads.placeholders import first_placeholder, is_known, placeholder

Options = Iterator[tuple[str, str]]
SHORT_VOLUME = re.compile(r"((?:[A-Za-z]:(?=[\\/].*:))?[^:]*):([^:]+)(?::.*)?")


def run_options_of(service: Value, model: Value) -> list[str]:
    options = (*_plain(service), *_gpus(service), *_devices(service), *_mounts(service, model))
    return [*(word for option in options for word in option), *(["--privileged"] * service["privileged"].is_true())]


def gpu_requests(service: Value) -> list[Value]:
    reserved = service["deploy"]["resources"]["reservations"]["devices"].items()
    return [*filter(_asks_for_gpus, reserved), *service["gpus"].one_or_more()]


def memory_limit(service: Value) -> Value:
    return service["deploy"]["resources"]["limits"]["memory"] or service["mem_limit"]


def _asks_for_gpus(device: Value) -> bool:
    if not device["capabilities"]:
        device.refuse("needs `capabilities: [gpu]` in each entry, or Compose refuses it")
    capabilities = {each.text() for each in device["capabilities"].items()}
    return bool(capabilities & {"gpu", "nvidia", "compute"}) or device["driver"].text() in ("nvidia", "cdi")


def _plain(service: Value) -> Options:
    for option, size in (("--shm-size", service["shm_size"]), ("--memory", memory_limit(service))):
        if size.text() not in ("", "-1"):
            yield option, _size(size)
    for option, key in (("--runtime", "runtime"), ("--workdir", "working_dir"), ("--ipc", "ipc")):
        if text := service[key].text():
            yield option, re.sub("^service:", "container:", text)


def _size(value: Value) -> str:
    if is_known(value.text()) and not SIZE.fullmatch(value.text()):
        value.refuse("is not a size, such as 512m or 8g")
    return value.text()


def _gpus(service: Value) -> Options:
    counts, ids, asked = [], [], _capabilities(service)
    for request in gpu_requests(service):
        named = [] if isinstance(request.value, str) else [each.text() for each in request["device_ids"].items()]
        if named and request["count"]:
            request.refuse("has both `count` and `device_ids`, which Compose refuses")
        if named and request["driver"].text() == "cdi":
            yield from (("--device", name) for name in named)
        elif named:
            ids += named
        else:
            counts.append(_count(request.field("count")))
    yield from _gpus_option(counts, ids, asked)


def _gpus_option(counts: list[str], ids: list[str], asked: str) -> Options:
    if unknown := [count for count in counts if not is_known(count)]:
        yield "--gpus", unknown[0]
    elif "all" in counts or "all" in ids:
        yield "--gpus", f"all{asked}"
    elif ids:  # Each request is served by itself, and a count takes the first GPUs.
        first = map(str, range(max(map(int, counts), default=0)))
        yield "--gpus", f'"device={",".join(dict.fromkeys([*first, *ids]))}"{asked}'
    elif counts:
        yield "--gpus", max(counts, key=int) + asked


def _capabilities(service: Value) -> str:
    """Gives the field of --gpus that names the driver's capabilities, where the service leaves CUDA out of them."""
    requests = (request for request in gpu_requests(service) if not isinstance(request.value, str))
    named = {each.text() for request in requests for each in request["capabilities"].items()} - {"gpu", "nvidia"}
    is_plain = all(name.isalnum() for name in named)
    return f',"capabilities={",".join(sorted(named))}"' if named and is_plain and "compute" not in named else ""


def _count(count: Value) -> str:
    if count.text().lower() in ("", "all", "-1"):
        return "all"
    if is_known(count.text()) and not re.fullmatch(r"[0-9]{1,4}", count.text()):
        count.refuse("must be a number of GPUs, or all")
    return count.text()


def _devices(service: Value) -> Options:
    return (("--device", device.field("source").text()) for device in service["devices"].items())


def _mounts(service: Value, model: Value) -> Options:
    by_target = dict(_volume(entry, model) for entry in service["volumes"].items())
    by_target |= dict(_config_mounts(service, model))
    yield from by_target.values()
    yield from (("--tmpfs", entry.text()) for entry in service["tmpfs"].items())


def _volume(entry: Value, model: Value) -> tuple[str, tuple[str, str]]:
    if isinstance(entry.value, dict):
        kind, source, target = entry["type"].text(), entry["source"].text(), entry["target"].text()
    else:
        parts = SHORT_VOLUME.fullmatch(entry.text())
        source, target = parts.groups() if parts else ("", entry.text())
        kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    target = target.rstrip("/")
    if kind == "tmpfs":
        size = entry["tmpfs"]["size"]
        return target, ("--tmpfs", f"{target}:size={_size(size)}" if size else target)
    device = model["volumes"][source]["driver_opts"]["device"].text()
    if kind == "bind":
        source = entry.holding(source).path()
    elif device.startswith("/") or not is_known(device):  # a named volume that stands for a folder
        source = device
    return target, _mount(source, target)


def _configs(service: Value, model: Value) -> Iterator[tuple[str, Value]]:
    """Yields each config's path in the container, and its definition."""
    for entry in service["configs"].items():
        name = entry.field("source").text()
        target = entry["target"].text() if isinstance(entry.value, dict) else ""
        yield target or f"/{name}", model["configs"][name]


def inline_configs(service: Value, model: Value) -> dict[str, str]:
    contents = ((target, config["content"]) for target, config in _configs(service, model))
    return {target: content.text() for target, content in contents if content and is_known(content.text())}


def _config_mounts(service: Value, model: Value) -> Iterator[tuple[str, tuple[str, str]]]:
    inline = inline_configs(service, model)
    for target, config in _configs(service, model):
        if target not in inline:
            unseen = config["content"].text() or placeholder(config.label, f"reads {target}, a config from elsewhere")
            yield target, _mount(config["file"].path() if config["file"] else first_placeholder(unseen), target)


def _mount(source: str, target: str) -> tuple[str, str]:
    if ":" in source:  # such as a drive of Windows
        return "--mount", f"type=bind,source={source},target={target}"
    return "--volume", f"{source}:{target}" if source else target
