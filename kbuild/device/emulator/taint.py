"""Add the statements that track undefined values to a translated instruction.

Each register has a Taint in the array `s`. The rules go by the registers that an instruction's
handler has read and written, so a new instruction needs none of its own.
machine/undefined_values.cpp describes the whole scheme, and machine/taint.hpp has the functions.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from kbuild.build.ptx.syntax import TYPE_BITS, Group, Instruction, Name, Operand, names_in
from kbuild.device.emulator.handlers import arithmetic, tensor_cores
from kbuild.device.emulator.handlers.memory import parameter_pointer
from kbuild.device.emulator.operands import FunctionScope, Op, bits_type, value_type

# These only move bits, so they can move the undefined bits of their first few sources too. Their
# other sources say how the bits are moved.
_MOVED_SOURCES = {
    **dict.fromkeys(("mov", "shl", "shr", "bfe", "brev", "szext", "cvt"), 1),
    **dict.fromkeys(("shf", "prmt", "bfi"), 2),
}
_EXCHANGES = ("shfl", "vote", "match", "redux")


def declaration(scope: FunctionScope) -> str:
    count = scope.variable_count + 1
    return f"const TaintFile taint_file({count}); Taint* const s = taint_file.taints;"


def check_guard(scope: FunctionScope, guard: Name, site: int) -> str:
    return _use(scope, site, [guard.text], "decides a branch")


def track(instruction: Instruction, op: Op, site: int, code: str) -> str:
    """Return `code`, which is the translation of `op`, with its tracking."""
    checks = _use(op.scope, site, op.bases, "is used as an address")
    if op.name in ("ld", "ldu", "st", "atom", "red"):
        return checks + _access(instruction, op, code)
    if op.name in _EXCHANGES:
        return _exchange(instruction, op, site, code)
    if op.name in tensor_cores.HANDLERS:
        return checks + _matrix(instruction, op, site, code)
    if op.name == "bra":
        return code
    if not op.uses_site:
        return _compute(instruction, op) + code
    is_jump = op.name in ("brx", "call")
    how = "decides a branch" if is_jump else f"is an operand of `{op.name}`"
    carry = _carry("bytes" if op.name in ("cp", "call") else "nothing")
    return checks + _use(op.scope, site, op.sources, how) + carry + _clear(op, op.results) + code


def _number(scope: FunctionScope, operand: Operand | str) -> int:
    """Return a register's index in `s`, or 0 for any other operand."""
    names = [operand] if isinstance(operand, str) else names_in(operand)
    if not names or names[0] not in scope.registers:
        return 0
    return int(scope.registers[names[0]].removeprefix("r")) + 1


def _numbers(op: Op, operands: Iterable[Operand | str]) -> str:
    """Return the arguments that name up to four sources. There is always at least one."""
    numbers = dict.fromkeys(filter(None, (_number(op.scope, each) for each in operands)))
    return ", ".join(map(str, list(numbers)[:4])) or "0"


def _taint(op: Op, operand: Operand | str) -> str:
    return f"s[{_number(op.scope, operand)}]"


def _use(scope: FunctionScope, site: int, registers: Iterable[str], how: str) -> str:
    numbers = dict.fromkeys(_number(scope, register) for register in registers)
    return "".join(f'kb_use(t, {site}, s[{number}], "{how}");' for number in numbers)


def _carry(carry: str, unit: int = 1) -> str:
    return f"kb_carry(t, Carry::{carry}, {unit});"


def _clear(op: Op, registers: Iterable[str]) -> str:
    return "".join(f"{_taint(op, register)}.bits = 0;" for register in registers)


def _set_bits(op: Op, result: str, bits: str, sources: Iterable[Operand | str]) -> str:
    cast = bits_type(op.scope.function.registers[result])
    return f"taint_bits(s, {_number(op.scope, result)}, ({cast})({bits}), {_numbers(op, sources)});"


def _items(operand: Operand) -> Sequence[Operand]:
    return operand.items if isinstance(operand, Group) else (operand,)


