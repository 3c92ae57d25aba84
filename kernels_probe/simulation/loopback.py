"""A loopback network of Unix sockets in the scratch folder, over which an engine's processes talk to each other.

It needs no namespace, and shares no port with anything outside the run. A wish for any other host is noted and refused.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import hashlib
import os
import random
import socket
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from kernels_probe.simulation.confinement import SOCKET_PATH_LENGTH
from kernels_probe.simulation.journal import progress
from kernels_probe.simulation.patching import when_imported, wrap

LOOPBACK = "127.0.0.1"
LOCAL_HOSTS = (None, "", "*", "localhost", LOOPBACK, "0.0.0.0", "::", "::1")
FREE_PORTS = range(10000, 60000)

_addresses: weakref.WeakKeyDictionary[socket.socket, Any] = weakref.WeakKeyDictionary()
_zmq_addresses: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_folder = -1  # an open handle, since the folder's own path may be too long for a socket


def install() -> None:
    wrap(socket.socket, "__init__", _create)
    wrap(socket.socket, "getsockname", lambda real, self: _addresses.get(self) or real(self))
    wrap(socket.socket, "setsockopt", lambda real, self, *option: None if self in _addresses else real(self, *option))
    wrap(socket.socket, "bind", _bind)
    wrap(socket.socket, "connect", _connect)
    wrap(socket.socket, "connect_ex", _try_to_connect)
    wrap(socket, "getaddrinfo", _resolve)
    when_imported("zmq", _patch_zmq)


def keep_in(folder: str) -> None:
    """Begins an empty network."""
    global _folder
    _folder = os.open(folder, os.O_PATH)


def path_of(name: int | str) -> str:
    """Returns the socket file for a port or another name, in the one length to which a connection is allowed."""
    digest = hashlib.sha256(str(name).encode()).hexdigest()[:32]
    return f"/proc/self/fd/{_folder}/{digest}".ljust(SOCKET_PATH_LENGTH, "_")


def listening_on(port: int) -> socket.socket:
    """Returns a plain Unix socket, for a server that would open its port in native code."""
    listener = socket.socket(socket.AF_UNIX)
    _socket.socket.bind(listener, _vacated(port))
    listener.listen()
    return listener


def _vacated(name: int | str) -> str:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path_of(name))
    return path_of(name)


def _free_port() -> int:
    port = random.SystemRandom().choice(FREE_PORTS)
    return _free_port() if os.path.exists(path_of(port)) else port


def _is_local(host: str | None) -> bool:
    if host in (*LOCAL_HOSTS, socket.gethostname()):
        return True
    progress.stages_that_wanted_network.add(progress.stage)
    return False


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
        _addresses[self] = (LOOPBACK, 0)
    else:
        real(self, family, type, proto, fileno)


def _bind(real: Callable[..., None], self: socket.socket, address: Any) -> None:
    name = address
    if isinstance(address, tuple):
        host, port = address[:2]
        if not 0 <= port <= 65535:
            raise OverflowError("bind(): port must be 0-65535.")
        name = port or _free_port()
        address = (host or "0.0.0.0", name)
    elif (
        isinstance(address, str) and not address.startswith("\0") and not os.path.isdir(os.path.dirname(address) or ".")
    ):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), address)
    real(self, _vacated(name))
    _addresses[self] = address


def _connect(real: Callable[..., None], self: socket.socket, address: Any) -> None:
    if self.type == socket.SOCK_DGRAM:
        return  # it sends nothing, and is the usual way to learn one's own address
    host, name = address[:2] if isinstance(address, tuple) else (None, address)
    if not _is_local(host):
        raise OSError(errno.ENETUNREACH, "Network is unreachable in a dry run")
    if not os.path.exists(path_of(name)):
        progress.stages_that_wanted_network.add(progress.stage)  # such as a proxy or a sidecar
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused in a dry run")
    real(self, path_of(name))


def _try_to_connect(real: Callable[..., int], self: socket.socket, address: Any) -> int:
    return errno.ECONNREFUSED  # engines ask this to learn whether a port is free


def _resolve(real: Callable[..., Any], host: Any, port: Any, family: int = 0, type: int = 0, *_: Any, **__: Any) -> Any:
    try:
        local = host in (None, "", "localhost", socket.gethostname())
        return real(LOOPBACK if local else host, port, family, type, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        progress.stages_that_wanted_network.add(progress.stage)
        raise


def _patch_zmq(zmq: Any) -> None:
    """Moves ZeroMQ's addresses, which it opens in native code."""

    def option(real: Callable[..., Any], self: Any, name: int) -> Any:
        is_moved = name == zmq.LAST_ENDPOINT and self in _zmq_addresses
        return _zmq_addresses[self].encode() if is_moved else real(self, name)

    wrap(zmq.Socket, "bind", _bind_zmq)
    wrap(zmq.Socket, "connect", lambda real, self, addr: real(self, _zmq_endpoint(addr)))
    for name in ("get", "getsockopt"):
        wrap(zmq.Socket, name, option)


def _bind_zmq(real: Callable[..., Any], self: Any, addr: str) -> Any:
    host, _, port = addr.rpartition(":")
    if port in ("0", "*"):
        addr = f"{host}:{_free_port()}"
    _zmq_addresses[self] = addr
    return real(self, _zmq_endpoint(addr))


def _zmq_endpoint(address: str) -> str:
    if address.startswith("inproc:"):
        return address
    if not address.startswith("tcp:"):
        return f"ipc://{path_of(address.removeprefix('ipc://'))}"
    parts = urlsplit(address)
    _is_local(parts.hostname)  # every host is taken for this one, and a failure that follows is in doubt
    return f"ipc://{path_of(parts.port or 0)}"
