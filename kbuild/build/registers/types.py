"""The types of PTX registers, and how C++ holds them."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from kbuild.base.errors import RecipeError, suggest
from kbuild.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class RegisterType:
    name: str
    ctype: str
    bits: int
    kind: str  # "s", "u", "b" (plain bits), "f" or "pred"

    @property
    def constraint(self) -> str:
        """The letter by which an `asm` statement asks for such a register."""
        if self.name in ("f32", "f64"):
            return "f" if self.bits == 32 else "d"
        return {16: "h", 64: "l"}.get(self.bits, "r")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("s", "u", "b")

    @property
    def is_half(self) -> bool:
        """Whether this is a 16-bit float, which C++ holds in a struct."""
        return self.kind == "f" and self.bits == 16

    @property
    def intrinsic_name(self) -> str:
        """What CUDA's intrinsics call a 16-bit float, as in `__half_as_ushort`."""
        return self.ctype.removeprefix("__").removeprefix("nv_")

    @property
    def unsigned(self) -> str:
        """The C++ type in which its integer arithmetic wraps round."""
        return "unsigned long long" if self.bits == 64 else "unsigned"

    def fits(self, wanted: RegisterType) -> bool:
        """Apply PTX's rule for operands: plain bits go with any type, and signedness is ignored."""
        kinds = {self.kind, wanted.kind}
        return self == wanted or (
            self.bits == wanted.bits and ("b" in kinds or kinds == {"s", "u"})
        )

    def bit_pattern(self, value: object) -> int:
        """Return the bits of a constant of this type."""
        if self.kind == "f" and self.name in DTYPES and isinstance(value, int | float):
            return self._float_bits(value)
        count = 1 << self.bits
        least = -count // 2 if self.kind in ("s", "b") else 0
        most = count // 2 - 1 if self.kind == "s" else count - 1
        if not isinstance(value, int) or not least <= value <= most:
            raise RecipeError(f"{value!r} does not fit in {self}")
        return value % count

    def _float_bits(self, value: float) -> int:
        dtype = DTYPES[self.name]
        # A float that C lacks is converted from an f32, as CUDA does it. So any f32 fits, and a NaN
        # becomes CUDA's canonical one.
        written_as = dtype if dtype.struct_code else DTYPES["f32"]
        try:
            written_as.encode_in_range(value)
        except (OverflowError, struct.error):
            raise RecipeError(f"{value!r} does not fit in {self}") from None
        if written_as != dtype and math.isnan(value):
            return (1 << (self.bits - 1)) - 1
        return int.from_bytes(dtype.encode(value), "little")

    def literal(self, value: object) -> str:
        """Return C++ for a constant of this type."""
        bits = self.bit_pattern(value)
        if self.is_half:
            return f"__ushort_as_{self.intrinsic_name}({bits:#x})"
        if self.name in ("f32", "f64") and isinstance(value, int | float):
            if math.isfinite(value):
                suffix = "f" if self.bits == 32 else ""
                return f"{float(value)!r}{suffix}"
            cast = "__uint_as_float" if self.bits == 32 else "__longlong_as_double"
            return f"{cast}({bits:#x}u)"
        if self.kind == "s":
            digits = "1ull << 63" if value == -(2**63) else value  # C++ has no literal for that
            return f"static_cast<{self.ctype}>({digits})"
        return f"{bits}ull" if self.bits == 64 else f"{bits}u"

    def __str__(self) -> str:
        return self.name


def _register_types() -> Iterator[RegisterType]:
    for kind, held_as in (("s", "i"), ("u", "u"), ("b", "u")):
        for bits in (16, 32, 64):
            yield RegisterType(f"{kind}{bits}", DTYPES[f"{held_as}{bits}"].ctype, bits, kind)
    for dtype in DTYPES.values():
        if dtype.kind == "float" and dtype.size >= 2:  # `asm` has no 8-bit operands
            yield RegisterType(dtype.name, dtype.ctype, 8 * dtype.size, "f")
            if dtype.size == 2:
                yield RegisterType(f"{dtype.name}x2", "unsigned", 32, "f")
    yield RegisterType("pred", "unsigned", 1, "pred")


TYPES = {each.name: each for each in _register_types()}
PRED = TYPES["pred"]


def register_type(spelled: object) -> RegisterType:
    """Return the register type for a template's dtype, or for PTX's name of a type."""
    name = str(getattr(spelled, "name", spelled))
    name = {"i16": "s16", "i32": "s32", "i64": "s64", "bool": "pred"}.get(name, name)
    if name not in TYPES:
        raise RecipeError(f"a register cannot have the type `{name}`", hint=suggest(name, TYPES))
    return TYPES[name]
