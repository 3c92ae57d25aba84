"""Lets the doctor see where a fatal signal struck, without root, a debugger or a compiler.

The handler is machine code, because a Python callback would hang when a native thread faults. It writes a record to
a pipe and waits, so that the doctor can read this process's memory map.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import stat
import struct
import sys

RECORD = struct.Struct("<qi4xi4xQQ")  # pid, signal, si_code, si_addr, instruction pointer
SA_SIGINFO, SA_ONSTACK = 4, 0x08000000

_pages: list[mmap.mmap] = []


def _handler(pipe: int) -> bytes:
    return b"".join(
        [
            b"\xff\xb2\xa8\x00\x00\x00",  # push [rdx+168]: the context's instruction pointer
            b"\xff\x76\x10\xff\x76\x08\x57",  # push [rsi+16]; push [rsi+8]; push rdi
            b"\xb8\x27\x00\x00\x00\x0f\x05\x50",  # push getpid()
            b"\xbf" + struct.pack("<I", pipe) + b"\x48\x89\xe6\xba" + struct.pack("<I", RECORD.size),
            b"\xb8\x01\x00\x00\x00\x0f\x05",  # write(pipe, rsp, size)
            b"\xb8\x22\x00\x00\x00\x0f\x05\xeb\xf7",  # pause(), for ever
        ]
    )


def install(pipe: int) -> None:
    """Installs the handler. Where that cannot be done, faulthandler still gives the Python frames."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return
    try:
        if not stat.S_ISFIFO(os.fstat(pipe).st_mode):
            return
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    except OSError:  # a wrapper closed the pipe, or SELinux forbids executable memory
        return
    page.write(_handler(pipe))
    _pages.append(page)
    action = struct.pack("<Q128xI12x", ctypes.addressof(ctypes.c_char.from_buffer(page)), SA_SIGINFO | SA_ONSTACK)
    for number in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
        ctypes.CDLL(None).sigaction(int(number), action, None)
