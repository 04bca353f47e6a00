"""Translate a PTX module's kernels to C++, with one block of statements for each instruction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import PtxError
from kbuild.build.ptx.syntax import (
    TYPE_BITS,
    Function,
    Instruction,
    Label,
    Name,
    PtxModule,
    Variable,
)
from kbuild.device.emulator import taint, wide_offsets
from kbuild.device.emulator.address_map import AddressMap, lay_out
from kbuild.device.emulator.handlers import (
    arithmetic,
    async_copies,
    control,
    memory,
    sync,
    tensor_cores,
)
from kbuild.device.emulator.operands import FunctionScope, MemoryWrite, Op, Unsupported, bits_type
from kbuild.device.emulator.shared_variables import variable_numbers
from kbuild.plan.artifact import Place

_HANDLERS: dict[str, Callable[[Op], str]] = {
    name: handler
    for module in (arithmetic, async_copies, control, memory, sync, tensor_cores)
    for name, handler in module.HANDLERS.items()
}
_MAX_GRANULE = 16
# A kernel with this many lines of C++ is built apart, and so only if it is launched. The shorter
# ones are built together, since starting the compiler would cost more than they do.
_LONG_KERNEL = 600
# An unoptimised frame is estimated in units of 16 bytes, one for each variable and for most
# instructions. Those of a whole warp also keep a record of their operands there.
_FRAME_UNITS = {
    **dict.fromkeys(("shfl", "vote", "match", "redux", "elect"), 4),
    **dict.fromkeys(tensor_cores.HANDLERS, 32),
}
_MOST_UNOPTIMISED = 12_000


class Tracking(Enum):
    """What a translation follows beside each register. Its sites and basic blocks stay the same."""

    NOTHING = auto()
    UNDEFINED_VALUES = auto()
    WIDE_OFFSETS = auto()


@dataclass(frozen=True)
class TranslatedKernel:
    """What a launch needs to know about a kernel."""

    symbol: str  # Its name in the translated library.
    parameter_offsets: tuple[int, ...]
    parameter_bytes: int
    shared_arrays: tuple[str, ...]
    # The size of its smallest write to each kind of memory. Races are tracked in units of that.
    global_granule: int
    shared_granule: int
    has_atomics: bool  # If so, its results may depend on the order in which its blocks run.
    has_f64: bool
    instructions: int  # with those of the functions that it calls


@dataclass
class Translation:
    address_map: AddressMap
    tracking: Tracking
    common_source: str = ""  # the declarations and the device functions
    kernel_sources: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, TranslatedKernel] = field(default_factory=dict)
    # The instructions that call the machine. It refers to one by its index here: its site.
    sites: list[Instruction] = field(default_factory=list)
    # For each basic block, how many of its instructions come from each place in the source.
    basic_blocks: list[Counter[Place]] = field(default_factory=list)
    basic_block_functions: list[str] = field(default_factory=list)
    # The guarded instructions, each with the name of its function.
    guarded: list[tuple[str, Instruction]] = field(default_factory=list)

    @property
    def source(self) -> str:
        return self.common_source + "".join(self.kernel_sources.values())

    def source_with(self, kernel: str) -> str:
        """Return the C++ of the library that holds `kernel`."""
        sources = self.kernel_sources
        short = [name for name, text in sources.items() if text.count("\n") < _LONG_KERNEL]
        names = short if kernel in short else [kernel]
        return self.common_source + "".join(sources[name] for name in names)


def translate(
    module: PtxModule, kernels: Sequence[str], tracking: Tracking = Tracking.NOTHING
) -> Translation:
    for name in kernels:
        if name not in module.functions or module.functions[name].body is None:
            raise PtxError(f"the PTX does not define the kernel `{name}`")
    translation = Translation(AddressMap.of(module, kernels), tracking)
    functions = translation.address_map.functions
    symbols = {name: control.function_symbol(index) for index, name in enumerate(functions)}

    lines = ['#include "instructions.hpp"']
    if tracking == Tracking.UNDEFINED_VALUES:
        lines.insert(0, '#include "taint.hpp"')
    table = []  # An indirect call looks its target up here.
    for name, function in functions.items():
        if function.body is None or function.is_kernel:
            table.append("nullptr")
        else:
            table.append(symbols[name])
            lines.append(f"static void {symbols[name]}(Thread&, u8* const*);")
    # Modules that differ only in their later kernels then share the earlier ones' libraries.
    while table and table[-1] == "nullptr":
        table.pop()
    table.append("nullptr")  # C++ does not allow an empty array.
    lines.append(f"static constexpr DeviceFunction functions[] = {{{', '.join(table)}}};")

    writes: dict[str, list[MemoryWrite]] = {}
    for name, function in functions.items():
        if function.body is not None:
            translator = _FunctionTranslator(function, translation)
            definition = translator.definition(symbols[name])
            if function.is_kernel:
                translation.kernel_sources[name] = "\n".join(definition) + "\n"
            else:
                lines += definition
            writes[name] = translator.memory_writes
    translation.common_source = "\n".join(lines) + "\n"

    for name in kernels:
        reached = set(reachable(module, [name]))
        own_writes = [write for callee in reached for write in writes.get(callee, ())]
        offsets, size = lay_out(functions[name].parameters)
        arrays = translation.address_map.shared
        opcodes = [
            instruction.opcode
            for callee in reached & functions.keys()
            for instruction in functions[callee].instructions()
        ]
        translation.kernels[name] = TranslatedKernel(
            symbol=symbols[name],
            parameter_offsets=tuple(offsets.values()),
            parameter_bytes=size,
            shared_arrays=tuple(array for array in arrays if array.partition("/")[0] in reached),
            global_granule=_granule(own_writes, "global"),
            shared_granule=_granule(own_writes, "shared"),
            has_atomics=any(
                opcode.startswith(("atom", "red.")) and ".shared" not in opcode
                for opcode in opcodes
            ),
            has_f64=any(".f64" in opcode for opcode in opcodes),
            instructions=len(opcodes),
        )
    return translation


def _granule(writes: Iterable[MemoryWrite], space: str) -> int:
    """Return the size of the smallest write that may go to `space`, as a generic one may."""
    sizes = [write.size for write in writes if not write.space or write.space.startswith(space)]
    return max(1, min([_MAX_GRANULE, *sizes]))


class _FunctionTranslator:
    def __init__(self, function: Function, translation: Translation) -> None:
        self.memory_writes: list[MemoryWrite] = []
        self._function = function
        self._translation = translation
        self._tracking = translation.tracking
        self._body = function.body or []
        self._instructions = function.instructions()
        self._scope = FunctionScope(
            function,
            translation.address_map,
            cas_expectations=memory.find_cas_expectations(self._instructions),
            has_fence=any(
                instruction.opcode.startswith(("fence", "membar"))
                for instruction in self._instructions
            ),
        )

    def definition(self, symbol: str) -> Iterator[str]:
        """Yield the lines of the C++ function."""
        declarations = self._declare_registers()
        if self._function.is_kernel:
            attribute = "KB_UNOPTIMISED " if self._may_be_unoptimised() else ""
            yield f'extern "C" {attribute}void {symbol}(Thread& t) {{'
        else:
            yield f"static void {symbol}(Thread& t, u8* const* slots) {{"
        self._name_labels()
        yield from declarations
        if self._tracking == Tracking.UNDEFINED_VALUES:
            yield taint.declaration(self._scope)
        elif self._tracking == Tracking.WIDE_OFFSETS:
            yield from wide_offsets.declarations(self._scope)
        yield from self._declare_parameters()
        yield from self._declare_frame()
        yield from self._statements()
        yield ";}"

    def _may_be_unoptimised(self) -> bool:
        """An unoptimised function has a large frame, and that must fit a fiber's stack."""
        names = (instruction.name for instruction in self._instructions)
        size = self._scope.variable_count + sum(_FRAME_UNITS.get(name, 1) for name in names)
        return size < _MOST_UNOPTIMISED

    def _name_labels(self) -> None:
        labels = [statement for statement in self._body if isinstance(statement, Label)]
        self._scope.labels = {label.name: f"label{i}" for i, label in enumerate(labels)}
        for instruction in self._instructions:
            if instruction.opcode == ".branchtargets" and instruction.operands:
                table, *targets = instruction.operands
                if isinstance(table, Name):
                    self._scope.branch_tables[table.text] = targets

    def _declare_registers(self) -> list[str]:
        registers = self._function.registers
        numbers = variable_numbers(self._function)
        self._scope.variable_count = len(set(numbers.values()))
        declarations = {}
        for name, number in numbers.items():
            if registers[name] in TYPE_BITS:
                self._scope.registers[name] = f"r{number}"
                declarations[number] = f"{bits_type(registers[name])} r{number} = 0;"
        return ["bool carry = false;", *declarations.values()]

    def _declare_parameters(self) -> Iterator[str]:
        """Give a slot to each of its own parameters, and to those of the calls that it makes."""
        function, scope = self._function, self._scope
        for i, variable in enumerate(self._variables_in("param")):
            scope.slots[variable.name] = f"slot{i}"
            yield f"alignas(16) u8 slot{i}[{max(variable.size, 1)}];"
        if function.is_kernel:
            offsets, _ = lay_out(function.parameters)
            for name, offset in offsets.items():
                scope.slots[name] = f"t.params + {offset}"
                scope.addresses[name] = f"(param_base + {offset})"
        else:
            for i, parameter in enumerate((*function.results, *function.parameters)):
                scope.slots[parameter.name] = f"slots[{i}]"

    def _declare_frame(self) -> Iterator[str]:
        """Reserve local memory. A called function always does, to have its stack depth checked."""
        copied = self._parameters_with_addresses()
        variables = [*self._variables_in("local"), *copied]
        if self._function.is_kernel and not variables:
            return
        sites, scope = self._translation.sites, self._scope
        site = len(sites)
        place = self._instructions[0].place if self._instructions else ()
        sites.append(Instruction("call", (), None, place))
        offsets, size = lay_out(variables)
        alignment = max([16, *(variable.alignment for variable in variables)])
        yield f"const StackFrame frame(t, {site}, {size}, {alignment});"
        for name, offset in offsets.items():
            scope.addresses[name] = f"(frame.base + {offset})"
        for parameter in copied:
            target = f"local_base + {scope.addresses[parameter.name]} + i"
            source = f"{scope.slots[parameter.name]} + i"
            store = f"kb_store(t, {site}, {target}, {source}, 1, weak);"
            yield f"for (u32 i = 0; i < {parameter.size}; ++i) {store}"

    def _variables_in(self, space: str) -> list[Variable]:
        return [each for each in self._function.variables.values() if each.space == space]

    def _parameters_with_addresses(self) -> list[Variable]:
        """Return a called function's parameters whose address is taken. PTX makes them local."""
        if self._function.is_kernel:
            return []
        moved = {
            operand.text
            for instruction in self._instructions
            if instruction.opcode.startswith("mov")
            for operand in instruction.operands or ()
            if isinstance(operand, Name)
        }
        return [parameter for parameter in self._function.parameters if parameter.name in moved]

    def _statements(self) -> Iterator[str]:
        basic_blocks = self._translation.basic_blocks
        starts_basic_block = True
        for statement in self._body:
            if isinstance(statement, Label):
                self._scope.labels_above.add(statement.name)
                starts_basic_block = True
                yield f"{self._scope.labels[statement.name]}:;"
            elif statement.opcode != ".branchtargets":
                if starts_basic_block:
                    yield f"++t.basic_block_hits[{len(basic_blocks)}];"
                    basic_blocks.append(Counter())
                    self._translation.basic_block_functions.append(self._function.name)
                basic_blocks[-1][statement.place] += 1
                starts_basic_block = control.ends_basic_block(statement)
                yield self._statement(statement)

    def _statement(self, instruction: Instruction) -> str:
        """Translate one instruction. An unsupported one is an error only if a thread reaches it."""
        sites = self._translation.sites
        site = len(sites)
        condition = ""
        try:
            if instruction.guard:
                condition = self._condition(instruction, instruction.guard)
                if self._tracking == Tracking.UNDEFINED_VALUES:
                    condition = taint.check_guard(self._scope, instruction.guard, site) + condition
            op = Op(instruction, self._scope, site)
            code = _run_handler(op)
            if self._tracking == Tracking.UNDEFINED_VALUES:
                code = taint.track(instruction, op, site, code)
            elif self._tracking == Tracking.WIDE_OFFSETS:
                code = wide_offsets.track(instruction, op, site, code)
        except Unsupported:
            sites.append(instruction)
            return f"{condition}{{kb_unsupported(t, {site});}}"
        if op.uses_site or instruction.guard:
            sites.append(instruction)
        if op.memory_write:
            self.memory_writes.append(op.memory_write)
        return f"{condition}{{{code}}}"

    def _condition(self, instruction: Instruction, guard: Name) -> str:
        """Return the `if` of a guarded instruction, which also records the way that it goes."""
        if guard.text not in self._scope.registers:
            raise Unsupported
        register = self._scope.registers[guard.text]
        holds = f"!{register}" if guard.negated else f"bool({register})"
        guarded = self._translation.guarded
        guarded.append((self._function.name, instruction))
        return f"t.branch_ways[{2 * (len(guarded) - 1)} + {holds}] = 1; if ({holds}) "


def _run_handler(op: Op) -> str:
    if op.name not in _HANDLERS or (op.name in arithmetic.HANDLERS and not op.types):
        raise Unsupported
    code = _HANDLERS[op.name](op)
    if op.modifiers:
        raise Unsupported
    return code
