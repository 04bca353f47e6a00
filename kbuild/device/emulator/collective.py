"""Instructions that involve other threads: barriers, fences, and those of a whole warp."""

from __future__ import annotations

import re
from collections.abc import Callable

from kbuild.build.ptx.syntax import Operand
from kbuild.device.emulator.memory import scope_bits
from kbuild.device.emulator.operands import Op, Unsupported, boolean, value_type

# The shapes of mma.sync for each type of its factors, and the types that it sums in.
_MMA = {
    "f16": (("m16n8k8", "m16n8k16"), ("f16", "f32")),
    "bf16": (("m16n8k8", "m16n8k16"), ("f32",)),
    "tf32": (("m16n8k4", "m16n8k8"), ("f32",)),
    "f64": (("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("f64",)),
    **dict.fromkeys(("s8", "u8"), (("m8n8k16", "m16n8k16", "m16n8k32"), ("s32",))),
}


def _barrier(op: Op) -> str:
    aligned = boolean(op.take("aligned") or op.name == "bar")
    if op.take("cluster"):
        relaxed = boolean(op.take("release", "relaxed", "acquire") == "relaxed")
        if op.need("arrive", "wait") == "wait":
            return f"kb_cluster_wait(t, {op.site});"
        return f"kb_cluster_arrive(t, {op.site}, {relaxed});"
    if op.take("warp"):
        op.need("sync")
        return (
            f"kb_meet(t, {op.site}, {op.read(op.exactly(1)[0], 'u32')}, Meeting::sync, nullptr,"
            " nullptr);"
        )
    op.take("cta")
    kind = op.need("sync", "arrive", "red")
    numbers = op.exactly(3, 4)[1:-1] if kind == "red" else op.exactly(1, 2)
    name, count = (*(op.read(number, "u32") for number in numbers), "0")[:2]
    vote = op.read(op.operands[-1], "pred") if kind == "red" else "false"
    waits = boolean(kind != "arrive")
    code = (
        f"u32 all; const u32 yes = kb_barrier(t, {op.site}, {name}, {count}, {waits}, {aligned},"
        f" {vote}, &all);"
    )
    if kind == "red":
        code += op.write(
            op.operands[0],
            {"popc": "yes", "and": "yes == all", "or": "yes > 0"}[op.need("popc", "and", "or")],
        )
    return code


def _fence(op: Op) -> str:
    if op.take("proxy"):
        is_for_shared = "async" in op.modifiers and "global" not in op.modifiers
        op.modifiers.clear()
        return "kb_proxy_fence(t);" * is_for_shared
    op.take("mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    only_acquires = op.take("sc", "acq_rel", "release", "acquire") == "acquire"
    order = f"strong{scope_bits(op)}"
    return "" if only_acquires else f"kb_fence(t, {order});"


def _exchange(op: Op, mask: Operand, combine: str, value: str) -> str:
    op.need("sync")
    call = f"exchange(t, {op.site}, {op.read(mask, 'u32')}, {combine}, {{u64({value})}})"
    return f"const Exchange e = {call};" + op.write_pair(op.operands[0], "e.out", "e.flag")


def _shuffle(op: Op) -> str:
    op.need("sync")
    result, *sources = op.exactly(5)
    call = (
        f"shuffle<Shuffle::{op.need('up', 'down', 'bfly', 'idx')}>(t, {op.site},"
        f" {', '.join(op.read(s, 'b32') for s in sources)})"
    )
    return f"const Exchange e = {call};" + op.write_pair(result, "e.out", "e.flag")


def _vote(op: Op) -> str:
    _, source, mask = op.exactly(3)
    return _exchange(
        op, mask, f"vote<Vote::{op.need('all', 'any', 'uni', 'ballot')}>", op.read(source, "pred")
    )


def _match(op: Op) -> str:
    _, source, mask = op.exactly(3)
    return _exchange(
        op, mask, f"match<{boolean(op.need('any', 'all') == 'all')}>", op.read(source, op.type)
    )


def _redux(op: Op) -> str:
    _, source, mask = op.exactly(3)
    if op.type not in ("s32", "u32", "b32"):
        raise Unsupported
    kind, name = value_type(op.type), op.need("add", "min", "max", "and", "or", "xor")
    return _exchange(op, mask, f"redux<{kind}, op_{name}<{kind}, 0>>", op.read(source, op.type))


def _multiply(op: Op) -> str:
    op.need("sync"), op.need("aligned"), op.need("row"), op.need("col")
    if len(op.types) != 4:
        raise Unsupported
    total, left, right, addend = op.types
    shapes, totals = _MMA.get(left, ((), ()))
    if total != addend or total not in totals or right not in _MMA:
        raise Unsupported
    m, _, k = map(int, re.findall(r"\d+", op.need(*shapes)))
    op.take("rn")
    per_register = {"f16": 2, "bf16": 2, "s8": 4, "u8": 4}.get(left, 1)
    sums = m // (8 if total == "f16" else 4)
    counts = (sums, m * k // 32 // per_register, k // 4 // per_register, sums)
    results, *sources = (
        op.vector(operand, count) for operand, count in zip(op.exactly(4), counts, strict=True)
    )
    kinds = ["f64"] * 3 if total == "f64" else ["b32", "b32", "f32" if total == "f32" else "b32"]
    lists = (
        "{" + ", ".join(op.read(item, kind) for item in items) + "}"
        for items, kind in zip(sources, kinds, strict=True)
    )
    combine = f"multiply_matrices<{m}, {k}, {left}, {right}, {total}, {op.flags(('satfinite',))}>"
    code = (
        f"Fragments f{{{', '.join(lists)}}}; kb_meet(t, {op.site}, ~0u, Meeting::whole_warp,"
        f" {combine}, &f);"
    )
    return code + "".join(op.write(item, f"f.sums[{i}]") for i, item in enumerate(results))


def _no_effect(op: Op) -> str:
    """Launches run one after another here, and there are no registers to share out."""
    op.modifiers.clear()
    return ""


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("fence", "membar"), _fence),
    **dict.fromkeys(("griddepcontrol", "setmaxnreg", "pmevent"), _no_effect),
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _redux,
    "mma": _multiply,
    "elect": lambda op: _exchange(op, op.exactly(2)[1], "elect", "0"),
    "activemask": lambda op: op.write(op.exactly(1)[0], f"kb_active_mask(t, {op.site})"),
    "nanosleep": lambda op: f"kb_take_turns(t, {op.site});",
}
