"""How a later file, or a service that extends another, changes what came before."""

from dataclasses import replace

from doctor.workloads.compose.values import Value

REPLACED = ("command", "entrypoint")
LIST = "tag:yaml.org,2002:seq"


def normalised(service: Value) -> Value:
    """Gives one syntax to those fields that have two, so that they can be merged."""
    fields = dict(service.entries())
    if isinstance(service["environment"].value, list):
        fields["environment"] = service["environment"].holding(dict(map(_setting, service["environment"].items())))
    if isinstance(service["build"].value, str):
        fields["build"] = service["build"].holding({"context": service["build"]})
    for key in ("env_file", "tmpfs"):
        if service[key]:
            fields[key] = service[key].holding(service[key].one_or_more())
    return service.holding(fields)


def _setting(entry: Value) -> tuple[str, Value]:
    name, is_set, value = entry.text().partition("=")
    return name, entry.holding(value if is_set else None)


def merged(earlier: Value, later: Value, path: tuple[str, ...] = ()) -> Value:
    """Lays a later value over an earlier one.

    Lists are joined, and of two with one target the reader takes the last.
    """
    field = path[2] if len(path) == 3 and path[0] == "services" else None
    if later.tag == "!override" or earlier.tag == "!reset" or field in REPLACED:
        return later
    if not later:
        return earlier
    if field == "environment":
        return _merged_variables(earlier, later)
    if isinstance(earlier.value, list) and isinstance(later.value, list):
        return earlier.holding(earlier.value + later.value)
    if not (isinstance(earlier.value, dict) and isinstance(later.value, dict)):
        return later
    fields = dict(earlier.value)
    for key, value in later.value.items():
        is_merged = key in fields and value.tag != "!reset"
        fields[key] = merged(fields[key], value, (*path, key)) if is_merged else value
    return replace(earlier, value=fields, tag=later.tag)


def _merged_variables(earlier: Value, later: Value) -> Value:
    """Merges two `environment`s. Compose makes a list of the result, in which `!reset` finds no variable."""
    is_list = earlier.tag == LIST
    changes = {name: value for name, value in later.entries().items() if not (is_list and value.tag == "!reset")}
    return replace(earlier, value=earlier.entries() | changes, tag=LIST)


def without_resets(value: Value) -> Value:
    """Takes out what is marked `!reset`, once the merge has let it displace what came before."""
    if isinstance(value.value, list):
        return value.holding([without_resets(item) for item in value.value if item.tag != "!reset"])
    if isinstance(value.value, dict):
        return value.holding({key: without_resets(each) for key, each in value.value.items() if each.tag != "!reset"})
    return value
