"""Which CPU feature an x86-64 instruction needs."""

import functools
from typing import NamedTuple

from iced_x86 import Code, CpuidFeature, Decoder, EncodingKind, Instruction, OpCodeInfo

# TZCNT and LZCNT are absent: an old CPU runs them as BSF and BSR.
FLAGS = {
    **{name: name.lower() for name in ("AVX", "AVX2", "FMA", "F16C", "BMI1", "BMI2", "SSSE3", "SSE4_1", "SSE4_2")},
    **{
        f"AVX512{part}": f"avx512{part.lower().lstrip('_')}" for part in ("F", "VL", "BW", "DQ", "CD", "_VNNI", "_VBMI")
    },
    "AVX512_VBMI2": "avx512vbmi2",
}
FEATURE_NAMES = {number: name for name, number in vars(CpuidFeature).items() if name.isupper()}
SSE = {"SSE", "SSE2", "SSE3", "SSSE3", "SSE4_1", "SSE4_2"}


class Traits(NamedTuple):
    flags: frozenset[str]
    modern: bool  # VEX or EVEX, which covers BMI
    legacy_sse: bool  # a compiler that may use AVX never emits these
    uses_zmm: bool


@functools.cache
def traits(code: int) -> Traits:
    """Describes an opcode once, since asking each instruction would take ten times as long as decoding it."""
    instruction, info = Instruction(), OpCodeInfo(code)  # type: ignore[arg-type]
    instruction.code = code  # type: ignore[assignment]
    features = {FEATURE_NAMES.get(feature, "") for feature in instruction.cpuid_features()}
    modern = info.encoding in (EncodingKind.VEX, EncodingKind.EVEX)
    flags = {FLAGS[feature] for feature in features if feature in FLAGS} if modern else set()
    if info.encoding == EncodingKind.EVEX:
        flags.add("avx512f")
    text = info.instruction_string
    return Traits(frozenset(flags), modern, not modern and bool(features & SSE) and "xmm" in text, "zmm" in text)


def opcodes(code: bytes) -> set[int]:
    return {instruction.code for instruction in Decoder(64, code)}


def first_needing(flag: str, code: bytes, address: int) -> str:
    found = next(each for each in Decoder(64, code, ip=address) if flag in traits(each.code).flags)
    return f"{found} at {found.ip:#x}"


def describe(code: bytes) -> tuple[str, list[str]] | None:
    """Gives the first instruction and the features that it needs, or None for a deliberate trap or garbage."""
    instruction = Decoder(64, code).decode()
    if instruction.code in (Code.UD2, Code.INVALID):
        return None
    names = [FEATURE_NAMES.get(feature, "") for feature in instruction.cpuid_features()]
    return str(instruction), [name.replace("AVX512", "AVX-512").replace("SSE4_", "SSE4.") for name in names]
