"""Lets Python code believe that it has bound a port, and notes when it wants the network."""

from __future__ import annotations

import errno
import itertools
import socket
import weakref
from collections.abc import Callable
from typing import Any

from kernels_probe.simulation.journal import progress
from kernels_probe.simulation.patching import nothing, wrap

LOCAL_NAMES = (None, "", "localhost")
_free_ports = itertools.count(40000)
_addresses: weakref.WeakKeyDictionary[socket.socket, Any] = weakref.WeakKeyDictionary()


def install() -> None:
    wrap(socket.socket, "__init__", _create)
    wrap(socket.socket, "getsockname", lambda real, self: _addresses.get(self) or real(self))
    wrap(socket.socket, "setsockopt", lambda real, self, *option: None if self in _addresses else real(self, *option))
    wrap(socket, "getaddrinfo", _resolve)
    stand_ins = {"bind": _bind, "listen": nothing, "connect": _connect, "connect_ex": lambda *_: errno.ECONNREFUSED}
    for name, stand_in in stand_ins.items():
        setattr(socket.socket, name, stand_in)


def _create(
    real: Callable[..., None],
    self: socket.socket,
    family: int = -1,
    type: int = -1,
    proto: int = -1,
    fileno: Any = None,
) -> None:
    if fileno is None and family in (-1, socket.AF_INET, socket.AF_INET6):
        real(self, socket.AF_UNIX, type)
        _addresses[self] = ("127.0.0.1", 0)
    else:
        real(self, family, type, proto, fileno)


def _bind(self: socket.socket, address: Any) -> None:
    if isinstance(address, tuple):
        host, port = address[:2]
        if not 0 <= port <= 65535:
            raise OverflowError("bind(): port must be 0-65535.")
        address = (host or "0.0.0.0", port or next(_free_ports))
    _addresses[self] = address


def _connect(self: socket.socket, address: Any) -> None:
    # Connecting a datagram socket sends nothing. It is the usual way to learn one's own address.
    if self.type != socket.SOCK_DGRAM:
        progress.stages_that_wanted_network.add(progress.stage)
        raise OSError(errno.ENETUNREACH, "Network is unreachable in a dry run")


def _resolve(real: Callable[..., Any], host: Any, port: Any, family: int = 0, type: int = 0, *_: Any, **__: Any) -> Any:
    try:
        local = host in (*LOCAL_NAMES, socket.gethostname())
        return real("127.0.0.1" if local else host, port, family, type, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        progress.stages_that_wanted_network.add(progress.stage)
        raise
