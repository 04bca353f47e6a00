"""Which source lines put a kernel's data in local memory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class LocalMemoryCause:
    where: Location
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}\n{self.where.excerpt()}"


def find_causes(
    artifact: Artifact, kernel: CompiledKernel, origin: Origin
) -> list[LocalMemoryCause]:
    """Arrays first, then spills; and of each, the lines that use local memory most."""
    if not kernel.stack_bytes and not kernel.spill_bytes:
        return []
    module = parse_ptx(artifact.ptx)
    functions = filter(None, map(module.functions.get, reachable(module, [kernel.symbol])))
    uses = [use for function in functions for use in _local_uses(function)]
    # A run-time index or a call is the cause of the other accesses, if there is one.
    kind = min((kind for kind, _ in uses), default=0)
    causes = [
        _array_cause(file, line, kind)
        for file, line in _busiest((place for k, place in uses if k == kind), origin)
    ]
    if kernel.spill_bytes:
        code = disassemble(artifact.cubin)[kernel.symbol]
        arrays = {place[:1] for _, place in uses}
        stores = (x.place for x in code if x.opcode[:3] == "STL" and x.place[:1] not in arrays)
        causes += [
            LocalMemoryCause(
                Location.of_line(file, read_text(file), line), "registers are spilled here"
            )
            for file, line in _busiest(stores, origin)
        ]
    return causes


def _busiest(places: Iterable[Place], origin: Origin) -> Sequence[tuple[Path, int]]:
    counts = Counter(filter(None, map(origin, places)))
    return sorted(line for line, _ in counts.most_common(_MOST_LINES))


def _local_uses(function: Function) -> Iterable[tuple[int, Place]]:
    """0 for an access at a run-time index, 1 for an address that escapes, and 2 for the rest."""
    fixed = {name for name, variable in function.variables.items() if variable.space == "local"}
    for statement in function.body or ():
        if not isinstance(statement, Instruction) or not statement.operands:
            continue
        name, *words = statement.opcode.split(".")
        first, *sources = statement.operands
        if name in ("mov", "add", "or", "cvta"):
            variables = [x for x in sources if not isinstance(x, Number)]
            is_fixed = len(variables) == 1 and fixed.issuperset(names_in(variables[0]))
            (fixed.update if is_fixed else fixed.difference_update)(names_in(first))
        elif name in ("ld", "st") and "local" in words:
            address = next(x for x in statement.operands if isinstance(x, Address))
            yield 2 * fixed.issuperset(names_in(address)), statement.place
        elif name == "st" and sources and fixed.intersection(names_in(sources[0])):
            yield 1, statement.place


def _array_cause(file: Path, line: int, kind: int) -> LocalMemoryCause:
    text = read_text(file)
    lines = text.split("\n")
    declared = {
        name: number
        for number, earlier in enumerate(lines[: line - 1], 1)
        if not re.search(r"__shared__|__constant__|__device__|^\S", earlier)
        for name in re.findall(r"^\s*(?!return|else)[\w:<>{} ]*[\w>}] +(\w+)\s*\[", earlier)
        if re.search(rf"\b{name}\b", lines[line - 1])
    }
    name = next(iter(declared)) if len(declared) == 1 else ""
    what = f"`{name}` (line {declared[name]})" if name else "an array"
    why = (" because it has a run-time index", " because its address is passed on", ", and used")
    reason = f"{what} is in local memory{why[kind]} here"
    return LocalMemoryCause(Location.of_line(file, text, line, name), reason)
