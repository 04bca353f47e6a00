"""Find the source lines that put a kernel's data in local memory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from kbuild.base.errors import Location
from kbuild.base.files import read_text
from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import parse_ptx
from kbuild.build.ptx.syntax import Address, Function, Instruction, Number, names_in
from kbuild.build.toolchain.sass import disassemble
from kbuild.plan.artifact import Artifact, CompiledKernel, Place

Origin = Callable[[Place], tuple[Path, int] | None]
_MOST_LINES = 5


class _Use(IntEnum):
    """How an instruction uses a local array. An earlier kind is the likelier cause of the rest."""

    RUNTIME_INDEX = 0
    ADDRESS_ESCAPES = 1
    FIXED_INDEX = 2


_REASONS = {
    _Use.RUNTIME_INDEX: "is in local memory because it has a run-time index here",
    _Use.ADDRESS_ESCAPES: "is in local memory because its address is passed on here",
    _Use.FIXED_INDEX: "is in local memory, and used here",
}


@dataclass(frozen=True)
class LocalMemoryCause:
    where: Location
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}\n{self.where.excerpt()}"


def find_causes(
    artifact: Artifact, kernel: CompiledKernel, origin: Origin
) -> list[LocalMemoryCause]:
    """Return the lines that use local memory most: those of arrays, and then those of spills."""
    if not kernel.stack_bytes and not kernel.spill_bytes:
        return []
    module = parse_ptx(artifact.ptx)
    functions = filter(None, map(module.functions.get, reachable(module, [kernel.symbol])))
    uses = [use for function in functions for use in _local_uses(function)]
    cause = min((use for use, _ in uses), default=_Use.RUNTIME_INDEX)
    places = (place for use, place in uses if use == cause)
    causes = [_array_cause(file, line, cause) for file, line in _busiest(places, origin)]
    if kernel.spill_bytes:
        # A local store in the SASS is a spill, unless the PTX has one on that line too.
        array_lines = {place[:1] for _, place in uses}
        spills = (
            line.place
            for line in disassemble(artifact.cubin)[kernel.symbol]
            if line.opcode.startswith("STL") and line.place[:1] not in array_lines
        )
        for file, line in _busiest(spills, origin):
            where = Location.of_line(file, read_text(file), line)
            causes.append(LocalMemoryCause(where, "registers are spilled here"))
    return causes


def _busiest(places: Iterable[Place], origin: Origin) -> Sequence[tuple[Path, int]]:
    counts = Counter(filter(None, map(origin, places)))
    return sorted(line for line, _ in counts.most_common(_MOST_LINES))


def _local_uses(function: Function) -> Iterable[tuple[_Use, Place]]:
    # These names hold the address of a local variable, plus at most a constant.
    fixed = {name for name, variable in function.variables.items() if variable.space == "local"}
    for statement in function.body or ():
        if not isinstance(statement, Instruction) or not statement.operands:
            continue
        name, modifiers = statement.name, statement.modifiers
        first, *sources = statement.operands
        if name in ("mov", "add", "or", "cvta"):
            variables = [x for x in sources if not isinstance(x, Number)]
            if len(variables) == 1 and fixed.issuperset(names_in(variables[0])):
                fixed.update(names_in(first))
            else:
                fixed.difference_update(names_in(first))
        elif name in ("ld", "st") and "local" in modifiers:
            address = next(x for x in statement.operands if isinstance(x, Address))
            is_fixed = fixed.issuperset(names_in(address))
            yield (_Use.FIXED_INDEX if is_fixed else _Use.RUNTIME_INDEX), statement.place
        elif name == "st" and sources and fixed.intersection(names_in(sources[0])):
            yield _Use.ADDRESS_ESCAPES, statement.place


def _array_cause(file: Path, line: int, use: _Use) -> LocalMemoryCause:
    """Describe a use, and name its array if the line mentions only one that is declared above."""
    text = read_text(file)
    lines = text.split("\n")
    declared = {}  # the line of each local array's declaration
    for number, earlier in enumerate(lines[: line - 1], 1):
        if re.search(r"__shared__|__constant__|__device__|^\S", earlier):
            continue
        array = re.match(r"\s*(?!return|else)[\w:<>{} ]*[\w>}] +(\w+)\s*\[", earlier)
        if array and re.search(rf"\b{array[1]}\b", lines[line - 1]):
            declared[array[1]] = number
    name = next(iter(declared)) if len(declared) == 1 else ""
    subject = f"`{name}` (line {declared[name]})" if name else "an array"
    return LocalMemoryCause(Location.of_line(file, text, line, name), f"{subject} {_REASONS[use]}")
