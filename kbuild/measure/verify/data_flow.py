"""Which instructions of a PTX function use which values, through its registers."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property

from kbuild.build.ptx.control_flow import ControlFlow, reachable
from kbuild.build.ptx.syntax import Address, Function, Instruction, names_in


class DataFlow:
    """A value does not flow through a predicate or an address."""

    def __init__(self, function: Function) -> None:
        self._control = ControlFlow(function)
        self.instructions = self._control.instructions
        self._numbers = {id(each): number for number, each in enumerate(self.instructions)}
        self._results: list[list[str]] = []
        self._readers: dict[str, set[int]] = defaultdict(set)
        for number, instruction in enumerate(self.instructions):
            values = [
                [] if isinstance(operand, Address) else names_in(operand)
                for operand in instruction.operands or ()
            ]
            first, *others = values or [[]]
            self._results.append([n for n in first if function.registers.get(n, "pred") != "pred"])
            for name in (name for names in others for name in names):
                self._readers[name].add(number)
        self._writes = Counter(name for names in self._results for name in names)
        self._direct: dict[int, set[int]] = {}

    def users_of(self, instruction: Instruction) -> list[Instruction]:
        """Return every instruction that its result reaches. In a loop, that may include itself."""
        users: set[int] = set()
        pending = [self._numbers[id(instruction)]]
        while pending:
            number = pending.pop()
            if number not in self._direct:
                found = (self._readers_from(number, name) for name in self._results[number])
                self._direct[number] = set().union(*found)
            pending += self._direct[number] - users
            users |= self._direct[number]
        return [self.instructions[number] for number in users]

    def _readers_from(self, start: int, name: str) -> set[int]:
        """Return the readers of a register that come before the next write to it."""
        if self._writes[name] == 1:
            return self._readers[name]

        def overwrites(number: int) -> bool:
            return name in self._results[number] and not self.instructions[number].guard

        return reachable([start], self._control.after, overwrites) & self._readers[name]

    def is_final_store(self, store: Instruction) -> bool:
        """Return whether it is known to go to a global buffer from which nothing is loaded."""
        return self._write_only.issuperset(_bases(store))

    @cached_property
    def _write_only(self) -> set[str]:
        pointers: dict[str, set[str]] = defaultdict(set)  # by the register of their parameter
        loaded: set[str] = set()
        for instruction in self.instructions:
            if instruction.opcode.startswith("cvta.to.global") and instruction.operands:
                derived = pointers["".join(names_in(instruction.operands[1]))]
                for each in (instruction, *self.users_of(instruction)):
                    derived.update(self._results[self._numbers[id(each)]])
            elif not instruction.opcode.startswith("st"):
                loaded.update(_bases(instruction))
        return set().union(*(names for names in pointers.values() if names.isdisjoint(loaded)))


def _bases(instruction: Instruction) -> list[str]:
    addresses = (each for each in instruction.operands or () if isinstance(each, Address))
    return [name for address in addresses for name in names_in(address)]
