"""Learn from a kernel's PTX what it does through each of its pointers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Number,
    PtxModule,
    names_in,
)
from kbuild.runtime.work import POINTER_BYTES

# Of the two addresses of a copy, the first is written and the second is read.
_STORES = ("st.", "wmma.store", "cp.", "multimem.st")
_ATOMICS = ("atom.", "red.", "cp.reduce")
_FROM_ZERO = {"add", "inc", "or", "xor"}


@dataclass
class Access:
    is_read: bool = False
    is_stored: bool = False
    is_added_to: bool = False  # atomically
    is_updated: bool = False  # by another atomic operation, such as a maximum
    is_index: bool = False  # whether what is read from it becomes part of an address
    is_compared: bool = False
    is_tested: bool = False  # whether its pointer is compared, as an optional buffer's is with null
    indexed_by: set[str] = field(default_factory=set)  # the buffers that its addresses come from

    @property
    def steers(self) -> bool:
        """Whether its values may choose an address or a branch."""
        return self.is_index or self.is_compared

    @property
    def is_used(self) -> bool:
        return self.is_read or self.is_written

    @property
    def is_written(self) -> bool:
        return self.is_stored or self.is_added_to or self.is_updated


class _Flow:
    """Which buffers each register may point into, and which buffers its value may come from.

    The order of instructions is ignored, and local and shared memory each count as one register.
    """

    def __init__(self, module: PtxModule, tables: Mapping[str, str]) -> None:
        self._module = module
        self._tables = tables
        self.pointers: dict[tuple[str, str], set[str]] = defaultdict(set)
        self.origins: dict[tuple[str, str], set[str]] = defaultdict(set)
        self.has_changed = False

    def of(
        self, table: Mapping[tuple[str, str], set[str]], scope: str, names: list[str]
    ) -> set[str]:
        return set().union(*(table.get((scope, name), ()) for name in names))

    def add(self, key: tuple[str, str], pointers: set[str], origins: set[str]) -> None:
        if not (pointers <= self.pointers[key] and origins <= self.origins[key]):
            self.pointers[key] |= pointers
            self.origins[key] |= origins
            self.has_changed = True

    def copy(self, scope: str, names: list[str], to: tuple[str, str]) -> None:
        self.add(to, self.of(self.pointers, scope, names), self.of(self.origins, scope, names))

    def step(self, function: Function, instruction: Instruction) -> None:
        scope, opcode = function.name, instruction.opcode
        first, *others = instruction.operands or (Group("{", ()),)
        sources = [name for each in others for name in names_in(each)]
        if opcode.startswith("call"):
            return self._call(scope, instruction)
        if opcode.startswith(("st.param", "st.local", "st.shared")):
            to = (scope, names_in(first)[0]) if ".param" in opcode else ("", opcode.split(".")[1])
            return self.copy(scope, sources, to)
        if isinstance(first, Address):
            return None
        for result in names_in(first):
            if function.registers.get(result, "pred") == "pred":
                continue
            if opcode.startswith(("ld.local", "ld.shared")):
                space = [opcode.split(".")[1]]
                pointers = self.of(self.pointers, "", space) if opcode.endswith("64") else set()
                self.add((scope, result), pointers, self.of(self.origins, "", space))
            elif ".param" not in opcode and any(isinstance(each, Address) for each in others):
                read = self.of(self.pointers, scope, sources[:1])
                rows = {self._tables[each] for each in read & self._tables.keys()}
                self.add((scope, result), rows, read - self._tables.keys())
            else:
                self.copy(scope, sources, (scope, result))
        return None

    def _call(self, scope: str, instruction: Instruction) -> None:
        operands = instruction.operands or ()
        for position, operand in enumerate(operands):
            callee = self._module.functions.get("".join(names_in(operand)))
            if callee is None:
                continue
            arguments = names_in(operands[position + 1]) if operands[position + 1 :] else []
            for name, parameter in zip(arguments, callee.parameters, strict=False):
                self.copy(scope, [name], (callee.name, parameter.name))
            for name, result in zip(names_in(operands[0]), callee.results, strict=False):
                self.copy(callee.name, [result.name], (scope, name))


def _loaded_parameters(
    kernel: Function, instruction: Instruction, structs: Collection[int]
) -> Iterator[tuple[str, int, int]]:
    """Yield each register that it loads from a parameter, with the parameter and the offset.

    For one of `structs`, it is loaded from the struct that the parameter points to.
    """
    positions = {each.name: position for position, each in enumerate(kernel.parameters)}
    is_direct = instruction.opcode.startswith("ld.param")
    if (is_direct or (structs and instruction.opcode.startswith("ld."))) and instruction.operands:
        results, address = instruction.operands[:2]
        if isinstance(address, Address) and address.base and instruction.opcode.endswith("64"):
            base, start = _origin(kernel, address.base.text)
            if base in positions and is_direct != (positions[base] in structs):
                for lane, name in enumerate(names_in(results)):
                    yield name, positions[base], start + address.offset + lane * POINTER_BYTES


def _origin(kernel: Function, name: str) -> tuple[str, int]:
    """Follow moves and constant additions back from a register, and return a name and an offset."""
    offset = 0
    for each in reversed(list(kernel.instructions())):
        result, *sources = each.operands or (Group("{", ()),)
        if names_in(result) == [name] and each.opcode.startswith(
            ("mov", "add", "cvta", "ld.param")
        ):
            if not all(isinstance(source, Number) for source in sources[1:]):
                break
            offset += sum(int(n.value) for n in sources[1:] if isinstance(n, Number))
            name = "".join(names_in(sources[0]))
    return name, offset


def find_accesses(
    module: PtxModule,
    symbol: str,
    buffers: Mapping[tuple[int, int], str],
    tables: Mapping[str, str],
    structs: Collection[int],
) -> dict[str, Access]:
    """`buffers` names the pointer at each offset of each parameter.

    `tables` gives, for each of those that is an array of pointers, the buffer that it points into.
    `structs` are the parameters that point to a struct, whose members have those offsets.
    """
    kernel = module.functions[symbol]
    functions = [module.functions[n] for n in reachable(module, [symbol]) if n in module.functions]
    code = [(function, each) for function in functions for each in function.instructions()]
    flow = _Flow(module, tables)
    for instruction in kernel.instructions():
        for register, position, offset in _loaded_parameters(kernel, instruction, structs):
            if (position, offset) in buffers:
                flow.add((symbol, register), {buffers[position, offset]}, set())
    while flow.has_changed:
        flow.has_changed = False
        for function, instruction in code:
            flow.step(function, instruction)

    accesses = {name: Access() for name in (*buffers.values(), *tables.values())}
    for function, instruction in code:
        opcode, operands = instruction.opcode, instruction.operands or ()
        if opcode.startswith("setp"):
            compared = [name for each in operands for name in names_in(each)]
            for name in flow.of(flow.origins, function.name, compared):
                accesses[name].is_compared = True
            for name in flow.of(flow.pointers, function.name, compared):
                accesses[name].is_tested = True
        if opcode.startswith(("ld.param", "st.param", "prefetch")):
            continue
        for position, address in enumerate(each for each in operands if isinstance(each, Address)):
            origins = flow.of(flow.origins, function.name, names_in(address))
            for name in origins:
                accesses[name].is_index = True
            for name in flow.of(flow.pointers, function.name, names_in(address)):
                _record(accesses[name], opcode, position)
                accesses[name].indexed_by |= origins
    return {name: access for name, access in accesses.items() if name not in tables}


def _record(access: Access, opcode: str, position: int) -> None:
    if position == 0 and opcode.startswith(_ATOMICS):
        if _FROM_ZERO.isdisjoint(opcode.split(".")):
            access.is_updated = True
        else:
            access.is_added_to = True
    elif position == 0 and opcode.startswith(_STORES):
        access.is_stored = True
    else:
        access.is_read = True
