"""Add the statements that find 32-bit offsets that wrap to a translated instruction.

Each integer register has a 64-bit twin, on which the arithmetic of addresses is repeated. An
address that differs from its twin has wrapped on the way.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.build.ptx.syntax import TYPE_BITS, Address, Group, Instruction, Name, Operand
from kbuild.device.emulator.operands import FunctionScope, Op

# Any other instruction gives its twins the values of its results.
_FORMULAS = {
    "mov": "{0}",
    "cvt": "{0}",
    "cvta": "{0}",
    "neg": "-{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mad": "{0} * {1} + {2}",
    "shl": "{0} << ({1} & 63)",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "selp": "{2} ? {0} : {1}",
}
_PLAIN_MODIFIERS = {"lo", "wide", "to", "global"}


def _is_integer(ptx_type: str) -> bool:
    return bool(re.fullmatch(r"[bsu](32|64)", ptx_type))


def _twin(scope: FunctionScope, name: str) -> str:
    """Return the C++ name of a register's twin, or "" if it has none."""
    if name in scope.registers and _is_integer(scope.function.registers[name]):
        return f"wide_{scope.registers[name]}"
    return ""


def declarations(scope: FunctionScope) -> Iterator[str]:
    twins = dict.fromkeys(_twin(scope, name) for name in scope.registers)
    return (f"s64 {twin} = 0;" for twin in twins if twin)


def _wide_value(op: Op, operand: Operand) -> str:
    if isinstance(operand, Name) and not operand.offset and _twin(op.scope, operand.text):
        return _twin(op.scope, operand.text)
    return f"s64({op.read(operand, f's{TYPE_BITS[op.types[-1]]}')})"


def _formula(instruction: Instruction, op: Op) -> str:
    modifiers = set(instruction.modifiers) - set(op.types)
    if op.name not in _FORMULAS or not all(map(_is_integer, op.types)):
        return ""
    if modifiers - _PLAIN_MODIFIERS or any(isinstance(each, Group) for each in op.operands):
        return ""
    return _FORMULAS[op.name].format(*(_wide_value(op, each) for each in op.operands[1:]))


def track(instruction: Instruction, op: Op, site: int, code: str) -> str:
    """Return `code`, which is the translation of `op`, with its twins and their checks."""
    scope = op.scope
    before = after = ""
    for operand in op.operands if op.uses_site else ():
        if not (isinstance(operand, Address) and operand.base):
            continue
        twin = _twin(scope, operand.base.text)
        if twin and TYPE_BITS[scope.function.registers[operand.base.text]] == 64:
            base, offset = scope.registers[operand.base.text], f"{operand.offset % 2**64:#x}ull"
            check = f"kb_check_wide_address(t, {site}, {base} + {offset}, {twin} + {offset})"
            before += f"if ({twin} != {base}) {check};"
    formula = _formula(instruction, op)
    for name in op.results:
        if not (twin := _twin(scope, name)):
            continue
        if formula:
            before += f"{twin} = {formula};"
        else:
            bits = TYPE_BITS[scope.function.registers[name]]
            after += f"{twin} = s{bits}({scope.registers[name]});"
    return before + code + after
