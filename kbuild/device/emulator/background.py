"""Instructions whose work goes on behind a thread: copies, mbarriers and WGMMA."""

from __future__ import annotations

import re
from collections.abc import Callable

from kbuild.build.ptx.syntax import TYPE_BITS, Address, Group, Number, Operand
from kbuild.device.emulator.operands import SHARED, Op, Unsupported, boolean, value_type

_COMPLETES = "mbarrier::complete_tx::bytes"
# For each type of WGMMA's factors: its k, and the types that it sums in.
_WGMMA = {
    "f16": (16, ("f16", "f32")),
    "bf16": (16, ("f32",)),
    "tf32": (8, ("f32",)),
    **dict.fromkeys(("s8", "u8"), (32, ("s32",))),
}


def _copy(op: Op) -> str:
    op.need("async")
    if op.take("bulk"):
        return _copy_bulk(op)
    if op.take("mbarrier"):
        op.need("arrive")
        barrier = op.address(op.exactly(1)[0], op.take(*SHARED))
        return f"kb_arrive_after_copies(t, {op.site}, {barrier}, {boolean(op.take('noinc'))});"
    if op.take("commit_group"):
        return "kb_commit_copies(t);"
    if op.take("wait_all"):
        return "kb_commit_copies(t); kb_wait_copies(t, 0);"
    if op.take("wait_group"):
        return f"kb_wait_copies(t, {op.read(op.exactly(1)[0], 'u32')});"
    op.drop_hints()
    op.need("shared", "shared::cta"), op.need("global")
    target, source, size, *limit = op.exactly(3, 4)
    whole = part = op.read(size, "u32")
    if limit:
        ignores = op.symbols.function.registers.get(getattr(limit[0], "text", "")) == "pred"
        part = f"{op.read(limit[0], 'pred')} ? 0 : {whole}" if ignores else op.read(limit[0], "u32")
    op.written = "shared", int(size.value) if isinstance(size, Number) else 4
    return (
        f"kb_copy_async(t, {op.site}, {op.address(target, 'shared')},"
        f" {op.address(source, 'global')}, {whole}, {part});"
    )


def _copy_bulk(op: Op) -> str:
    if op.take("commit_group"):
        return "kb_commit_bulk(t);"
    if op.take("wait_group"):
        return f"kb_wait_bulk(t, {op.read(op.exactly(1)[0], 'u32')}, {boolean(op.take('read'))});"
    if op.take("prefetch"):
        op.modifiers.clear()
        return ""
    op.drop_hints()
    spaces = op.need(*SHARED, "global"), op.need(*SHARED, "global")
    loads = op.need(_COMPLETES, "bulk_group") == _COMPLETES
    is_box, is_multicast = bool(op.take("tensor")), bool(op.take("multicast::cluster"))
    target, source, *rest = op.exactly(2 + (not is_box) + loads + is_multicast)
    ranks = op.read(rest.pop(), "u16") if is_multicast else "0"
    barrier = op.address(rest.pop(), "shared") if loads else "0"
    op.written = spaces[0], 16
    if not is_box:
        ends = f"{op.address(target, spaces[0])}, {op.address(source, spaces[1])}"
        return f"kb_copy_bulk(t, {op.site}, {ends}, {op.read(rest[0], 'u32')}, {barrier}, {ranks});"
    op.take("tile")
    axes = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    shared, box = (target, source) if loads else (source, target)
    if not isinstance(box, Address) or len(box.coordinates) != axes:
        raise Unsupported
    corner = ", ".join(op.read(each, "s32") for each in box.coordinates)
    return (
        f"const s32 corner[] = {{{corner}}}; kb_copy_box(t, {op.site},"
        f" {op.address(shared, 'shared')}, {op.address(Address(box.base, box.offset), '')}, corner,"
        f" {axes}, {barrier}, {ranks});"
    )


def store_async(op: Op) -> str:
    op.take("weak"), op.need(_COMPLETES)
    space, count = op.take(*SHARED), int((op.take("v2", "v4") or "v1")[1:])
    target, source, barrier = op.exactly(3)
    values = ", ".join(op.read(item, op.type) for item in op.vector(source, count))
    op.written = "shared", count * TYPE_BITS[op.type] // 8
    return (
        f"const {value_type(op.type)} v[] = {{{values}}}; kb_store_async(t, {op.site},"
        f" {op.address(target, space)}, v, sizeof v, {op.address(barrier, space)});"
    )


