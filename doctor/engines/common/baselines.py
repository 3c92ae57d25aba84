"""The rows of the CPU baseline table that apply to a deploy."""

from packaging.specifiers import SpecifierSet

from doctor.data import table
from doctor.facts.base import Fact, dotted
from doctor.facts.machine import Machine
from doctor.facts.plan import BitsandbytesLibrary, CpuBaseline
from doctor.facts.stack import Stack


class _Row(Fact, frozen=True):
    package: str
    versions: str
    arch: str
    flags: tuple[str, ...]
    source: str
    fix: str
    library: str | None = None


class _Table(Fact, frozen=True):
    baseline: tuple[_Row, ...]


def cpu_baselines(machine: Machine, stack: Stack, bitsandbytes: BitsandbytesLibrary | None) -> tuple[CpuBaseline, ...]:
    return tuple(
        CpuBaseline(
            subject=(row.library or row.package).removesuffix(".so"), flags=row.flags, source=row.source, fix=row.fix
        )
        for row in table("cpu_baselines", _Table).baseline
        if row.arch == machine.cpu.arch
        and row.library in (None, bitsandbytes and bitsandbytes.file)
        and (installed := stack.release_of(row.package))
        and dotted(installed) in SpecifierSet(row.versions)
    )
