"""Loads, stores, atomics, and the instructions that work with addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kbuild.build.ptx.syntax import TYPE_BITS, Address, Instruction, Operand, names_in
from kbuild.device.emulator.handlers.arithmetic import operation
from kbuild.device.emulator.handlers.async_copies import store_async
from kbuild.device.emulator.operands import (
    SHARED_SPACES,
    MemoryWrite,
    Op,
    Unsupported,
    bits_type,
    generic_address,
    value_type,
)

_SPACES = (*SHARED_SPACES, "global", "local", "const", "param", "param::entry", "param::func")
_ATOMIC_OPS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
_SCOPE_FLAGS = {"cta": " | block_scope", "cluster": " | cluster_scope"}
ORDER_FLAGS = {
    "volatile": "strong",
    "relaxed": "strong",
    "acquire": "strong | acquires",
    "release": "strong | releases",
    "acq_rel": "strong | acquires | releases",
    "sc": "strong | acquires | releases | sequential",
}


def with_scope(op: Op, order: str) -> str:
    """Take the instruction's scope, and add it to a memory order of machine/abi.hpp."""
    scope = op.take("cta", "cluster", "gpu", "sys", "gl")
    return order + _SCOPE_FLAGS.get(scope, "")


def _memory_order(op: Op, space: str, default: str) -> str:
    semantics = op.take("volatile", "relaxed", "acquire", "release", "acq_rel")
    if semantics == "volatile" and space in SHARED_SPACES and not op.scope.has_fence:
        # With no fence, this is not a signal between threads. It is code that counts on a warp
        # running in lockstep, and its races should be reported.
        return default
    return with_scope(op, ORDER_FLAGS.get(semantics, default))


def parameter_pointer(op: Op, operand: Operand, space: str) -> str:
    """Return a host pointer to a parameter's bytes if `operand` names them, or else ""."""
    if not (space.startswith("param") and isinstance(operand, Address) and operand.base):
        return ""
    slot = op.scope.slots.get(operand.base.text)
    return f"{slot} + {operand.offset}" if slot else ""


def _data_address(op: Op, operand: Operand, space: str) -> str:
    # A kernel's parameters have generic addresses, but a called function's are in local memory.
    if space.startswith("param") and not op.scope.function.is_kernel:
        space = "local"
    return op.address(operand, space)


def _load(op: Op) -> str:
    weak_order = "weak"
    if op.take("nc"):
        weak_order = "non_coherent"
    elif op.take("cg", "cv"):
        weak_order = "bypasses_l1"
    op.drop_cache_hints()
    result, source = op.expect_operands(2)
    space = op.take(*_SPACES)
    length = op.take_vector_length()
    if pointer := parameter_pointer(op, source, space):
        load = f"__builtin_memcpy(v, {pointer}, sizeof v)"
    else:
        starts_cas_loop = op.scope.cas_expectations.intersection(names_in(result))
        order = _memory_order(op, space, "strong" if starts_cas_loop else weak_order)
        load = op.call("kb_load", _data_address(op, source, space), "v", "sizeof v", order)
    code = f"{value_type(op.type)} v[{length}];{load};"
    return code + op.write_each(op.vector(result, length), "v")