def _mbarrier(op: Op) -> str:
    space = op.take(*SHARED)
    is_relaxed = op.take("release", "acquire", "relaxed") == "relaxed"
    op.take("cta", "cluster")

    def call(name: str, barrier: Operand, *rest: object) -> str:
        arguments = ", ".join(map(str, (op.site, op.address(barrier, space), *rest)))
        return f"kb_mbarrier_{name}(t, {arguments})"

    if op.take("init"):
        barrier, count = op.exactly(2)
        op.written = "shared", 8
        return f"{call('init', barrier, op.read(count, 'u32'))};"
    if op.take("inval"):
        return f"{call('invalidate', op.exactly(1)[0])};"
    if kind := op.take("test_wait", "try_wait"):
        result, barrier, state = op.exactly(3, 4)[:3]
        flags = boolean(op.take("parity")), boolean(kind == "try_wait")
        return op.write(result, call("test", barrier, op.read(state, "u64"), *flags))
    if kind := op.take("arrive", "arrive_drop"):
        op.take("noComplete")
        result, barrier, *given = op.exactly(2, 3)
        number = op.read(given[0], "u32") if given else "1"
        amounts = ("1", number) if op.take("expect_tx") else (number, "0")
        flags = boolean(kind == "arrive_drop"), boolean(is_relaxed)
        return op.write(result, call("arrive", barrier, *amounts, *flags))
    sign = "-" * (op.need("expect_tx", "complete_tx") == "complete_tx")
    barrier, size = op.exactly(2)
    return f"{call('arrive', barrier, 0, sign + op.read(size, 's32'), 'false', 'true')};"


def _wgmma(op: Op) -> str:
    op.need("sync"), op.need("aligned")
    kind = op.need("fence", "commit_group", "wait_group", "mma_async")
    if kind == "wait_group":
        return f"kb_wait_wgmma(t, {op.site}, {op.read(op.exactly(1)[0], 'u32')});"
    if kind != "mma_async":
        return f"kb_commit_wgmma(t, {op.site});" * (kind == "commit_group")
    if len(op.types) != 3 or op.types[1] not in _WGMMA or op.types[2] not in _WGMMA:
        raise Unsupported
    total, *factors = op.types
    k, totals = _WGMMA[factors[0]]
    n = int(re.findall(r"\d+", op.need(*(f"m64n{n}k{k}" for n in range(8, 257, 8))))[1])
    in_registers = isinstance(op.operands[1:2] and op.operands[1], Group)
    extras = {16: 4 - in_registers, 8: 2, 32: 0}[k]
    results, left, right, adds, *given = op.exactly(4 + extras)
    numbers = [int(each.value) for each in given if isinstance(each, Number)]
    if total not in totals or len(numbers) != extras:
        raise Unsupported
    signs, turned = numbers[:2] or [1, 1], [0, 0, *numbers[2:]][-2:]
    fields = (
        *(n, f"{{Factor::{factors[0]}, Factor::{factors[1]}}}", f"{{{signs[0]}, {signs[1]}}}"),
        f"{{{boolean(turned[0])}, {boolean(turned[1])}}}",
        *(boolean(total == "f16"), boolean(op.take("satfinite"))),
    )
    sums = op.vector(results, n // (4 if total == "f16" else 2))

    def listed(items: Operand, count: int) -> str:
        return ", ".join(op.read(item, "b32") for item in op.vector(items, count))

    code = f"static constexpr Product product{{{', '.join(map(str, fields))}}};"
    code += f"u32 sums[] = {{{listed(results, len(sums))}}};"
    code += f"const u32 a[] = {{{listed(left, 4)}}};" if in_registers else ""
    sources = "a, 0" if in_registers else f"nullptr, {op.read(left, 'u64')}"
    code += (
        f"kb_wgmma(t, {op.site}, product, sums, {sources}, {op.read(right, 'u64')},"
        f" {op.read(adds, 'pred')});"
    )
    return code + "".join(op.write(item, f"sums[{i}]") for i, item in enumerate(sums))


HANDLERS: dict[str, Callable[[Op], str]] = {"cp": _copy, "mbarrier": _mbarrier, "wgmma": _wgmma}
