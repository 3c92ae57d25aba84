"""Reads just the parts of a 64-bit ELF file that are asked for. Every offset in it is distrusted."""

import os
import struct
import time
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from doctor.facts.library import Defect
from doctor.scan_cache import file_identity

X86_64 = 62
PT_LOAD, PT_DYNAMIC, PT_GNU_EH_FRAME = 1, 2, 0x6474E550
DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_STRSZ = 1, 4, 5, 6, 7, 8, 10
DT_PLTRELSZ, DT_SONAME, DT_RPATH, DT_JMPREL, DT_INIT_ARRAY, DT_INIT_ARRAYSZ, DT_RUNPATH = 2, 14, 15, 23, 25, 27, 29
DT_GNU_HASH, DT_VERSYM, DT_VERDEF, DT_VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE
R_RELATIVE, R_IRELATIVE = 8, 37
STB_GLOBAL, STT_GNU_IFUNC, VER_FLG_WEAK = 1, 10, 2
USUAL_FRAME_TABLE = b"\x01\x1b\x03\x3b"  # 32-bit entries, relative to the table's header
SYMBOL = struct.Struct("<IBBHQQ")
LARGEST_TABLE_BYTES = 256 << 20
LONGEST_CHAIN = 4096


class MalformedElf(ValueError):
    def __init__(self, problem: str, defect: Defect | None = None) -> None:
        super().__init__(problem)
        self.defect = defect


class Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


