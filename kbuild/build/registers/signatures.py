"""What an instruction's operands must be. ptxas checks those that are not listed here."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.build.registers.types import PRED, TYPES, RegisterType

_SAME_TYPE = {
    **dict.fromkeys(("abs", "neg", "not", "sqrt", "rsqrt", "rcp", "ex2", "lg2", "tanh", "brev"), 2),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor"), 3),
    **dict.fromkeys(("mad", "fma", "prmt"), 4),
}
COMPUTES_ONLY = (*_SAME_TYPE, "shl", "shr", "setp", "selp", "mov", "cvt", "mma")


@dataclass(frozen=True)
class OperandSpec:
    dtype: RegisterType | None = None  # None for anything
    count: int = 0  # the registers of a fragment or vector; 0 for a single operand


def accumulator_slot(m: int, n: int, dtype: RegisterType) -> OperandSpec:
    """Each of a warpgroup's 128 threads has m * n / 128 sums, and f16 ones go two to a register."""
    if m <= 0 or m % 64 or not 8 <= n <= 256 or n % 8:
        hint = "m is a multiple of 64, and n a multiple of 8 up to 256"
        raise RecipeError(f"WGMMA has no {m} x {n} fragment", hint=hint)
    if dtype.name not in ("f32", "s32", "f16"):
        raise RecipeError(f"WGMMA sums in f32, i32 or f16, not {dtype}")
    return (
        OperandSpec(TYPES["f16x2"], m * n // 256)
        if dtype.bits == 16
        else OperandSpec(dtype, m * n // 128)
    )


def signature(words: list[str], lengths: list[int]) -> list[OperandSpec] | None:
    """A slot for each operand, given the length of each that is a list, or None if unknown."""
    name, types = words[0], [TYPES[word] for word in words if word in TYPES]
    if not types:
        return None
    own, word = OperandSpec(types[-1]), OperandSpec(TYPES["u32"])
    shapes = filter(None, (re.fullmatch(r"m(\d+)n(\d+)k\d+", word) for word in words))
    if name == "wgmma" and "sp" not in words and (shape := next(shapes, None)):
        descriptor = OperandSpec(TYPES["u64"])
        left = OperandSpec(TYPES["b32"], 4) if any(lengths[1:2]) else descriptor
        sums = accumulator_slot(int(shape[1]), int(shape[2]), types[0])
        return [sums, left, descriptor, OperandSpec(PRED), *[OperandSpec()] * (len(lengths) - 4)]
    if name in _SAME_TYPE:
        slots = [own] * _SAME_TYPE[name]
        if "wide" in words and (wide := TYPES.get(f"{types[0].kind}{2 * types[0].bits}")):
            slots[::3] = [OperandSpec(wide)] * len(slots[::3])
        return slots + [own] * (name in ("min", "max") and len(lengths) == 4)
    if name == "cvt" and len(types) == 2 and "f" in (types[0].kind, types[1].kind):
        # An integer may lie in a wider register.
        to, source = (OperandSpec(each if each.kind == "f" else None) for each in types)
        return [to, *[source] * (2 if types[0].name.endswith("x2") else 1)]
    if name in ("ld", "st") and types[-1].kind == "f":
        data = OperandSpec(
            own.dtype, next((int(w[1]) for w in words if w in ("v2", "v4", "v8")), 0)
        )
        return [
            *([data, OperandSpec()] if name == "ld" else [OperandSpec(), data]),
            *[OperandSpec()] * (len(lengths) - 2),
        ]
    combines = any(logic in words for logic in ("and", "or", "xor"))
    return {
        "shl": [own, own, word],
        "shr": [own, own, word],
        "setp": [OperandSpec(PRED), own, own, *[OperandSpec(PRED)] * combines],
        "selp": [own, own, own, OperandSpec(PRED)],
        "mov": None if any(lengths) else [own, own],
        "shfl": [own, own, word, word, word],
    }.get(name)
