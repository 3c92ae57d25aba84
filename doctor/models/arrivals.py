"""Counts the bytes that reach this process from the network, long before a download writes them to its file."""

import contextlib
import os
import socket
import stat
import struct
import sys

BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


class Arrivals:
    """A count of the bytes received over TCP. Only Linux keeps it, so elsewhere it stays at zero."""

    def __init__(self) -> None:
        self._by_socket: dict[int, int] = {}

    def total(self) -> int:
        """Gives the bytes so far. A connection that has closed counts as it was last seen."""
        for name in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
            with contextlib.suppress(OSError, struct.error):  # it has closed, or is no TCP connection
                if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                    self._by_socket[status.st_ino] = _received_by(int(name))
        return sum(self._by_socket.values())


def _received_by(descriptor: int) -> int:
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
        info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
    return int(BYTES_RECEIVED.unpack(info)[0])
