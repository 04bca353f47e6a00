"""Branches, calls and returns."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.build.ptx.syntax import Group, Instruction, Name, Operand
from kbuild.device.emulator.address_map import FUNCTION_BASE
from kbuild.device.emulator.operands import Op, Unsupported


def ends_basic_block(instruction: Instruction) -> bool:
    return instruction.name in ("bra", "brx", "ret", "exit")


def function_symbol(index: int) -> str:
    """Return the C++ name of the function with this index in the AddressMap."""
    return f"function{index}"


def _trap(op: Op, what: str) -> str:
    """Return a statement that faults. `what` continues a sentence whose subject is the thread."""
    return op.call("kb_trap", f'"{what}"') + ";"


def _jump(op: Op, target: Operand) -> str:
    if not isinstance(target, Name) or target.text not in op.scope.labels:
        raise Unsupported
    jump = f"goto {op.scope.labels[target.text]};"
    if target.text not in op.scope.labels_above:
        return jump
    # Every loop has a backward branch. There, other threads get a turn and the time is checked.
    return f"if (__builtin_expect(--t.branches_left < 0, 0)) {op.call('kb_yield')};{jump}"


def _branch(op: Op) -> str:
    op.take("uni")
    return _jump(op, op.only_operand())


def _branch_indexed(op: Op) -> str:
    op.need("idx")
    op.take("uni")
    index, table = op.expect_operands(2)
    if not isinstance(table, Name) or table.text not in op.scope.branch_tables:
        raise Unsupported
    targets = op.scope.branch_tables[table.text]
    cases = "".join(f"case {i}: {_jump(op, target)}" for i, target in enumerate(targets))
    trap = _trap(op, "branches with an index that is outside its jump table")
    return f"switch ({op.read(index, 'u32')}) {{{cases}}} {trap}"


def _argument_slots(op: Op) -> list[str]:
    """Return the slots of a call's results, and then of its arguments."""
    slots = []
    for operand in op.operands:
        if isinstance(operand, Group):
            for item in operand.items:
                if not isinstance(item, Name) or item.text not in op.scope.slots:
                    raise Unsupported
                slots.append(op.scope.slots[item.text])
    return slots


def _call(op: Op) -> str:
    op.take("uni")
    callee = next((operand for operand in op.operands if isinstance(operand, Name)), None)
    if callee is None:
        raise Unsupported
    slots = _argument_slots(op)
    if callee.text == "__assertfail" and slots:
        return op.call("kb_assert_failed", f"read_as<u64>({slots[0]})") + ";"
    if callee.text == "vprintf" and len(slots) >= 2:
        *results, text, arguments = slots
        count = op.call("kb_printf", f"read_as<u64>({text})", f"read_as<u64>({arguments})")
        stores = "".join(f"write_as<u32>({result}, count);" for result in results)
        return f"const u32 count = {count};{stores}"

    functions = op.scope.address_map.functions
    code = f"u8* const passed[] = {{{', '.join([*slots, 'nullptr'])}}};"
    if callee.text in op.scope.registers:
        trap = _trap(op, "calls through a pointer that does not point to a function")
        code += f"const u64 index = {op.read(callee, 'u64')} - {FUNCTION_BASE:#x}ull;"
        code += f"if (index >= sizeof functions / sizeof *functions || !functions[index]) {trap}"
        return f"{code}functions[index](t, passed);"
    if callee.text not in functions or functions[callee.text].body is None:
        raise Unsupported
    return f"{code}{function_symbol(list(functions).index(callee.text))}(t, passed);"


def _return(op: Op) -> str:
    op.take("uni")
    if op.name == "exit" and not op.scope.function.is_kernel:
        raise Unsupported
    return "return;"


HANDLERS: dict[str, Callable[[Op], str]] = {
    "bra": _branch,
    "brx": _branch_indexed,
    "call": _call,
    "ret": _return,
    "exit": _return,
    "trap": lambda op: _trap(op, "executes `trap`"),
}
