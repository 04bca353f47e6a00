"""Branches, calls and returns."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.build.ptx.syntax import Group, Name, Operand
from kbuild.device.emulator.layout import FUNCTION_REGION, REGION_SHIFT
from kbuild.device.emulator.operands import Op, Unsupported

ENDS_A_RUN = ("bra", "brx", "ret", "exit")


def _jump(op: Op, target: Operand) -> str:
    if not isinstance(target, Name) or target.text not in op.symbols.labels:
        raise Unsupported
    label = op.symbols.labels[target.text]
    # Every loop has a backward branch: there the other threads get a turn, and time is checked.
    turn = f"if (__builtin_expect(--t.fuel < 0, 0)) kb_take_turns(t, {op.site});"
    return f"{turn * (target.text in op.symbols.passed)}goto {label};"


def _branch(op: Op) -> str:
    op.take("uni")
    return _jump(op, op.exactly(1)[0])


def _branch_indexed(op: Op) -> str:
    op.need("idx"), op.take("uni")
    index, listing = op.exactly(2)
    if not isinstance(listing, Name) or listing.text not in op.symbols.targets:
        raise Unsupported
    cases = (
        f"case {i}: {_jump(op, target)}"
        for i, target in enumerate(op.symbols.targets[listing.text])
    )
    return (
        f"switch ({op.read(index, 'u32')}) {{{''.join(cases)}}} kb_trap(t, {op.site},"
        ' "branches outside its table");'
    )


def _call(op: Op) -> str:
    op.take("uni")
    callee = next((operand for operand in op.operands if isinstance(operand, Name)), None)
    passed = [
        item for operand in op.operands if isinstance(operand, Group) for item in operand.items
    ]
    slots = [op.symbols.slots.get(getattr(item, "text", "")) for item in passed]
    if callee is None or None in slots:
        raise Unsupported
    functions = op.symbols.layout.functions
    if callee.text == "__assertfail" and slots:
        return f"kb_assert_failed(t, {op.site}, peek<u64>({slots[0]}));"
    if callee.text == "vprintf":  # the output is dropped: a case runs several times
        return "".join(f"poke<u32>({slot}, 0);" for slot in slots[:-2])
    code = f"u8* const passed[] = {{{', '.join(map(str, [*slots, 'nullptr']))}}};"
    if callee.text in op.symbols.registers:
        code += (
            f"const u64 index = {op.read(callee, 'u64')} - {FUNCTION_REGION << REGION_SHIFT:#x}ull;"
        )
        code += (
            f"if (index >= {len(functions)} || !functions[index]) kb_trap(t, {op.site},"
            ' "calls a pointer that is no function");'
        )
        return f"{code}functions[index](t, passed);"
    if callee.text not in functions or functions[callee.text].body is None:
        raise Unsupported
    return f"{code}function{list(functions).index(callee.text)}(t, passed);"


def _return(op: Op) -> str:
    op.take("uni")
    if op.name == "exit" and not op.symbols.function.is_kernel:
        raise Unsupported
    return "return;"


HANDLERS: dict[str, Callable[[Op], str]] = {
    "bra": _branch,
    "brx": _branch_indexed,
    "call": _call,
    "ret": _return,
    "exit": _return,
    "trap": lambda op: f'kb_trap(t, {op.site}, "executes `trap`");',
}
