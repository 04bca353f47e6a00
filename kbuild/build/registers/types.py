"""The types of PTX registers, and how C++ holds them."""

from __future__ import annotations

import math
import struct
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
        return {"f32": "f", "f64": "d"}.get(self.name) or {16: "h", 64: "l"}.get(self.bits, "r")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("s", "u", "b")

    @property
    def is_half(self) -> bool:
        return self.name in ("f16", "bf16")

    @property
    def unsigned(self) -> str:
        """The C++ type in which its integer arithmetic wraps round."""
        return "unsigned long long" if self.bits == 64 else "unsigned"

    def fits(self, wanted: RegisterType) -> bool:
        """PTX's rule for operands: plain bits go with any type, and signedness does not count."""
        kinds = {self.kind, wanted.kind}
        return self == wanted or (
            self.bits == wanted.bits and ("b" in kinds or kinds == {"s", "u"})
        )

    def pattern(self, value: object) -> int:
        """The bits of a constant."""
        if self.name in ("f16", "f32", "f64", "bf16") and isinstance(value, int | float):
            code = {"f16": "<e", "f64": "<d"}.get(self.name, "<f")
            try:
                bits = int.from_bytes(struct.pack(code, value), "little")
            except (OverflowError, struct.error):
                raise RecipeError(f"{value!r} does not fit in {self}") from None
            if self.name != "bf16":
                return bits
            return 0x7FFF if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        least = -(1 << self.bits - 1) if self.kind in ("s", "b") else 0
        most = (1 << self.bits - (self.kind == "s")) - 1
        if not isinstance(value, int) or not least <= value <= most:
            raise RecipeError(f"{value!r} does not fit in {self}")
        return value % (1 << self.bits)

    def literal(self, value: object) -> str:
        bits = self.pattern(value)
        if self.is_half:
            return f"__ushort_as_{'half' if self.name == 'f16' else 'bfloat16'}({bits:#x})"
        if self.name in ("f32", "f64") and isinstance(value, int | float):
            if math.isfinite(value):
                return f"{float(value)!r}{'f' * (self.bits == 32)}"
            cast = "__uint_as_float" if self.bits == 32 else "__longlong_as_double"
            return f"{cast}({bits:#x}u)"
        if self.kind == "s":
            return f"static_cast<{self.ctype}>({value if value != -(2**63) else '1ull << 63'})"
        return f"{bits}u" + "ll" * (self.bits == 64)

    def __str__(self) -> str:
        return self.name


TYPES = {
    each.name: each
    for each in (
        *(
            RegisterType(f"{kind}{bits}", DTYPES[f"{held}{bits}"].ctype, bits, kind)
            for kind, held in (("s", "i"), ("u", "u"), ("b", "u"))
            for bits in (16, 32, 64)
        ),
        *(
            RegisterType(dtype.name, dtype.ctype, 8 * dtype.size, "f")
            for dtype in DTYPES.values()
            if dtype.kind == "float"
        ),
        RegisterType("f16x2", "unsigned", 32, "f"),
        RegisterType("bf16x2", "unsigned", 32, "f"),
        RegisterType("pred", "unsigned", 1, "pred"),
    )
}
PRED = TYPES["pred"]


def register_type(spelled: object) -> RegisterType:
    """From a template's dtype, or from PTX's name for a type."""
    name = str(getattr(spelled, "name", spelled))
    name = {"i16": "s16", "i32": "s32", "i64": "s64", "bool": "pred"}.get(name, name)
    if name not in TYPES:
        raise RecipeError(f"a register cannot have the type `{name}`", hint=suggest(name, TYPES))
    return TYPES[name]
