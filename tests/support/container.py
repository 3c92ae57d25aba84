"""Makes this process look as it would in a container that forbids some system calls."""

import ctypes
import errno
import struct

X86_64_CALLS = {"prctl": 157, "unshare": 272}


def forbid(*calls):
    program = [(0x20, 0, 0, 0)]
    for call in calls:
        program += [(0x15, 0, 1, X86_64_CALLS[call]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    assert prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
    assert prctl(22, ctypes.c_long(2), struct.pack("HP", len(program), ctypes.addressof(code)), zero, zero) == 0
