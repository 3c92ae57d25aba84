"""Cuts this process off from the network, the GPUs and the user's files, and leaves it a loopback of its own.

Ollama reaches its runner over TCP, so the filter that forbids other engines every connection cannot serve here.
"""

import fcntl
import socket
import struct
from pathlib import Path

from kernels_probe.simulation import confinement, driver_library
from kernels_probe.simulation.journal import CannotTell

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
NOT_STARTED = "Ollama was not started: it needs a network namespace of its own, which this user cannot make here."


def isolate(scratch: Path) -> None:
    """Isolates this Linux process, which must have one thread. Raises CannotTell if the network cannot be cut."""
    if not (confinement.leave_network() and _raise_loopback()):
        raise CannotTell(NOT_STARTED)
    confinement.filter_system_calls(socket.AF_INET)  # the namespace holds those in, and would not hold Unix sockets
    confinement.write_only_in([str(scratch), "/dev/null"])
    driver_library.install(scratch / "lib")


def _raise_loopback() -> bool:
    try:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    except OSError:  # AppArmor may grant the namespace, and no right in it
        return False
    return True
