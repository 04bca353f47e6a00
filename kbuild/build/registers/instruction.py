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


@dataclass
class _Statement:
    """Collects the operands of an `asm` statement, by their C++ code.

    Outputs are numbered before inputs, so the text holds a marker for each until all are known.
    """

    written: dict[str, TypedExpr] = field(default_factory=dict)
    keeps_value: dict[str, bool] = field(default_factory=dict)  # whether a result is read too
    read: dict[str, TypedExpr] = field(default_factory=dict)
    predicates: dict[str, str] = field(default_factory=dict)  # the PTX register of each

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
        self.written[operand.code] = operand
        self.keeps_value[operand.code] = is_read
        return self._name(operand)

    def source(self, operand: object, spec: OperandSpec, what: str) -> str:
        if isinstance(operand, RegisterArray | list | tuple):
            return "{" + ", ".join(self.source(item, spec, what) for item in operand) + "}"
        if isinstance(operand, AddressOperand):
            base = self.source(operand.base, spec, what)
            if isinstance(operand.offset, int):
                return f"[{base}+{operand.offset}]" if operand.offset else f"[{base}]"
            return f"[{base}, {self.source(operand.offset, OperandSpec(TYPES['s32']), what)}]"
        if isinstance(operand, Negation) and not isinstance(operand.inner, Negation):
            return "!" + self.source(operand.inner, spec, what)
        if isinstance(operand, int | float):
            dtype = spec.dtype or TYPES["f32" if isinstance(operand, float) else "b64"]
            if dtype.name in ("f32", "f64"):
                prefix = "0f" if dtype.bits == 32 else "0d"
                return f"{prefix}{dtype.bit_pattern(operand):0{dtype.bits // 4}X}"
            if dtype.kind != "f":
                TYPES.get(f"b{dtype.bits}", dtype).bit_pattern(operand)  # raises unless it fits
                return str(int(operand))
            operand = as_value(operand, dtype, what)  # PTX has no 16-bit float constants
        if isinstance(operand, str) and re.fullmatch(r"%[a-z_0-9]+(\.[xyz])?", operand):
            return f"%{operand}"
        if not isinstance(operand, TypedExpr):
            raise not_a_value(operand, what)
        self.read[operand.code] = operand
        return self._name(operand)

    def finish(self, line: str, touches_memory: bool) -> str:
        updated = {code for code in self.written if self.keeps_value[code] or code in self.read}
        inputs = {code: value for code, value in self.read.items() if code not in self.written}
        numbers = {code: f"%{i}" for i, code in enumerate((*self.written, *inputs))}
        line = re.sub("\0([^\0]*)\0", lambda match: numbers[match[1]], line)
        if self.predicates:
            loads, stores = [], []
            for code, name in self.predicates.items():
                if code in inputs or code in updated:
                    loads.append(f"setp.ne.u32 {name}, {numbers[code]}, 0;")
                if code in self.written:
                    stores.append(f"selp.u32 {numbers[code]}, 1, 0, {name};")
            declaration = f".reg .pred {', '.join(self.predicates.values())};"
            line = " ".join(["{", declaration, *loads, line, *stores, "}"])
        sections = [
            f'"{line}"',
            ", ".join(_output(value, code in updated) for code, value in self.written.items()),
            ", ".join(map(_input, inputs.values())),
        ]
        if touches_memory:
            sections.append('"memory"')
        return f"asm volatile({' : '.join(sections)});"


def _output(value: TypedExpr, is_read: bool) -> str:
    modifier = "+" if is_read else "="
    code = f"reinterpret_cast<unsigned short&>({value})" if value.dtype.is_half else value.code
    return f'"{modifier}{value.dtype.constraint}"({code})'


def _input(value: TypedExpr) -> str:
    if value.dtype.is_half:
        code = f"__{value.dtype.intrinsic_name}_as_ushort({value})"
    elif isinstance(value, Register):
        code = value.code
    else:
        code = f"static_cast<{value.dtype.ctype}>({value})"
    return f'"{value.dtype.constraint}"({code})'


def _check(operand: object, spec: OperandSpec, what: str) -> None:
    if isinstance(operand, ResultPair):
        _check(operand.first, spec, what)
        _check(operand.second, OperandSpec(PRED), f"the second half of {what}")
        return
    if spec.dtype is None:
        return
    if isinstance(operand, RegisterArray | list | tuple):
        items = list(operand)
        count, given = len(items), f"has {len(items)} registers"
    else:
        items = [operand]
        count, given = 0, "is not a list"
    if count != spec.count:
        raise RecipeError(f"{what} {given}, and must have {spec.count or 'just one'}")
    for item in items:
        if isinstance(item, TypedExpr) and not item.dtype.fits(spec.dtype):
            raise RecipeError(f"{what} is {item.dtype}, and must be {spec.dtype}")


def instruction(opcode: str, operands: Sequence[object], guard: object, updates: object) -> str:
    if not re.fullmatch(r"[a-z]\w*(\.[\w:]+)*", opcode, re.ASCII):
        hint = 'pass the operands after it: ptx("add.u32", sum, a, 1)'
        raise RecipeError(f"`{opcode}` is not an instruction's name", hint=hint)
    words = opcode.split(".")
    lengths = [len(x) if isinstance(x, RegisterArray | list | tuple) else 0 for x in operands]
    specs = signature(words, lengths) or [OperandSpec()] * len(operands)
    if len(specs) != len(operands):
        raise RecipeError(f"`{opcode}` takes {len(specs)} operands, not {len(operands)}")
    has_result = words[0] not in _HAS_NO_RESULT or "red" in words
    accumulates = words[:2] == ["wgmma", "mma_async"]

    statement, texts = _Statement(), []
    for position, (operand, spec) in enumerate(zip(operands, specs, strict=True), 1):
        what = f"operand {position} of `{opcode}`"
        _check(operand, spec, what)
        is_constant = isinstance(operand, int) and spec.dtype is None
        is_address = isinstance(operand, AddressOperand)
        if position == 1 and has_result and not is_constant and not is_address:
            # Under a guard that fails, a result keeps the value that it had.
            texts.append(statement.result(operand, accumulates or guard is not None, what))
        else:
            texts.append(statement.source(operand, spec, what))
    line = f"{opcode} {', '.join(texts)}".rstrip() + ";"
    if guard is not None:
        predicate = statement.source(as_value(guard, PRED, "a guard"), OperandSpec(), "a guard")
        line = f"@{predicate} {line}"
    if updates is not None:
        statement.result(updates, True, "`updates`")
    touches_memory = words[0] not in COMPUTES_ONLY and not accumulates
    return statement.finish(line, touches_memory)
