"""A machine's interfaces and addresses. Nothing is sent to learn them, except perhaps a query for its own name."""

import contextlib
import hashlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from doctor.facts.network import Interface, Network
from doctor.small_files import text_of
from doctor.target import Target

VARIABLES = re.compile(r"(NCCL|GLOO)_\w+|\w+_HOST_IP")
NCCL_CONFIG = "etc/nccl.conf"
OUTSIDE_ADDRESS = ("203.0.113.1", 9)  # set aside for documentation, so only the default route leads there


def network_variables(env: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in env.items() if value is not None and VARIABLES.fullmatch(name)}


def observe_network(target: Target) -> Network:
    root = target.root
    configured = dict(re.findall(r"(?m)^(NCCL_\w+)=(.*)$", text_of(root / NCCL_CONFIG)))
    return Network(
        namespace=_namespace(root),
        interfaces=tuple(sorted(_interfaces(root), key=lambda each: ":" in each.address)),
        named_address=_named_address(),
        outward_address=_outward_address(),
        rdma_ports=tuple(_rdma_ports(root)),
        variables=configured | network_variables(target.env),
    )


def _namespace(root: Path) -> str:
    place = root / "proc/self/ns/net"
    identity = text_of(root / "proc/sys/kernel/random/boot_id") + os.readlink(place) if place.is_symlink() else ""
    return hashlib.sha256((identity or socket.gethostname()).encode()).hexdigest()[:12]


def _interfaces(root: Path) -> Iterator[Interface]:
    states = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        state = states.get(name)
        for each in addresses if state is None or state.isup else ():
            if each.family in (socket.AF_INET, socket.AF_INET6) and each.netmask:
                yield Interface(
                    name=name,
                    address=each.address.partition("%")[0],
                    prefix=int(ipaddress.ip_address(each.netmask)).bit_count(),
                    is_local_bridge=_is_local_bridge(root / "sys/class/net" / name),
                    megabits=(state and state.speed) or None,
                )


def _is_local_bridge(interface: Path) -> bool:
    """Tells whether this is a bridge of which no port leaves the machine, as a device or one on top of it does."""
    ports = [interface.with_name(port.name) for port in interface.glob("brif/*")]
    leaves = any((port / "device").exists() or any(port.glob("lower_*")) for port in ports)
    return (interface / "bridge").exists() and not leaves


def _named_address() -> str | None:
    """Gives the first address of the host's name that can be bound, as Gloo does."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
            trial.bind(address)
            return str(address[0]).partition("%")[0]
    return None


def _outward_address() -> str | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as trial:
        trial.connect(OUTSIDE_ADDRESS)  # which only looks up the route
        return str(trial.getsockname()[0])
    return None


def _rdma_ports(root: Path) -> Iterator[str]:
    """Yields the active RDMA ports. A container sees the host's in /sys even with no device to use them by."""
    if any(root.glob("dev/infiniband/uverbs*")):
        for state in sorted(root.glob("sys/class/infiniband/*/ports/*/state")):
            if text_of(state).endswith(" ACTIVE"):
                yield f"{state.parents[2].name}:{state.parent.name}"
