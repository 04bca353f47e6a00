"""Asynchronous copies (cp.async, st.async and TMA's), and the mbarriers that they signal."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.build.ptx.syntax import TYPE_BITS, Address, Name, Number, Operand
from kbuild.device.emulator.handlers.arithmetic import operation
from kbuild.device.emulator.operands import (
    SHARED_SPACES,
    MemoryWrite,
    Op,
    Unsupported,
    cpp_bool,
    value_type,
)

_COMPLETE_TX = "mbarrier::complete_tx::bytes"
# The operations of cp.reduce.async.bulk, and the types of tensor that each one takes.
_REDUCTIONS = {
    "add": ("u32", "s32", "u64", "f16", "bf16", "f32", "f64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), ("u32", "s32", "u64")),
}
# CUtensorMapDataType, in order.
_TENSOR_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16")


def _copy(op: Op) -> str:
    op.need("async")
    if op.take("bulk"):
        return _bulk_copy(op)
    if op.take("mbarrier"):
        op.need("arrive")
        mbarrier = op.address(op.only_operand(), op.take(*SHARED_SPACES))
        return op.call("kb_cp_async_arrive", mbarrier, cpp_bool(op.take("noinc"))) + ";"
    if op.take("commit_group"):
        return "kb_cp_async_commit(t);"
    if op.take("wait_all"):
        return "kb_cp_async_commit(t); kb_cp_async_wait(t, 0);"
    if op.take("wait_group"):
        return f"kb_cp_async_wait(t, {op.read(op.only_operand(), 'u32')});"

    op.drop_cache_hints()
    op.need("shared", "shared::cta")
    op.need("global")
    target, source, size, *optional = op.expect_operands(3, 4)
    copy_size = op.read(size, "u32")
    source_size = _source_size(op, optional[0], copy_size) if optional else copy_size
    op.memory_write = MemoryWrite("shared", int(size.value) if isinstance(size, Number) else 4)
    addresses = op.address(target, "shared"), op.address(source, "global")
    return op.call("kb_cp_async", *addresses, copy_size, source_size) + ";"


def _source_size(op: Op, operand: Operand, copy_size: str) -> str:
    """Read the fourth operand of cp.async: either src-size, or the predicate ignore-src."""
    if isinstance(operand, Name) and op.scope.function.registers.get(operand.text) == "pred":
        return f"{op.read(operand, 'pred')} ? 0 : {copy_size}"
    return op.read(operand, "u32")


def _reduction(name: str, ptx_type: str) -> str:
    """Return the BulkReduction for one operation and type."""
    cpp_type = value_type(ptx_type)
    # The PTX ISA says that an f32 addition flushes subnormals, but an H100 keeps them.
    function = operation(name, ptx_type, "0", ()).removesuffix("()")
    return f"reduce_chunk<{cpp_type}, {function}>"


def _tensor_reductions(name: str) -> str:
    """Return TensorReductions. A tensor map has the type, so it is known only at run time."""
    reductions = [
        _reduction(name, ptx_type) if ptx_type in _REDUCTIONS[name] else "nullptr"
        for ptx_type in _TENSOR_TYPES
    ]
    return "{" + ", ".join(reductions) + "}"


def _bulk_copy(op: Op) -> str:
    if op.take("commit_group"):
        return "kb_bulk_commit(t);"
    if op.take("wait_group"):
        pending_groups = op.read(op.only_operand(), "u32")
        return f"kb_bulk_wait(t, {pending_groups}, {cpp_bool(op.take('read'))});"
    if op.take("prefetch"):
        op.modifiers.clear()
        return ""

    op.drop_cache_hints()
    target_space = op.need(*SHARED_SPACES, "global")
    source_space = op.need(*SHARED_SPACES, "global")
    is_load = op.need(_COMPLETE_TX, "bulk_group") == _COMPLETE_TX
    is_tensor = op.take("tensor")
    reduction = op.need(*_REDUCTIONS) if op.take("reduce") else ""
    names = ["target", "source"]
    if not is_tensor:
        names.append("size")
    if is_load:
        names.append("mbarrier")
    if op.take("multicast::cluster"):
        names.append("mask")
    operands = dict(zip(names, op.expect_operands(len(names)), strict=True))
    target, source = operands["target"], operands["source"]
    mbarrier = op.address(operands["mbarrier"], "shared") if is_load else "0"
    mask = op.read(operands["mask"], "u16") if "mask" in operands else "0"
    op.memory_write = MemoryWrite(target_space, 16)
    if not is_tensor:
        addresses = op.address(target, target_space), op.address(source, source_space)
        size = op.read(operands["size"], "u32")
        if reduction:
            reduce = _reduction(reduction, op.type)
            return op.call("kb_bulk_reduce", *addresses, size, mbarrier, reduce) + ";"
        return op.call("kb_bulk_copy", *addresses, size, mbarrier, mask) + ";"

    op.take("tile")
    axes = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    shared, box = (target, source) if is_load else (source, target)
    if not isinstance(box, Address) or len(box.coordinates) != axes:
        raise Unsupported
    addresses = op.address(shared, "shared"), op.address(Address(box.base, box.offset), "")
    if reduction:
        reductions = _tensor_reductions(reduction)
        copy = op.call("kb_tensor_reduce", *addresses, "coordinates", axes, reductions)
    else:
        copy = op.call("kb_tensor_copy", *addresses, "coordinates", axes, mbarrier, mask)
    return f"const s32 coordinates[] = {op.read_list(box.coordinates, 's32')}; {copy};"


def store_async(op: Op) -> str:
    op.take("weak")
    op.need(_COMPLETE_TX)
    space = op.take(*SHARED_SPACES)
    length = op.take_vector_length(("v2", "v4"))
    target, source, mbarrier = op.expect_operands(3)
    values = op.read_list(op.vector(source, length), op.type)
    op.memory_write = MemoryWrite("shared", length * TYPE_BITS[op.type] // 8)
    store = op.call(
        "kb_st_async", op.address(target, space), "v", "sizeof v", op.address(mbarrier, space)
    )
    return f"const {value_type(op.type)} v[] = {values}; {store};"


def _mbarrier(op: Op) -> str:
    space = op.take(*SHARED_SPACES)
    is_relaxed = op.take("release", "acquire", "relaxed") == "relaxed"
    op.take("cta", "cluster")

    def call(action: str, mbarrier: Operand, *arguments: str) -> str:
        return op.call(f"kb_mbarrier_{action}", op.address(mbarrier, space), *arguments)

    def arrive(mbarrier: Operand, count: str, tx_bytes: str, *, drops: bool, relaxed: bool) -> str:
        return call("arrive", mbarrier, count, tx_bytes, cpp_bool(drops), cpp_bool(relaxed))

    if op.take("init"):
        mbarrier, count = op.expect_operands(2)
        op.memory_write = MemoryWrite("shared", 8)
        return call("init", mbarrier, op.read(count, "u32")) + ";"
    if op.take("inval"):
        return call("invalidate", op.only_operand()) + ";"
    if action := op.take("test_wait", "try_wait"):
        result, mbarrier, state, *_time_hint = op.expect_operands(3, 4)
        is_parity = cpp_bool(op.take("parity"))
        may_suspend = cpp_bool(action == "try_wait")
        test = call("test", mbarrier, op.read(state, "u64"), is_parity, may_suspend)
        return op.write(result, test)
    if action := op.take("arrive", "arrive_drop"):
        op.take("noComplete")
        result, mbarrier, *optional = op.expect_operands(2, 3)
        number = op.read(optional[0], "u32") if optional else "1"
        arrivals, tx_bytes = ("1", number) if op.take("expect_tx") else (number, "0")
        drops = action == "arrive_drop"
        phase = arrive(mbarrier, arrivals, tx_bytes, drops=drops, relaxed=is_relaxed)
        return op.write(result, phase)

    # These two only change the count of bytes, so they are an arrival of no threads.
    sign = "-" if op.need("expect_tx", "complete_tx") == "complete_tx" else ""
    mbarrier, size = op.expect_operands(2)
    return arrive(mbarrier, "0", sign + op.read(size, "s32"), drops=False, relaxed=True) + ";"


HANDLERS: dict[str, Callable[[Op], str]] = {"cp": _copy, "mbarrier": _mbarrier}