class _BitsOp(Op):
    """The same instruction, on the undefined bits of its moved sources."""

    def __init__(self, instruction: Instruction, scope: FunctionScope) -> None:
        super().__init__(instruction, scope, 0)
        moved = self.operands[1 : 1 + _MOVED_SOURCES[self.name]]
        self.moved = [item for operand in moved for item in _items(operand)]
        self.steering = self.operands[1 + _MOVED_SOURCES[self.name] :]

    def read(self, operand: Operand, ptx_type: str) -> str:
        if any(operand is each for each in self.steering):
            return super().read(operand, ptx_type)
        return f"({value_type(ptx_type)})({_taint(self, operand)}.bits)"

    def write(self, operand: Operand, value: str) -> str:
        if not _number(self.scope, operand):
            return ""
        return _set_bits(self, names_in(operand)[0], value, self.moved)


def _compute(instruction: Instruction, op: Op) -> str:
    """Track an instruction that computes registers from registers."""
    if not op.results or not op.sources:
        return _clear(op, op.results)
    words = instruction.opcode.split(".")
    is_integer = all(re.fullmatch(r"[bsu]\d+", ptx_type) for ptx_type in op.types)
    is_packed = any(ptx_type.endswith("x2") for ptx_type in op.types)
    result, sources = op.results[0], op.operands[1:]
    number = _number(op.scope, result)
    bits = [f"{_taint(op, source)}.bits" for source in sources]

    is_move = op.name != "cvt" or (is_integer and "sat" not in words)
    if op.name in _MOVED_SOURCES and is_move and "b128" not in op.types:
        moving = _BitsOp(instruction, op.scope)
        code = "{" + arithmetic.HANDLERS[op.name](moving) + "}"
        return _unless_undefined(op, moving.steering, code)
    if op.name == "selp":
        choice = (
            f"{op.read(sources[2], 'pred')} ? {_taint(op, sources[0])} : {_taint(op, sources[1])}"
        )
        return _unless_undefined(op, sources[2:], f"s[{number}] = {choice};")
    if op.name in ("and", "or"):
        invert = "~" if op.name == "or" else ""
        a, b = (f"{invert}u64({op.read(source, op.type)})" for source in sources)
        mask = " & 1" if op.type == "pred" else ""
        return _set_bits(op, result, f"bits_of_and({a}, {bits[0]}, {b}, {bits[1]}){mask}", sources)
    if op.name in ("xor", "not", "lop3"):
        return _set_bits(op, result, " | ".join(bits), sources)
    if op.name == "cvt" and is_packed and len(sources) == 2:
        half = TYPE_BITS[op.types[0]] // 2
        halves = (
            f"({bits[0]} ? low_mask({half}) << {half} : 0) | ({bits[1]} ? low_mask({half}) : 0)"
        )
        return _set_bits(op, result, halves, sources)
    if is_packed and op.name not in ("cvt", "setp"):
        return f"taint_halves(s, {number}, {_numbers(op, op.sources)});"
    if is_integer and op.name in ("add", "sub", "mul", "mad") and not {"hi", "sat"} & set(words):
        if op.name in ("mul", "mad"):  # A defined 0 clears the other factor.
            a, b = (f"({op.read(sources[i], op.type)} || {bits[i]})" for i in (0, 1))
            bits[:2] = [f"({a} && {b} ? {bits[0]} | {bits[1]} : 0)"]
        return _set_bits(op, result, f"and_above({' | '.join(bits)})", sources)
    return _taint_all(op, op.sources)


def _taint_all(op: Op, sources: Iterable[Operand | str]) -> str:
    numbers = _numbers(op, sources)
    return "".join(f"taint_all(s, {_number(op.scope, each)}, {numbers});" for each in op.results)


def _unless_undefined(op: Op, steering: Sequence[Operand], code: str) -> str:
    """Return `code`, for when the operands that steer the instruction are defined."""
    tests = [f"{_taint(op, each)}.bits" for each in steering if _number(op.scope, each)]
    if not tests:
        return code
    return f"if ({' | '.join(tests)}) {{{_taint_all(op, steering)}}} else {code}"