def _store(op: Op) -> str:
    if op.take("async"):
        return store_async(op)
    op.drop_cache_hints()
    target, source = op.expect_operands(2)
    space = op.take(*_SPACES)
    length = op.take_vector_length()
    values = op.read_list(op.vector(source, length), op.type)
    if pointer := parameter_pointer(op, target, space):
        store = f"__builtin_memcpy({pointer}, v, sizeof v)"
    else:
        op.memory_write = MemoryWrite(space, length * TYPE_BITS[op.type] // 8)
        order = _memory_order(op, space, "weak")
        store = op.call("kb_store", _data_address(op, target, space), "v", "sizeof v", order)
    return f"const {value_type(op.type)} v[] = {values};{store};"


def _atomic(op: Op) -> str:
    """Translate `atom`, which returns the old value, and `red`, which does not."""
    op.drop_cache_hints()
    space = op.take(*_SPACES)
    length = op.take_vector_length()
    name = op.need(*_ATOMIC_OPS)
    order = _memory_order(op, space, "strong")
    source_count = 2 if name == "cas" else 1
    results: Sequence[Operand] = ()
    if op.name == "atom":
        result, target, *sources = op.expect_operands(2 + source_count)
        results = op.vector(result, length)
    else:
        target, *sources = op.expect_operands(1 + source_count)
    cpp_type = bits_type(op.type)
    size = TYPE_BITS[op.type] // 8
    op.memory_write = MemoryWrite(space, size)

    # An f32 addition flushes subnormals in global memory, but not in shared memory.
    flags = "m_ftz" if op.type == "f32" and space not in SHARED_SPACES else "0"
    inputs = [f"read_as<{cpp_type}>(target)"]
    inputs += [f"((const {cpp_type}*)with)[{i}]" for i in range(source_count)]
    new_value = operation(name, op.type, flags, inputs)
    update = f"[](void* target, const void* with) {{ write_as<{cpp_type}>(target, {new_value}); }}"

    # Each element of a vector is a separate atomic operation.
    code = f"const u64 at = {op.address(target, space)};"
    for i in range(length):
        elements = [op.vector(source, length)[i] for source in sources]
        values = ", ".join(f"({cpp_type}){op.read(element, op.type)}" for element in elements)
        call = op.call("kb_atomic", f"at + {i * size}", f"&old{i}", size, order, update, f"with{i}")
        code += f"{cpp_type} old{i}; const {cpp_type} with{i}[] = {{{values}}};{call};"
    return code + "".join(op.write(item, f"old{i}") for i, item in enumerate(results))


def find_cas_expectations(instructions: Sequence[Instruction]) -> set[str]:
    """Return the registers whose values become what an `atom.cas` expects to find.

    The usual compare-and-swap loop starts with a plain load. A stale value there only costs another
    turn of the loop, so that load is treated as atomic, and is not reported as a race.
    """
    moved_from: dict[str, list[str]] = {}
    pending = []
    for instruction in instructions:
        name, modifiers = instruction.name, instruction.modifiers
        operands = instruction.operands or ()
        if name == "mov" and len(operands) == 2:
            for target in names_in(operands[0]):
                moved_from.setdefault(target, []).extend(names_in(operands[1]))
        elif name == "atom" and "cas" in modifiers and len(operands) > 2:
            pending += names_in(operands[2])
    found: set[str] = set()
    while pending:
        register = pending.pop()
        if register not in found:
            found.add(register)
            pending += moved_from.get(register, [])
    return found


def _convert_address(op: Op) -> str:
    result, source = op.expect_operands(2)
    is_from_generic = op.take("to")
    space = op.need(*_SPACES)
    address = op.read(source, op.type)
    if not is_from_generic:
        return op.write(result, generic_address(address, space))
    if space in (*SHARED_SPACES, "local"):
        return op.write(result, f"u32({address})")
    return op.write(result, address)


def _is_in_space(op: Op) -> str:
    result, source = op.expect_operands(2)
    space = op.need(*_SPACES)
    address = op.read(source, "u64")
    if space == "const":
        raise Unsupported
    if space in ("shared", "shared::cta"):
        test = f"{address} >> window_shift == (shared_base + t.shared_window) >> window_shift"
    elif space == "global":
        test = f"{address} >> region_shift >= first_buffer_region"
    else:
        test = f"{address} >> region_shift == {space.partition(':')[0]}_region"
    return op.write(result, test)


def _map_to_block(op: Op) -> str:
    result, source, rank = op.expect_operands(3)
    base = "0" if op.take("shared::cluster") else "shared_base"
    offset = f"({op.read(source, op.type)} & low_mask(window_shift))"
    window = f"(u64({op.read(rank, 'u32')}) << window_shift)"
    return op.write(result, f"{base} + {offset} + {window}")


def _block_rank(op: Op) -> str:
    result, source = op.expect_operands(2)
    op.take("shared::cluster")
    return op.write(result, f"u32({op.read(source, op.type)}) >> window_shift")


def _cache_hint(op: Op) -> str:
    op.modifiers.clear()
    if op.name == "createpolicy" and op.operands:
        return op.write(op.operands[0], "0")
    return ""


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys(("ld", "ldu"), _load),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "createpolicy"), _cache_hint),
    "st": _store,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "mapa": _map_to_block,
    "getctarank": _block_rank,
}
