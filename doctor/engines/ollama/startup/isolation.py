"""Cuts this process off from the network, the GPUs and the user's files, and leaves it a loopback of its own.

Ollama reaches its runner over TCP, so the filter that forbids other engines every connection cannot serve here.
"""

import ctypes
import errno
import fcntl
import platform
import socket
import struct
from pathlib import Path

from kernels_probe.simulation import confinement, driver_library
from kernels_probe.simulation.confinement import ALLOW, FAIL_WITH, JUMP_IF_AT_LEAST, JUMP_IF_EQUAL, LOAD, RETURN
from kernels_probe.simulation.journal import CannotTell

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
NOT_STARTED = "Ollama was not started: it needs a network namespace of its own, which this user cannot make here."


def isolate(scratch: Path) -> None:
    """Isolates this Linux process, which must have one thread. Raises CannotTell if the network cannot be cut."""
    if not (confinement.leave_network() and _raise_loopback()):
        raise CannotTell(NOT_STARTED)
    _forbid_other_sockets()
    confinement.write_only_in([str(scratch), "/dev/null"])
    driver_library.install(scratch / "lib")


def _raise_loopback() -> bool:
    try:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    except OSError:  # AppArmor may grant the namespace, and no right in it
        return False
    return True


def _forbid_other_sockets() -> None:
    """Allows only IPv4 sockets, which the namespace holds in. A Unix socket may lead to a resolver or a proxy."""
    calls = confinement.SYSTEM_CALLS.get(platform.machine())
    if calls is None:
        return
    unknown_call = (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS)
    instructions = [
        (LOAD, 0, 0, confinement.ARCHITECTURE_OFFSET),
        (JUMP_IF_EQUAL, 1, 0, calls.architecture),
        unknown_call,
        (LOAD, 0, 0, confinement.NUMBER_OFFSET),
        (JUMP_IF_AT_LEAST, 1, 0, confinement.FIRST_X32_CALL),
        (JUMP_IF_EQUAL, 0, 1, confinement.IO_URING_SETUP),
        unknown_call,
        (JUMP_IF_EQUAL, 0, 3, calls.socket),
        (LOAD, 0, 0, confinement.FIRST_ARGUMENT_OFFSET),
        (JUMP_IF_EQUAL, 1, 0, socket.AF_INET),
        (RETURN, 0, 0, FAIL_WITH | errno.EAFNOSUPPORT),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    prctl(confinement.PR_SET_NO_NEW_PRIVS, ctypes.c_long(1), zero, zero, zero)
    prctl(confinement.PR_SET_SECCOMP, ctypes.c_long(confinement.SECCOMP_MODE_FILTER), program, zero, zero)
