"""The matrix instructions: ldmatrix, stmatrix, movmatrix, mma.sync and wgmma."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.build.ptx.syntax import Group, Number, Operand
from kbuild.device.emulator.handlers.wmma import wmma
from kbuild.device.emulator.operands import SHARED_SPACES, MemoryWrite, Op, Unsupported, cpp_bool
from kbuild.device.emulator.wgmma_registers import find_hazard


class _MmaInput(NamedTuple):
    """What mma.sync allows for one type of A and B."""

    shapes: tuple[str, ...]
    accumulator_types: tuple[str, ...]
    per_register: int


class _WgmmaInput(NamedTuple):
    """What wgmma allows for one type of A and B."""

    k: int
    accumulator_types: tuple[str, ...]
    can_negate: bool
    can_transpose: bool


_FP8_TYPES = ("e4m3", "e5m2")
_MMA = {
    "f16": _MmaInput(("m16n8k8", "m16n8k16"), ("f16", "f32"), 2),
    "bf16": _MmaInput(("m16n8k8", "m16n8k16"), ("f32",), 2),
    "tf32": _MmaInput(("m16n8k4", "m16n8k8"), ("f32",), 1),
    "f64": _MmaInput(("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("f64",), 1),
    "s8": _MmaInput(("m8n8k16", "m16n8k16", "m16n8k32"), ("s32",), 4),
    "u8": _MmaInput(("m8n8k16", "m16n8k16", "m16n8k32"), ("s32",), 4),
    **dict.fromkeys(_FP8_TYPES, _MmaInput(("m16n8k16", "m16n8k32"), ("f16", "f32"), 4)),
}
_WGMMA = {
    "f16": _WgmmaInput(16, ("f16", "f32"), can_negate=True, can_transpose=True),
    "bf16": _WgmmaInput(16, ("f32",), can_negate=True, can_transpose=True),
    "tf32": _WgmmaInput(8, ("f32",), can_negate=True, can_transpose=False),
    "s8": _WgmmaInput(32, ("s32",), can_negate=False, can_transpose=False),
    "u8": _WgmmaInput(32, ("s32",), can_negate=False, can_transpose=False),
    "e4m3": _WgmmaInput(32, ("f16", "f32"), can_negate=True, can_transpose=False),
    "e5m2": _WgmmaInput(32, ("f16", "f32"), can_negate=True, can_transpose=False),
}


def _sizes_of(shape: str) -> list[int]:
    """Return m, n and k of a shape such as "m16n8k8"."""
    return [int(digits) for digits in re.findall(r"\d+", shape)]


def _load_or_store_matrices(op: Op) -> str:
    for modifier in ("sync", "aligned", "m8n8"):
        op.need(modifier)
    count = int(op.need("x1", "x2", "x4")[1])
    space = op.take(*SHARED_SPACES)
    function = f"{op.name}<{count}, {cpp_bool(op.take('trans'))}>"
    if op.type != "b16":
        raise Unsupported
    if op.name == "stmatrix":
        target, source = op.expect_operands(2)
        op.memory_write = MemoryWrite("shared", 16)
        values = op.read_list(op.vector(source, count), "b32")
        return f"const u32 v[] = {values}; {op.call(function, op.address(target, space), 'v')};"
    result, source = op.expect_operands(2)
    load = op.call(function, op.address(source, space), "v")
    return f"u32 v[{count}]; {load};" + op.write_each(op.vector(result, count), "v")


def _transpose_matrix(op: Op) -> str:
    for modifier in ("sync", "aligned", "m8n8", "trans"):
        op.need(modifier)
    result, source = op.expect_operands(2)
    transpose = op.call(
        "kb_warp_sync", "full_mask", "WarpSync::whole_warp", "transpose_matrix", "&e"
    )
    return f"Exchange e{{{op.read(source, 'b32')}}}; {transpose};" + op.write(result, "e.result")


def _product_types(op: Op, count: int) -> list[str]:
    """Return the types of D, A, B and any C. No register has an fp8 type, so Op lacks those."""
    types = list(op.types)
    if a_type := op.take(*_FP8_TYPES):
        types[1:1] = [a_type, op.need(*_FP8_TYPES)]
    if len(types) != count:
        raise Unsupported
    return types


def _mma(op: Op) -> str:
    for modifier in ("sync", "aligned", "row", "col"):
        op.need(modifier)
    d_type, a_type, b_type, c_type = _product_types(op, 4)
    if a_type not in _MMA or b_type not in _MMA:
        raise Unsupported
    allowed = _MMA[a_type]
    if d_type != c_type or d_type not in allowed.accumulator_types:
        raise Unsupported
    m, n, k = _sizes_of(op.need(*allowed.shapes))

    # Each matrix is spread evenly over the registers of 32 lanes.
    a_length = m * k // 32 // allowed.per_register
    b_length = k * n // 32 // allowed.per_register
    d_length = m * n // 32 // (2 if d_type == "f16" else 1)
    input_register = "f64" if d_type == "f64" else "b32"
    c_register = d_type if d_type in ("f32", "f64") else "b32"
    d, a, b, c = op.expect_operands(4)
    fragments = (
        op.read_list(op.vector(a, a_length), input_register),
        op.read_list(op.vector(b, b_length), input_register),
        op.read_list(op.vector(c, d_length), c_register),
    )
    if a_type in _FP8_TYPES:
        operation = f"mma_fp8<{k}, {a_type}, {b_type}, {d_type}>"
    else:
        flags = op.take_flags(("rn", "rz", "rm", "rp") if d_type == "f64" else ("satfinite",))
        operation = f"mma<{m}, {k}, {a_type}, {b_type}, {d_type}, {flags}>"
    multiply = op.call("kb_warp_sync", "full_mask", "WarpSync::whole_warp", operation, "&f")
    code = f"MmaFragments f{{{', '.join(fragments)}}}; {multiply};"
    return code + op.write_each(op.vector(d, d_length), "f.accumulators")


def _wgmma(op: Op) -> str:
    op.need("sync")
    op.need("aligned")
    action = op.need("fence", "commit_group", "wait_group", "mma_async")
    if action == "fence":
        return ""  # A wgmma uses its registers at once here. Only find_hazard looks for fences.
    if action == "commit_group":
        return op.call("kb_wgmma_commit") + ";"
    if action == "wait_group":
        return op.call("kb_wgmma_wait", op.read(op.only_operand(), "u32")) + ";"
    multiply = _wgmma_multiply(op)
    hazard = find_hazard(op.scope.function, op.operands)
    if not hazard:
        return multiply
    # The message has the names of the user's files, so every byte of it is escaped.
    text = "".join(f"\\{byte:03o}" for byte in hazard.message.encode(errors="replace"))
    return op.call("kb_wgmma_hazard", f'"{text}"', cpp_bool(hazard.is_warning)) + f";{multiply}"


def _wgmma_immediates(
    operands: Sequence[Operand], allowed: _WgmmaInput, is_a_in_registers: bool
) -> dict[str, int]:
    """Name the immediates that follow scale-d, and give the absent ones their defaults."""
    names = []
    if allowed.can_negate:
        names += ["scale_a", "scale_b"]
    if allowed.can_transpose:
        names += ["trans_b"] if is_a_in_registers else ["trans_a", "trans_b"]
    if len(operands) != len(names):
        raise Unsupported
    values = {"scale_a": 1, "scale_b": 1, "trans_a": 0, "trans_b": 0}
    for name, operand in zip(names, operands, strict=True):
        if not isinstance(operand, Number):
            raise Unsupported
        values[name] = int(operand.value)
    return values


def _wgmma_multiply(op: Op) -> str:
    if len(op.operands) < 4:
        raise Unsupported
    d_type, a_type, b_type = _product_types(op, 3)
    if a_type not in _WGMMA or b_type not in _WGMMA:
        raise Unsupported
    allowed = _WGMMA[a_type]
    if d_type not in allowed.accumulator_types:
        raise Unsupported
    _, n, _ = _sizes_of(op.need(*(f"m64n{n}k{allowed.k}" for n in range(8, 257, 8))))
    d, a, b, scale_d, *rest = op.operands
    is_a_in_registers = isinstance(a, Group)
    immediates = _wgmma_immediates(rest, allowed, is_a_in_registers)

    form = (  # The fields of a WgmmaForm.
        str(n),
        f"{{WgmmaType::{a_type}, WgmmaType::{b_type}}}",
        f"{{{immediates['scale_a']}, {immediates['scale_b']}}}",
        f"{{{cpp_bool(immediates['trans_a'])}, {cpp_bool(immediates['trans_b'])}}}",
        cpp_bool(d_type == "f16"),
        cpp_bool(op.take("satfinite")),
    )
    accumulators = op.vector(d, n // (4 if d_type == "f16" else 2))
    code = f"static constexpr WgmmaForm form{{{', '.join(form)}}};"
    code += f"u32 d[] = {op.read_list(accumulators, 'b32')};"
    if is_a_in_registers:
        code += f"const u32 a[] = {op.read_list(op.vector(a, 4), 'b32')};"
        a_arguments = ("a", "0")
    else:
        a_arguments = ("nullptr", op.read(a, "u64"))
    multiply = op.call(
        "kb_wgmma", "form", "d", *a_arguments, op.read(b, "u64"), op.read(scale_d, "pred")
    )
    return f"{code}{multiply};" + op.write_each(accumulators, "d")


HANDLERS: dict[str, Callable[[Op], str]] = {
    "ldmatrix": _load_or_store_matrices,
    "stmatrix": _load_or_store_matrices,
    "movmatrix": _transpose_matrix,
    "mma": _mma,
    "wmma": wmma,
    "wgmma": _wgmma,
}
