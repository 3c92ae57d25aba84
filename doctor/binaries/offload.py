"""The AMD targets in a library's offload bundles, from their headers alone, as ClangOffloadBundler.rst has them."""

import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from doctor.binaries.elf import Elf, MalformedElf
from doctor.facts.library import GpuCode

PLAIN, COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
COUNT = struct.Struct(f"<{len(PLAIN)}sQ")  # magic, entries
ENTRY = struct.Struct("<QQQ")  # the code's offset and size, and the length of its id
WRAPPER = struct.Struct("<4xHH")  # version, method
# By version: the size of the whole header, and the layout of the bundle's total size, which the first does not state.
WRAPPERS = {1: (20, None), 2: (24, "<I"), 3: (32, "<Q")}
ZLIB, ZSTD = 0, 1
PAGE = 4096  # each bundle starts on one
LONGEST_HEADER = 2 * PAGE
LARGEST_BLOCK = 1 << 18  # zstd gives nothing until it has a whole block, of up to half of this
WIDEST_WINDOW_LOG = 31
NOT_UNDERSTOOD = "its HIP code is in a layout that is not understood"


def hip_code(elf: Elf) -> tuple[GpuCode, ...]:
    """Names each target as clang does: gfx942, gfx90a:xnack-, gfx11-generic or amdgcnspirv."""
    start, size = elf.section(b".hip_fatbin") or (0, 0)
    if not size or kernel_pack_reference(elf):
        return ()
    units = Counter(_bundles(elf, start, start + size))
    return tuple(GpuCode(targets, count) for targets, count in units.most_common() if targets)


def kernel_pack_reference(elf: Elf) -> bytes | None:
    """Reads the pointer to .kpack files, where newer ROCm builds keep the code. Their section is left empty."""
    place = elf.section(b".rocm_kpack_ref")
    return elf.read(*place) if place else None


def _bundles(elf: Elf, offset: int, end: int) -> Iterator[tuple[str, ...]]:
    while offset < end:
        head = elf.read(offset, min(LONGEST_HEADER, end - offset))
        if not head[0]:
            offset += len(head) - len(head.lstrip(b"\0"))
            continue
        try:
            targets, size = _compressed(elf, offset, end) if head.startswith(COMPRESSED) else _plain(head)
        except struct.error as error:
            raise MalformedElf(NOT_UNDERSTOOD) from error
        if offset + size > end:
            raise MalformedElf(NOT_UNDERSTOOD)
        yield targets
        offset += size


def _plain(head: bytes) -> tuple[tuple[str, ...], int]:
    """Gives a bundle's targets and its size."""
    magic, count = COUNT.unpack_from(head)
    if magic != PLAIN:
        raise MalformedElf(NOT_UNDERSTOOD)
    position, size, targets = COUNT.size, 0, set()
    for _ in range(count):
        start, length, id_length = ENTRY.unpack_from(head, position)
        (name,) = struct.unpack_from(f"{id_length}s", head, position + ENTRY.size)
        position += ENTRY.size + id_length
        size = max(size, start + length)
        if length and (target := _target(name.decode(errors="replace"))):
            targets.add(target)
    return tuple(sorted(targets)), max(size, position)


def _target(entry_id: str) -> str | None:
    """Gives the AMD target in an id such as hipv4-amdgcn-amd-amdhsa--gfx942:xnack-. The host's entry has none."""
    _, is_amd, target = entry_id.partition("-amd-amdhsa-")
    return target.removeprefix("unknown").lstrip("-") if is_amd else None


def _compressed(elf: Elf, offset: int, end: int) -> tuple[tuple[str, ...], int]:
    version, method = elf.unpack(WRAPPER.format, offset)
    if version not in WRAPPERS or method not in (ZLIB, ZSTD):
        raise MalformedElf(NOT_UNDERSTOOD)
    header, total = WRAPPERS[version]
    size = elf.unpack(total, offset + WRAPPER.size)[0] if total else _distance_to_next(elf, offset, end)
    if size <= header:
        raise MalformedElf(NOT_UNDERSTOOD)
    inflate: Callable[[bytes], bytes] = _zstd_head if method == ZSTD else _zlib_head
    targets, _ = _plain(inflate(elf.read(offset + header, min(size - header, LARGEST_BLOCK))))
    return targets, size


def _distance_to_next(elf: Elf, offset: int, end: int) -> int:
    """Finds where a bundle of version 1 ends, without inflating all of it."""
    openings = (PLAIN[: WRAPPER.size], elf.read(offset, WRAPPER.size))
    pages = range(offset + PAGE, end - WRAPPER.size, PAGE)
    return next((page for page in pages if elf.read(page, WRAPPER.size) in openings), end) - offset


def _zlib_head(stream: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(stream, LONGEST_HEADER)
    except zlib.error as error:
        raise MalformedElf("its compressed HIP code is damaged") from error


def _zstd_head(stream: bytes) -> bytes:
    from doctor.zstd import zstd  # only a ROCm stack pays for loading it

    options = {zstd.DecompressionParameter.window_log_max.value: WIDEST_WINDOW_LOG}
    try:
        return zstd.ZstdDecompressor(options=options).decompress(stream, LONGEST_HEADER)
    except zstd.ZstdError as error:
        raise MalformedElf("its compressed HIP code is damaged") from error
