"""One PTX instruction as an `asm` statement."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import RecipeError
from kbuild.build.registers.signatures import COMPUTES_ONLY, OperandSpec, signature
from kbuild.build.registers.types import PRED, TYPES
from kbuild.build.registers.values import (
    Negation,
    Register,
    RegisterArray,
    TypedExpr,
    as_value,
    not_a_value,
)

_HAS_NO_RESULT = ("bar", "barrier", "nanosleep", "setmaxnreg", "stackrestore")


@dataclass(frozen=True, eq=False)
class ResultPair:
    """Two results, as in `%p0|%p1`."""

    first: object
    second: object


@dataclass(frozen=True, eq=False)
class AddressOperand:
    base: TypedExpr
    offset: int | Sequence[object]  # in bytes, or the coordinates in a tensor map


def _is_list(operand: object) -> bool:
    return isinstance(operand, RegisterArray | list | tuple)


@dataclass
class _Statement:
    """Collects the C++ operands. In the text each is a marker, until all are known."""

    written: dict[str, tuple[TypedExpr, bool]] = field(default_factory=dict)  # and is it also read?
    read: dict[str, TypedExpr] = field(default_factory=dict)
    predicates: dict[str, str] = field(default_factory=dict)

    def _name(self, value: TypedExpr) -> str:
        if value.dtype == PRED:  # asm has no predicate operands, so they pass through integers
            return self.predicates.setdefault(value.code, f"p{len(self.predicates)}")
        return f"\0{value.code}\0"

    def result(self, operand: object, is_read: bool, what: str) -> str:
        if isinstance(operand, RegisterArray | list | tuple):
            return "{" + ", ".join(self.result(item, is_read, what) for item in operand) + "}"
        if isinstance(operand, ResultPair):
            return "|".join(self.result(x, is_read, what) for x in (operand.first, operand.second))
        if isinstance(operand, str) and operand == "_":
            return operand
        if not isinstance(operand, Register):
            hint = "name one with `{% set r = reg.scalar(u32) %}`"
            raise RecipeError(f"{what} is a result, so it must be a register", hint=hint)
        self.written[operand.code] = operand, is_read
        return self._name(operand)

    def source(self, operand: object, slot: OperandSpec, what: str) -> str:
        if isinstance(operand, RegisterArray | list | tuple):
            return "{" + ", ".join(self.source(item, slot, what) for item in operand) + "}"
        if isinstance(operand, AddressOperand):
            base = self.source(operand.base, slot, what)
            if isinstance(operand.offset, int):
                return f"[{base}+{operand.offset}]" if operand.offset else f"[{base}]"
            return f"[{base}, {self.source(operand.offset, OperandSpec(TYPES['s32']), what)}]"
        if isinstance(operand, Negation) and not isinstance(operand.inner, Negation):
            return "!" + self.source(operand.inner, slot, what)
        if isinstance(operand, int | float):
            dtype = slot.dtype or TYPES["f32" if isinstance(operand, float) else "b64"]
            if dtype.name in ("f32", "f64"):
                prefix = "0f" if dtype.bits == 32 else "0d"
                return f"{prefix}{dtype.pattern(operand):0{dtype.bits // 4}X}"
            if dtype.kind != "f":
                TYPES.get(f"b{dtype.bits}", dtype).pattern(operand)
                return str(int(operand))
            operand = as_value(operand, dtype, what)  # PTX has no 16-bit float constants
        if isinstance(operand, str) and re.fullmatch(r"%[a-z_0-9]+(\.[xyz])?", operand):
            return f"%{operand}"
        if not isinstance(operand, TypedExpr):
            raise not_a_value(operand, what)
        self.read[operand.code] = operand
        return self._name(operand)

    def finish(self, line: str, touches_memory: bool) -> str:
        updated = {c for c, (_, is_read) in self.written.items() if is_read or c in self.read}
        outputs = [
            f'"{"+" if code in updated else "="}{value.dtype.constraint}"({_held(value)})'
            for code, (value, _) in self.written.items()
        ]
        inputs = {code: value for code, value in self.read.items() if code not in self.written}
        numbers = {code: f"%{i}" for i, code in enumerate((*self.written, *inputs))}
        line = re.sub("\0([^\0]*)\0", lambda match: numbers[match[1]], line)
        if self.predicates:
            pairs = self.predicates.items()
            loads = [
                f"setp.ne.u32 {name}, {numbers[code]}, 0;"
                for code, name in pairs
                if code in inputs or code in updated
            ]
            stores = [f"selp.u32 {numbers[c]}, 1, 0, {n};" for c, n in pairs if c in self.written]
            declared = f".reg .pred {', '.join(self.predicates.values())};"
            line = " ".join(["{", declared, *loads, line, *stores, "}"])
        sources = (f'"{value.dtype.constraint}"({_passed(value)})' for value in inputs.values())
        clobbers = ' : "memory"' * touches_memory
        return f'asm volatile("{line}" : {", ".join(outputs)} : {", ".join(sources)}{clobbers});'


def _held(value: TypedExpr) -> str:
    return f"reinterpret_cast<unsigned short&>({value})" if value.dtype.is_half else value.code


def _passed(value: TypedExpr) -> str:
    if value.dtype.is_half:
        return f"__{'half' if value.dtype.name == 'f16' else 'bfloat16'}_as_ushort({value})"
    if isinstance(value, Register):
        return value.code
    return f"static_cast<{value.dtype.ctype}>({value})"


def _check(operand: object, slot: OperandSpec, what: str) -> None:
    if isinstance(operand, ResultPair):
        _check(operand.first, slot, what)
        return _check(operand.second, OperandSpec(PRED), f"the second half of {what}")
    if slot.dtype is None:
        return None
    items = list(operand) if isinstance(operand, RegisterArray | list | tuple) else [operand]
    if len(items) * _is_list(operand) != slot.count:
        given = f"has {len(items)} registers" if _is_list(operand) else "is not a list"
        raise RecipeError(f"{what} {given}, and must have {slot.count or 'just one'}")
    for item in items:
        if isinstance(item, TypedExpr) and not item.dtype.fits(slot.dtype):
            raise RecipeError(f"{what} is {item.dtype}, and must be {slot.dtype}")
    return None


def instruction(opcode: str, operands: Sequence[object], guard: object, updates: object) -> str:
    if not re.fullmatch(r"[a-z]\w*(\.[\w:]+)*", opcode, re.ASCII):
        hint = 'pass the operands after it: ptx("add.u32", sum, a, 1)'
        raise RecipeError(f"`{opcode}` is not an instruction's name", hint=hint)
    words = opcode.split(".")
    lengths = [len(x) if isinstance(x, RegisterArray | list | tuple) else 0 for x in operands]
    slots = signature(words, lengths) or [OperandSpec()] * len(operands)
    if len(slots) != len(operands):
        raise RecipeError(f"`{opcode}` takes {len(slots)} operands, not {len(operands)}")
    has_result = words[0] not in _HAS_NO_RESULT or "red" in words
    accumulates = words[:2] == ["wgmma", "mma_async"]

    statement, texts = _Statement(), []
    for position, (operand, slot) in enumerate(zip(operands, slots, strict=True), 1):
        what = f"operand {position} of `{opcode}`"
        _check(operand, slot, what)
        is_constant = isinstance(operand, int) and slot.dtype is None
        if (
            position == 1
            and has_result
            and not is_constant
            and not isinstance(operand, AddressOperand)
        ):
            # Under a guard that fails, a result keeps the value that it had.
            texts.append(statement.result(operand, accumulates or guard is not None, what))
        else:
            texts.append(statement.source(operand, slot, what))
    line = f"{opcode} {', '.join(texts)}".rstrip() + ";"
    if guard is not None:
        line = f"@{statement.source(as_value(guard, PRED, 'a guard'), OperandSpec(), 'a guard')} {line}"
    if updates is not None:
        statement.result(updates, True, "`updates`")
    return statement.finish(line, words[0] not in COMPUTES_ONLY and not accumulates)
