"""The order in which the instructions of a PTX function may execute."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kbuild.build.ptx.syntax import Function, Instruction, Label, names_in_all

_BRANCHES = ("bra", "brx")


class ControlFlow:
    """An instruction is known here by its index in `instructions`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.instructions: list[Instruction] = []
        labels = {}
        for statement in function.body or ():
            if isinstance(statement, Label):
                labels[statement.name] = len(self.instructions)
            else:
                self.instructions.append(statement)
        tables = {
            names[0]: names[1:]
            for each in self.instructions
            if each.opcode == ".branchtargets" and (names := names_in_all(each.operands or ()))
        }
        self._targets: dict[int, list[int]] = {}
        self._sources: dict[int, list[int]] = {}
        for i, instruction in enumerate(self.instructions):
            if instruction.name in _BRANCHES:
                for name in names_in_all(instruction.operands or ()):
                    for label in tables.get(name, [name]):
                        if label in labels and labels[label] < len(self.instructions):
                            self._targets.setdefault(i, []).append(labels[label])
                            self._sources.setdefault(labels[label], []).append(i)

    def _falls_through(self, i: int) -> bool:
        instruction = self.instructions[i]
        ends = instruction.name in (*_BRANCHES, "ret", "exit", "trap")
        return not ends or instruction.guard is not None

    def after(self, i: int) -> list[int]:
        has_next = self._falls_through(i) and i + 1 < len(self.instructions)
        return self._targets.get(i, []) + ([i + 1] if has_next else [])

    def before(self, i: int) -> list[int]:
        has_previous = i > 0 and self._falls_through(i - 1)
        return self._sources.get(i, []) + ([i - 1] if has_previous else [])


def reachable(
    starts: Iterable[int], neighbours: Callable[[int], list[int]], stops: Callable[[int], bool]
) -> set[int]:
    """Return what follows `starts`. A path goes on until it has reached one that `stops`."""
    found: set[int] = set()
    pending = [i for start in starts for i in neighbours(start)]
    while pending:
        i = pending.pop()
        if i not in found:
            found.add(i)
            if not stops(i):
                pending += neighbours(i)
    return found
