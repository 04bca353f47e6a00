"""What an instruction's operands must be. ptxas checks those that are not listed here."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.build.registers.types import PRED, TYPES, RegisterType

# The instructions whose operands all have one type, and how many operands each has.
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


def accumulator_spec(m: int, n: int, dtype: RegisterType) -> OperandSpec:
    """Describe one thread's m * n / 128 WGMMA accumulators. Two f16 ones share a register."""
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
    """Return what each operand must be, or None if the instruction is not known here.

    `words` is the opcode, split at its dots. `lengths` has the length of each operand that is a
    list, and 0 for each of the others.
    """
    name = words[0]
    types = [TYPES[word] for word in words if word in TYPES]
    if not types:
        return None
    own = OperandSpec(types[-1])
    u32 = OperandSpec(TYPES["u32"])
    predicate = OperandSpec(PRED)
    anything = OperandSpec()
    shapes = filter(None, (re.fullmatch(r"m(\d+)n(\d+)k\d+", word) for word in words))
    if name == "wgmma" and "sp" not in words and (shape := next(shapes, None)):
        descriptor = OperandSpec(TYPES["u64"])
        a_is_in_registers = len(lengths) > 1 and lengths[1] > 0
        a = OperandSpec(TYPES["b32"], 4) if a_is_in_registers else descriptor
        accumulators = accumulator_spec(int(shape[1]), int(shape[2]), types[0])
        return [accumulators, a, descriptor, predicate] + [anything] * (len(lengths) - 4)
    if name in _SAME_TYPE:
        specs = [own] * _SAME_TYPE[name]
        if "wide" in words and (wide := TYPES.get(f"{types[0].kind}{2 * types[0].bits}")):
            specs[0] = OperandSpec(wide)
            if len(specs) == 4:  # the addend of mad.wide
                specs[3] = OperandSpec(wide)
        if name in ("min", "max") and len(lengths) == 4:  # the forms with three inputs
            specs.append(own)
        return specs
    if name == "cvt" and len(types) == 2 and "f" in (types[0].kind, types[1].kind):
        # An integer may lie in a wider register, so only a float's type is checked.
        result, source = (OperandSpec(each) if each.kind == "f" else anything for each in types)
        return [result, source, source] if types[0].name.endswith("x2") else [result, source]
    if name in ("ld", "st") and types[-1].kind == "f":
        vector_length = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 0)
        data = OperandSpec(own.dtype, vector_length)
        specs = [data, anything] if name == "ld" else [anything, data]
        return specs + [anything] * (len(lengths) - 2)
    if name == "setp" and any(logic in words for logic in ("and", "or", "xor")):
        return [predicate, own, own, predicate]
    if name == "mov" and any(lengths):  # It packs or unpacks a vector.
        return None
    return {
        "shl": [own, own, u32],
        "shr": [own, own, u32],
        "setp": [predicate, own, own],
        "selp": [own, own, own, predicate],
        "mov": [own, own],
        "shfl": [own, own, u32, u32, u32],
    }.get(name)