def _access(instruction: Instruction, op: Op, code: str) -> str:
    """Track a load, a store or an atomic."""
    words = instruction.opcode.split(".")
    size = TYPE_BITS[op.types[-1]] // 8
    has_result = op.name not in ("st", "red")
    address = op.operands[1 if has_result else 0]
    values = op.operands[2:] if has_result else op.operands[1:2]
    before = _carry("exchange" if "exch" in words else "bytes")
    for value in values:
        for i, item in enumerate(_items(value)):
            before += f"kb_taint_stored(t, {i * size}, {size}, {_taint(op, item)});"

    after = ""
    space = next((word for word in words if word.startswith("param")), "")
    if pointer := parameter_pointer(op, address, space):
        if pointer.startswith("t.params"):
            return _clear(op, op.results) + code
        is_store = "false" if has_result else "true"
        after = f"kb_taint_parameter(t, {pointer}, sizeof v, {is_store});"
    for i, item in enumerate(_items(op.operands[0]) if has_result else ()):
        if _number(op.scope, item):
            after += f"{_taint(op, item)} = kb_taint_loaded(t, {i * size}, {size});"
    return before + code + after


def _exchange(instruction: Instruction, op: Op, site: int, code: str) -> str:
    """Track an exchange within a warp, by a second one of the taints."""
    result, value, *steering, mask = op.operands
    source = "from_ballot" if ".ballot" in instruction.opcode else "from_all_lanes"
    if op.name == "shfl":
        source = "e.source_lane"
    before = _use(op.scope, site, names_in(mask), "is used as the mask of a warp instruction")
    before += _carry("nothing") + f"const u32 mask = {op.read(mask, 'u32')};"
    first, *others = _items(result)
    after = f"const Taint got = kb_exchange_taint(t, {site}, mask, {source}, {_taint(op, value)});"
    keep = _clear(op, (name for other in others for name in names_in(other) if name != "_"))
    if _number(op.scope, first):
        keep += f"{_taint(op, first)} = got;"
    return before + code + after + _unless_undefined(op, steering, f"{{{keep}}}")


def _matrix(instruction: Instruction, op: Op, site: int, code: str) -> str:
    """Track a tensor-core instruction. Its fragments are the registers that it has in braces."""
    words = instruction.opcode.split(".")
    is_product = bool({"mma", "mma_async"} & set(words))
    types = op.types or ["b16"]
    fragments = {name for each in op.operands if isinstance(each, Group) for name in names_in(each)}
    if op.name == "movmatrix":
        fragments = set(op.sources)
    scalars = [source for source in op.sources if source not in fragments]
    before = _use(op.scope, site, scalars, f"is an operand of `{op.name}`")
    if is_product:
        # Two bytes of ones are a NaN in an f16 or a bf16, and make one of an f32 with two more.
        before += _carry("matrix_product", 8 if types[0] == "f64" else 2)
    else:
        before += _carry("matrix_move", max(2, TYPE_BITS[types[0]] // 8))
    operands = dict.fromkeys(source for source in op.sources if source in fragments)
    results = op.results
    if op.name == "wgmma" and types[0] == "f32":
        # It may have 128 accumulators, which the machine tracks in a loop.
        sums = [_number(op.scope, each) for each in _items(op.operands[0])]
        before += f"static constexpr u32 sums[] = {{{', '.join(map(str, sums))}}};"
        before += "kb_track_sums(t, s, sums);"
        operands = dict.fromkeys(name for name in names_in(op.operands[1]) if name in fragments)
        results = []
    for name in operands:
        before += f"{op.scope.registers[name]} |= kb_matrix_operand(t, {_taint(op, name)});"

    kind = "moved"
    if is_product:
        kind = types[0] if types[0] in ("f16", "f32", "f64") else "integer"
    after = ""
    for index, name in enumerate(results):
        taint = f"kb_matrix_result(t, {op.scope.registers[name]}, MatrixResult::{kind})"
        if op.name == "ldmatrix":
            taint = f"kb_ldmatrix_result(t, {index}, {int('trans' in words)})"
        after += f"{_taint(op, name)} = {taint};"
    return before + code + after
