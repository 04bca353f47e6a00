"""What a branch in PTX depends on, which hints at a case that would send it the other way."""

from __future__ import annotations

import struct
from collections import defaultdict
from dataclasses import dataclass, field

from kbuild.build.ptx.syntax import Address, Function, Instruction, Number, names_in
from kbuild.plan.artifact import Place
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import LaunchSpec, Recipe

_EQUALITIES = {"eq", "ne", "equ", "neu"}
_READS_MEMORY = ("ld", "atom", "mbarrier", "tex")


@dataclass
class BranchHints:
    parameters: set[int] = field(default_factory=set)  # their positions
    special_registers: set[str] = field(default_factory=set)  # such as "%nctaid"
    equal_to: set[float] = field(default_factory=set)  # constants of `==` and `!=`
    bounds: set[int] = field(default_factory=set)  # integers of other comparisons
    operands: set[int] = field(default_factory=set)  # integers of the arithmetic before those

    def arguments(self, recipe: Recipe, launch: LaunchSpec) -> list[Expr]:
        """Return what a launch passes for the `parameters`, with a struct's members for it."""
        exprs: list[Expr] = []
        for position in self.parameters:
            argument = launch.call.args[position]
            members = recipe.structs.get(argument.text)
            exprs += members.values() if members else [argument]
        return exprs


class Slicer:
    """Follows a guard back to where its value comes from, but not through memory."""

    def __init__(self, function: Function) -> None:
        self._positions = {each.name: index for index, each in enumerate(function.parameters)}
        self._definitions: dict[str, list[Instruction]] = defaultdict(list)
        self._guards: dict[Place, list[str]] = defaultdict(list)
        for instruction in function.instructions():
            if instruction.guard:
                self._guards[instruction.place].append(instruction.guard.text)
            if instruction.operands and not isinstance(instruction.operands[0], Address):
                for name in names_in(instruction.operands[0]):
                    self._definitions[name].append(instruction)

    def hints(self, place: Place) -> BranchHints:
        """Return the hints of all guarded instructions at one place in the source."""
        hints = BranchHints()
        pending = list(self._guards[place])
        seen = set(pending)
        while pending:
            name = pending.pop()
            if name in self._positions:
                hints.parameters.add(self._positions[name])
            elif name not in self._definitions:
                hints.special_registers.add(name.partition(".")[0])
            for instruction in self._definitions.get(name, ()):
                words = instruction.opcode.split(".")
                if words[0].startswith(_READS_MEMORY) and "param" not in words:
                    continue
                for operand in (instruction.operands or ())[1:]:
                    if isinstance(operand, Number):
                        _note_constant(hints, words, operand)
                    new = set(names_in(operand)) - seen
                    seen |= new
                    pending += new
        return hints


def _note_constant(hints: BranchHints, words: list[str], number: Number) -> None:
    is_equality = words[0] == "setp" and not _EQUALITIES.isdisjoint(words)
    if number.float_bits:
        if is_equality:
            data = int(number.value).to_bytes(number.float_bits // 8, "little")
            hints.equal_to.update(struct.unpack("<f" if number.float_bits == 32 else "<d", data))
    elif is_equality:
        hints.equal_to.add(number.value)
    elif words[0] == "setp":
        hints.bounds.add(int(number.value))
    elif words[0] in ("shl", "shr"):
        hints.operands.add(1 << int(number.value) % 64)
    else:
        hints.operands.add(abs(int(number.value)))
