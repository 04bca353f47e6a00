"""Barriers, fences, and the instructions that exchange registers within a warp."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.build.ptx.syntax import Operand
from kbuild.device.emulator.handlers.memory import ORDER_FLAGS, with_scope
from kbuild.device.emulator.operands import Op, Unsupported, cpp_bool, value_type

_BARRIER_REDUCTIONS = {"popc": "votes", "and": "votes == waiters", "or": "votes > 0"}
_RESTRICTED_FENCES = {
    "sync_restrict::shared::cluster": "cluster_shared",
    "sync_restrict::shared::cta": "own_shared",
    "mbarrier_init": "mbarrier_init",
}


def _barrier(op: Op) -> str:
    is_aligned = bool(op.take("aligned")) or op.name == "bar"
    if op.take("cluster"):
        is_relaxed = op.take("release", "relaxed", "acquire") == "relaxed"
        if op.need("arrive", "wait") == "wait":
            return op.call("kb_cluster_wait") + ";"
        return op.call("kb_cluster_arrive", cpp_bool(is_relaxed)) + ";"
    if op.take("warp"):
        op.need("sync")
        mask = op.read(op.only_operand(), "u32")
        return op.call("kb_warp_sync", mask, "WarpSync::syncwarp", "nullptr", "nullptr") + ";"
    return _block_barrier(op, is_aligned)


def _block_barrier(op: Op, is_aligned: bool) -> str:
    op.take("cta")
    action = op.need("sync", "arrive", "red")
    if action == "red":
        result, barrier, *optional, predicate = op.expect_operands(3, 4)
        vote = op.read(predicate, "pred")
        write_result = op.write(result, _BARRIER_REDUCTIONS[op.need(*_BARRIER_REDUCTIONS)])
    else:
        barrier, *optional = op.expect_operands(1, 2)
        vote = "false"
        write_result = ""
    count = op.read(optional[0], "u32") if optional else "0"  # 0 means the whole block.
    waits = cpp_bool(action != "arrive")
    call = op.call(
        "kb_barrier", op.read(barrier, "u32"), count, waits, cpp_bool(is_aligned), vote, "&waiters"
    )
    return f"u32 waiters; const u32 votes = {call};{write_result}"


def _proxy_fence(op: Op) -> str:
    """Only the async proxy is checked. A fence that names no state space covers both."""
    is_checked = any(word.startswith("async") for word in op.modifiers)
    spaces = [space for space in ("shared", "global") if space in ".".join(op.modifiers)]
    flags = " | ".join(f"{space}_space" for space in spaces or ("shared", "global"))
    op.modifiers.clear()
    return f"kb_proxy_fence(t, {flags});" if is_checked else ""


def _fence(op: Op) -> str:
    if op.take("proxy"):
        return _proxy_fence(op)
    reach = _RESTRICTED_FENCES.get(op.take(*_RESTRICTED_FENCES), "all_memory")
    default = "sc" if op.name == "membar" else "acq_rel"
    semantics = op.take("sc", "acq_rel", "release", "acquire") or default
    return f"kb_fence(t, {with_scope(op, ORDER_FLAGS[semantics])}, Reach::{reach});"


def _grid_dependency(op: Op) -> str:
    if op.need("wait", "launch_dependents") == "wait":
        return "kb_wait_for_previous_grid(t);"
    return "kb_launch_dependents(t);"


def _write_exchange(op: Op, call: str) -> str:
    """Write the results of a call that returns an Exchange."""
    op.need("sync")
    return f"const Exchange e = {call};" + op.write_pair(op.operands[0], "e.result", "e.predicate")


def _exchange(op: Op, mask: Operand, operation: str, value: str) -> str:
    call = op.call("exchange", op.read(mask, "u32"), operation, f"{{u64({value})}}")
    return _write_exchange(op, call)


def _shuffle(op: Op) -> str:
    _, *sources = op.expect_operands(5)
    mode = op.need("up", "down", "bfly", "idx")
    values = [op.read(source, "b32") for source in sources]
    return _write_exchange(op, op.call(f"shuffle<Shuffle::{mode}>", *values))


def _vote(op: Op) -> str:
    _, source, mask = op.expect_operands(3)
    mode = op.need("all", "any", "uni", "ballot")
    return _exchange(op, mask, f"vote<Vote::{mode}>", op.read(source, "pred"))


def _match(op: Op) -> str:
    _, source, mask = op.expect_operands(3)
    is_all = op.need("any", "all") == "all"
    return _exchange(op, mask, f"match<{cpp_bool(is_all)}>", op.read(source, op.type))


def _redux(op: Op) -> str:
    _, source, mask = op.expect_operands(3)
    if op.type not in ("s32", "u32", "b32"):
        raise Unsupported
    cpp_type = value_type(op.type)
    name = op.need("add", "min", "max", "and", "or", "xor")
    operation = f"redux<{cpp_type}, op_{name}<{cpp_type}, 0>>"
    return _exchange(op, mask, operation, op.read(source, op.type))


def _elect(op: Op) -> str:
    _, mask = op.expect_operands(2)
    return _exchange(op, mask, "elect", "0")


def _no_effect(op: Op) -> str:
    """Ignore the instruction: here, there is no register file and no profiler."""
    op.modifiers.clear()
    return ""


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("fence", "membar"), _fence),
    **dict.fromkeys(("setmaxnreg", "pmevent"), _no_effect),
    "griddepcontrol": _grid_dependency,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _redux,
    "elect": _elect,
    "activemask": lambda op: op.write(op.only_operand(), op.call("kb_active_mask")),
    "nanosleep": lambda op: op.call("kb_yield") + ";",
}
