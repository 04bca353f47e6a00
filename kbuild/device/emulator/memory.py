"""Instructions that touch memory, or work with addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kbuild.build.ptx.syntax import TYPE_BITS, Address, Instruction, names_in
from kbuild.device.emulator.arithmetic import apply
from kbuild.device.emulator.background import store_async
from kbuild.device.emulator.operands import (
    SHARED,
    Op,
    Unsupported,
    boolean,
    generic,
    storage,
    value_type,
)

_SPACES = (*SHARED, "global", "local", "const", "param", "param::entry", "param::func")
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")


def scope_bits(op: Op) -> str:
    return " | narrow" if op.take("cta", "cluster", "gpu", "sys", "gl") == "cta" else ""


def _order(op: Op, space: str, default: str) -> str:
    semantics = op.take("volatile", "relaxed", "acquire", "release", "acq_rel")
    if semantics == "volatile" and space in SHARED and not op.symbols.has_fence:
        return default  # not a signal between threads, but code that counts on lockstep
    order = (
        "strong | releases"
        if semantics in ("release", "acq_rel")
        else "strong"
        if semantics
        else default
    )
    return order + scope_bits(op)


def _count(op: Op) -> int:
    return int((op.take("v2", "v4", "v8") or "v1")[1:])


def _slot(op: Op, operand: object, space: str) -> str:
    """A pointer to a parameter's bytes, if `operand` names them."""
    if not (space.startswith("param") and isinstance(operand, Address) and operand.base):
        return ""
    slot = op.symbols.slots.get(operand.base.text)
    return f"{slot} + {operand.offset}" if slot else ""


def _own_space(op: Op, space: str) -> str:
    """A kernel's parameters have generic addresses, and a function's lie in local memory."""
    return "local" if space.startswith("param") and not op.symbols.function.is_kernel else space


def _load(op: Op) -> str:
    op.drop_hints()
    result, source = op.exactly(2)
    space, count = op.take(*_SPACES), _count(op)
    if slot := _slot(op, source, space):
        fetch = f"__builtin_memcpy(v, {slot}, sizeof v);"
    else:
        order = _order(
            op, space, "strong" if op.symbols.guesses.intersection(names_in(result)) else "weak"
        )
        fetch = (
            f"kb_load(t, {op.site}, {op.address(source, _own_space(op, space))}, v, sizeof v,"
            f" {order});"
        )
    writes = (op.write(item, f"v[{i}]") for i, item in enumerate(op.vector(result, count)))
    return f"{value_type(op.type)} v[{count}];{fetch}{''.join(writes)}"


def _store(op: Op) -> str:
    if op.take("async"):
        return store_async(op)
    op.drop_hints()
    target, source = op.exactly(2)
    space, count = op.take(*_SPACES), _count(op)
    values = ", ".join(op.read(item, op.type) for item in op.vector(source, count))
    start = f"const {value_type(op.type)} v[] = {{{values}}};"
    if slot := _slot(op, target, space):
        return f"{start}__builtin_memcpy({slot}, v, sizeof v);"
    op.written = space, count * TYPE_BITS[op.type] // 8
    return (
        f"{start}kb_store(t, {op.site}, {op.address(target, _own_space(op, space))}, v, sizeof v,"
        f" {_order(op, space, 'weak')});"
    )


def _atomic(op: Op) -> str:
    op.drop_hints()
    space, count, name = op.take(*_SPACES), _count(op), op.need(*_ATOMICS)
    order = _order(op, space, "strong")
    returns = op.name == "atom"
    operands = op.exactly(2 + returns + (name == "cas"))
    address, kind, size = (
        op.address(operands[returns], space),
        storage(op.type),
        TYPE_BITS[op.type] // 8,
    )
    op.written = space, size
    # Adding f32 in global memory flushes subnormals, and in shared memory does not.
    flags = "m_ftz" if op.type == "f32" and space not in SHARED else "0"
    updated = apply(
        name,
        op.type,
        flags,
        [
            f"peek<{kind}>(cell)",
            *(f"((const {kind}*)with)[{i}]" for i in range(1 + (name == "cas"))),
        ],
    )
    update = f"[](void* cell, const void* with) {{ poke<{kind}>(cell, {updated}); }}"
    code = f"const u64 at = {address};"
    for i in range(count):
        values = ", ".join(
            f"({kind}){op.read(op.vector(each, count)[i], op.type)}"
            for each in operands[returns + 1 :]
        )
        code += f"{kind} old{i}; const {kind} with{i}[] = {{{values}}};"
        code += (
            f"kb_atomic(t, {op.site}, at + {i * size}, &old{i}, {size}, {order}, {update},"
            f" with{i});"
        )
    results = op.vector(operands[0], count) if returns else ()
    return code + "".join(op.write(item, f"old{i}") for i, item in enumerate(results))


