"""Let PTX's short-lived registers share C++ variables.

PTX has a new register for almost every result. In an unoptimised kernel each takes room in every
thread, as does its taint, and a block's threads then overflow the host's caches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kbuild.build.ptx.syntax import Function, Instruction, Label, names_in, names_in_all
from kbuild.device.emulator.handlers import arithmetic, control


def variable_numbers(function: Function) -> dict[str, int]:
    """Return a number for each register. Those with the same one have one type, and never overlap.

    A register shares its number only if it is used in one basic block, which sets it first.
    """
    blocks = [
        [(instruction, _registers(instruction, function)) for instruction in block]
        for block in _basic_blocks(function)
    ]
    homes: dict[str, set[int]] = defaultdict(set)
    for index, block in enumerate(blocks):
        for _, names in block:
            for name in names:
                homes[name].add(index)

    numbers: dict[str, int] = {}
    count = 0
    free: dict[str, list[int]] = defaultdict(list)  # by type
    for block in blocks:
        last_use = {name: at for at, (_, names) in enumerate(block) for name in names}
        short_lived = set()
        for at, (instruction, names) in enumerate(block):
            for name in names:
                if name in numbers:
                    continue
                if len(homes[name]) == 1 and names.count(name) == 1 and _sets(instruction, name):
                    short_lived.add(name)
                    if available := free[function.registers[name]]:
                        numbers[name] = available.pop()
                        continue
                numbers[name] = count
                count += 1
            for name in names:
                if name in short_lived and last_use[name] == at:
                    short_lived.remove(name)
                    free[function.registers[name]].append(numbers[name])
    return numbers


def _basic_blocks(function: Function) -> Iterator[list[Instruction]]:
    block: list[Instruction] = []
    for statement in function.body or ():
        if not isinstance(statement, Label):
            block.append(statement)
        if isinstance(statement, Label) or control.ends_basic_block(statement):
            yield block
            block = []
    yield block


def _registers(instruction: Instruction, function: Function) -> list[str]:
    names = names_in_all(instruction.operands or ())
    if instruction.guard:
        names.append(instruction.guard.text)
    return [name for name in names if name in function.registers]


def _sets(instruction: Instruction, register: str) -> bool:
    """Return whether an instruction always sets a register."""
    name = instruction.name
    if instruction.guard or not instruction.operands:
        return False
    if name not in arithmetic.HANDLERS and name not in ("ld", "cvta"):
        return False
    return register in names_in(instruction.operands[0])