class Elf:
    """Uses pread: mapping 5 GB would count against the doctor's memory, and a file cut short would raise SIGBUS."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._tables: dict[int, int] = {}
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            now_ns, status = time.time_ns(), os.fstat(self._descriptor)
            self.size, self.identity = status.st_size, file_identity(status, now_ns)
            if self.read(0, 6) != b"\x7fELF\x02\x01":
                raise MalformedElf("it is not a 64-bit little-endian ELF file", "foreign")
            self.machine, start, self._sections_at, count, *self._section_counts = self.unpack("<2xH12xQQ8xH2xHH", 16)
            self.segments = [Segment(*row) for row in struct.iter_unpack("<I4xQQ8xQ16x", self.read(start, 56 * count))]
            self._loads = [segment for segment in self.segments if segment.kind == PT_LOAD]
            if any(segment.offset + segment.size > self.size for segment in self._loads):
                raise MalformedElf("it is truncated", "truncated")
            self._entries = list(self._dynamic_entries())
            self.dynamic = dict(self._entries)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or not 0 <= length <= min(self.size - offset, LARGEST_TABLE_BYTES):
            raise MalformedElf("it is truncated, or points past its own end")
        data = os.pread(self._descriptor, length, offset)
        if len(data) < length:
            raise MalformedElf("it shrank while it was being read")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def offset_of(self, address: int) -> int:
        for segment in self._loads:
            if segment.address <= address < segment.address + segment.size:
                return address - segment.address + segment.offset
        raise MalformedElf(f"address {address:#x} lies outside it")

    def _table(self, tag: int) -> int:
        if tag not in self.dynamic:
            raise MalformedElf("its dynamic section is incomplete")
        if tag not in self._tables:
            self._tables[tag] = self.offset_of(self.dynamic[tag])
        return self._tables[tag]

    def _dynamic_entries(self) -> Iterator[tuple[int, int]]:
        segment = next((segment for segment in self.segments if segment.kind == PT_DYNAMIC), None)
        table = self.read(segment.offset, min(segment.size // 16, LONGEST_CHAIN) * 16) if segment else b""
        for tag, value in struct.iter_unpack("<qQ", table):
            if tag == 0:
                return
            yield tag, value

    def _bytes_from(self, offset: int, most: int) -> bytes:
        return self.read(offset, max(min(most, self.size - offset), 0))

    def _string(self, index: int) -> str:
        return os.fsdecode(self._bytes_from(self._table(DT_STRTAB) + index, 4096).partition(b"\0")[0])

    def strings(self, tag: int) -> list[str]:
        return [self._string(value) for found, value in self._entries if found == tag]

    @cached_property
    def _sections(self) -> tuple[list[tuple[Any, ...]], bytes]:
        """Gives each section's name, offset and size, and the table that the names point into."""
        count, names_index = self._section_counts
        rows = list(struct.iter_unpack("<I20xQQ24x", self.read(self._sections_at, 64 * count)))
        return (rows, self.read(*rows[names_index][1:])) if names_index < len(rows) else ([], b"")

    def section(self, name: bytes) -> tuple[int, int] | None:
        """Gives a section's offset and size."""
        rows, names = self._sections
        return next(((offset, size) for index, offset, size in rows if names.startswith(name + b"\0", index)), None)

    @cached_property
    def _gnu_hash(self) -> tuple[int, tuple[int, ...], int, int, int] | None:
        """Gives the first hashed symbol, the Bloom filter and its shift, and the buckets' place and number."""
        if DT_GNU_HASH not in self.dynamic:
            return None
        start = self._table(DT_GNU_HASH)
        buckets, first, words, shift = self.unpack("<4I", start)
        if not buckets or not words:
            raise MalformedElf("its symbol hash table is empty")
        return first, self.unpack(f"<{words}Q", start + 16), shift % 64, start + 16 + 8 * words, buckets

    def _symbols(self, count: int) -> Iterator[tuple[Any, ...]]:
        return SYMBOL.iter_unpack(self.read(self._table(DT_SYMTAB), SYMBOL.size * count))

    def _string_table(self) -> bytes:
        return self.read(self._table(DT_STRTAB), self.dynamic.get(DT_STRSZ, 0))

    def _symbol_count(self) -> int:
        if found := self.section(b".dynsym"):
            return found[1] // SYMBOL.size
        return int(self.unpack("<I", self._table(DT_HASH) + 4)[0]) if DT_HASH in self.dynamic else 0

    def undefined_symbols(self, except_versions: Container[int] = ()) -> list[bytes]:
        """Lists the imports that are not weak. The linker puts them before the hashed symbols, if there are any."""
        if DT_SYMTAB not in self.dynamic:
            return []
        count = self._gnu_hash[0] if self._gnu_hash and self._gnu_hash[0] > 1 else self._symbol_count()
        symbols = self._symbols(count)
        versions = self.unpack(f"<{count}H", self._table(DT_VERSYM)) if DT_VERSYM in self.dynamic else [0] * count
        starts = [
            index
            for (index, info, _, section, _, _), version in zip(symbols, versions, strict=True)
            if section == 0 and info >> 4 == STB_GLOBAL and version not in except_versions
        ]
        return list(self._names_at(starts))

    def _names_at(self, starts: list[int]) -> Iterator[bytes]:
        """Reads a few names one by one, since the whole table can be tens of megabytes."""
        table, size = self._table(DT_STRTAB), self.dynamic.get(DT_STRSZ, 0)
        are_few = len(starts) * LONGEST_CHAIN < size <= self.size - table
        whole = b"" if are_few else self._string_table()
        for start in (start for start in starts if start < size):
            length = min(LONGEST_CHAIN, size - start)
            names, index = (self.read(table + start, length), 0) if are_few else (whole, start)
            if (end := names.find(b"\0", index, index + length)) > index:
                yield names[index:end]

    @cached_property
    def _unhashed_exports(self) -> dict[bytes, int]:
        names = self._string_table() if DT_SYMTAB in self.dynamic else b""
        symbols = self._symbols(self._symbol_count()) if names else ()
        return {
            names[i : i + LONGEST_CHAIN].partition(b"\0")[0]: value for i, _, _, section, value, _ in symbols if section
        }

    def address_of(self, name: bytes, hashed: int) -> int | None:
        """Looks up an export. `hashed` is `gnu_hash(name)`, which a caller computes once for many libraries."""
        if self._gnu_hash is None:
            return self._unhashed_exports.get(name)
        first, bloom, shift, buckets_at, buckets = self._gnu_hash
        word = bloom[hashed // 64 % len(bloom)]
        if not (word >> hashed % 64) & (word >> (hashed >> shift) % 64) & 1:
            return None
        (start,) = self.unpack("<I", buckets_at + 4 * (hashed % buckets))
        for index in range(start, start + LONGEST_CHAIN) if start >= first else ():
            (link,) = self.unpack("<I", buckets_at + 4 * (buckets + index - first))
            if link | 1 == hashed | 1:
                string, _, _, section, value, _ = self.unpack(
                    SYMBOL.format, self._table(DT_SYMTAB) + SYMBOL.size * index
                )
                if section and self._bytes_from(self._table(DT_STRTAB) + string, len(name) + 1) == name + b"\0":
                    return int(value)
            if link & 1:
                break
        return None

    def _linked(self, offset: int, layout: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Follows records whose last field is the distance to the next."""
        for _ in range(LONGEST_CHAIN // 16):
            record = self.unpack(layout, offset)
            yield offset, record
            if not record[-1]:
                return
            offset += record[-1]

    def needed_versions(self) -> Iterator[tuple[str, str, int]]:
        """Yields each needed version, as in ("libc.so.6", "GLIBC_2.34"), with the number that symbols know it by."""
        for offset, (file, first, _) in (
            self._linked(self._table(DT_VERNEED), "<4xIII") if DT_VERNEED in self.dynamic else ()
        ):
            provider = self._string(file)
            for _, (flags, number, name, _) in self._linked(offset + first, "<4xHHII"):
                if not flags & VER_FLG_WEAK:
                    yield provider, self._string(name), number

    @cached_property
    def defined_versions(self) -> set[str]:
        records = self._linked(self._table(DT_VERDEF), "<12xII") if DT_VERDEF in self.dynamic else ()
        return {self._string(self.unpack("<I", offset + first)[0]) for offset, (first, _) in records}

    def _relocations(self, table: int, size: int, most: int) -> Iterator[tuple[int, int, int, int]]:
        count = min(self.dynamic.get(size, 0) // 24, most) if table in self.dynamic else 0
        return struct.iter_unpack("<QIIq", self.read(self._table(table), 24 * count) if count else b"")

    def initialisers(self) -> list[int]:
        """Lists the functions that run when the library is loaded."""
        size = self.dynamic.get(DT_INIT_ARRAYSZ, 0) // 8 * 8
        if not size:
            return []
        stored = [address for (address,) in struct.iter_unpack("<Q", self.read(self._table(DT_INIT_ARRAY), size))]
        if all(stored):
            return stored
        # The loader fills in the blanks: an exported function's by its symbol, and with some linkers, every one.
        start, found = self.dynamic[DT_INIT_ARRAY], list(filter(None, stored))
        for place, kind, symbol, addend in self._relocations(DT_RELA, DT_RELASZ, 8192):
            if start <= place < start + size and kind == R_RELATIVE:
                found.append(addend)
            elif start <= place < start + size:
                found.append(self.unpack(SYMBOL.format, self._table(DT_SYMTAB) + SYMBOL.size * symbol)[4] + addend)
        return list(dict.fromkeys(found))

    def has_ifuncs(self) -> bool:
        """Tells whether the loader chooses among some functions by running the library's own code."""
        tables = ((DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ))
        if any(kind == R_IRELATIVE for table in tables for _, kind, _, _ in self._relocations(*table, 1 << 20)):
            return True
        return any(info & 15 == STT_GNU_IFUNC for _, info, *_ in self._symbols(self._symbol_count()))

    @cached_property
    def _frame_table(self) -> tuple[Segment, int] | None:
        segment = next((segment for segment in self.segments if segment.kind == PT_GNU_EH_FRAME), None)
        if segment is None or self.read(segment.offset, 4) != USUAL_FRAME_TABLE:
            return None
        return segment, min(self.unpack("<I", segment.offset + 8)[0], self.size // 8)

    @property
    def function_count(self) -> int:
        return self._frame_table[1] if self._frame_table else 0

    def function(self, index: int) -> tuple[int, int]:
        """Gives a function's address and length from the unwinding table, which stripping leaves in place."""
        assert self._frame_table
        header = self._frame_table[0]
        start, frame = self.unpack("<ii", header.offset + 12 + 8 * index)
        return header.address + start, self.unpack("<I", self.offset_of(header.address + frame) + 12)[0]

    def function_at(self, address: int) -> tuple[int, int] | None:
        low, high = 0, self.function_count
        while low < high:
            start, length = self.function(middle := (low + high) // 2)
            if start <= address < start + length:
                return start, length
            low, high = (middle + 1, high) if start < address else (low, middle)
        return None

    def code(self, address: int, length: int) -> bytes:
        return self._bytes_from(self.offset_of(address), length)


def gnu_hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (value * 33 + byte) & 0xFFFFFFFF
    return value