def first_guesses(body: Sequence[Instruction]) -> set[str]:
    """The registers that end up as what an `atom.cas` expects to find.

    The usual compare-and-swap loop starts from a plain load. A stale value there only costs another
    turn, so that load is treated as atomic, and is no race.
    """
    sources: dict[str, list[str]] = {}
    pending = []
    for instruction in body:
        words, operands = instruction.opcode.split("."), instruction.operands or ()
        if words[0] == "mov" and len(operands) == 2:
            for target in names_in(operands[0]):
                sources.setdefault(target, []).extend(names_in(operands[1]))
        elif words[0] == "atom" and "cas" in words and len(operands) > 2:
            pending += names_in(operands[2])
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += sources.get(name, [])
    return found


def _matrices(op: Op) -> str:
    op.need("sync"), op.need("aligned"), op.need("m8n8")
    count, space = int(op.need("x1", "x2", "x4")[1]), op.take(*SHARED)
    form = f"<{count}, {boolean(op.take('trans'))}>(t, {op.site}, "
    if op.type != "b16":
        raise Unsupported
    if op.name == "stmatrix":
        target, source = op.exactly(2)
        op.written = "shared", 16
        values = ", ".join(op.read(item, "b32") for item in op.vector(source, count))
        return f"const u32 v[] = {{{values}}}; store_matrices{form}{op.address(target, space)}, v);"
    result, source = op.exactly(2)
    writes = (op.write(item, f"v[{i}]") for i, item in enumerate(op.vector(result, count)))
    return f"u32 v[{count}]; load_matrices{form}{op.address(source, space)}, v);{''.join(writes)}"


def _convert_address(op: Op) -> str:
    result, source = op.exactly(2)
    is_inward, space, value = op.take("to"), op.need(*_SPACES), op.read(source, op.type)
    if is_inward:
        return op.write(result, f"u32({value})" if space in (*SHARED, "local") else value)
    return op.write(result, generic(value, space))


def _is_in_space(op: Op) -> str:
    result, source = op.exactly(2)
    space, address = op.need(*_SPACES), op.read(source, "u64")
    if space == "const":
        raise Unsupported
    if space in ("shared", "shared::cta"):
        return op.write(
            result, f"{address} >> window_shift == (shared_base + t.window) >> window_shift"
        )
    test = ">= first_buffer_region" if space == "global" else f"== {space.partition(':')[0]}_region"
    return op.write(result, f"{address} >> region_shift {test}")


def _map_address(op: Op) -> str:
    result, source, rank = op.exactly(3)
    base = "0" if op.take("shared::cluster") else "shared_base"
    return op.write(
        result,
        f"{base} + ({op.read(source, op.type)} & low_mask(window_shift)) +"
        f" (u64({op.read(rank, 'u32')}) << window_shift)",
    )


def _rank_of(op: Op) -> str:
    result, source = op.exactly(2)
    op.take("shared::cluster")
    return op.write(result, f"u32({op.read(source, op.type)}) >> window_shift")


def _hint(op: Op) -> str:
    op.modifiers.clear()
    return op.write(op.operands[0], "0") if op.name == "createpolicy" and op.operands else ""


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys(("ld", "ldu"), _load),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("ldmatrix", "stmatrix"), _matrices),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "createpolicy"), _hint),
    "st": _store,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "mapa": _map_address,
    "getctarank": _rank_of,
}
