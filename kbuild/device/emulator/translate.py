"""A module's kernels as C++ over the runtime: a statement for each instruction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.parser import PtxError
from kbuild.build.ptx.syntax import TYPE_BITS, Function, Instruction, Label, Module, Name, Variable
from kbuild.device.emulator import arithmetic, background, collective, control, memory
from kbuild.device.emulator.layout import Layout, pack
from kbuild.device.emulator.operands import Op, Symbols, Unsupported, storage
from kbuild.plan.artifact import Place

_HANDLERS = {
    name: handler
    for module in (arithmetic, memory, background, collective, control)
    for name, handler in module.HANDLERS.items()
}
_WIDEST_GRANULE = 16


@dataclass(frozen=True)
class Entry:
    """What a launch needs to know about a kernel."""

    symbol: str  # in the translated library
    parameter_offsets: tuple[int, ...]
    parameter_bytes: int
    shared: tuple[str, ...]  # the arrays that it uses
    global_granule: int  # the size of its smallest write
    shared_granule: int


@dataclass
class Translation:
    layout: Layout
    source: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    sites: list[Instruction] = field(default_factory=list)  # those that call the runtime
    runs: list[Counter[Place]] = field(
        default_factory=list
    )  # of instructions with no branch between


def translate(module: Module, kernels: Sequence[str]) -> Translation:
    for name in kernels:
        if name not in module.functions or module.functions[name].body is None:
            raise PtxError(f"the PTX does not define the kernel `{name}`")
    result = Translation(Layout.of(module, kernels))
    functions = result.layout.functions
    numbers = {name: number for number, name in enumerate(functions)}
    defined = {name: f for name, f in functions.items() if f.body is not None}
    helpers = [
        f"function{n}" if name in defined and not defined[name].is_kernel else "nullptr"
        for name, n in numbers.items()
    ]
    lines = ['#include "collective.hpp"']
    lines += [
        f"static void {helper}(Thread&, u8* const*);" for helper in helpers if helper != "nullptr"
    ]
    lines.append(f"static constexpr Function functions[] = {{{', '.join([*helpers, 'nullptr'])}}};")
    writes: dict[str, list[tuple[str, int]]] = {name: [] for name in functions}
    for name, function in defined.items():
        head = (
            'extern "C" void function{}(Thread& t) {{'
            if function.is_kernel
            else "static void function{}(Thread& t, u8* const* slots) {{"
        )
        lines += [head.format(numbers[name]), *_body(function, result, writes[name]), ";}"]
    result.source = "\n".join(lines) + "\n"

    for name in kernels:
        reached = set(reachable(module, [name]))
        stores = [store for other in reached & writes.keys() for store in writes[other]]
        offsets, size = pack(functions[name].parameters)
        granules = (
            min(
                [
                    _WIDEST_GRANULE,
                    *(max(size, 1) for used, size in stores if used.startswith(space) or not used),
                ]
            )
            for space in ("global", "shared")
        )
        arrays = tuple(
            array for array in result.layout.shared if array.partition("/")[0] in reached
        )
        result.entries[name] = Entry(
            f"function{numbers[name]}", tuple(offsets.values()), size, arrays, *granules
        )
    return result


def _site(result: Translation, instruction: Instruction) -> int:
    result.sites.append(instruction)
    return len(result.sites) - 1


def _declare(function: Function, symbols: Symbols, result: Translation) -> Iterator[str]:
    """Name everything that the function has in `symbols`, and declare it."""
    instructions = [s for s in function.body or () if isinstance(s, Instruction)]
    symbols.guesses = memory.first_guesses(instructions)
    symbols.has_fence = any(s.opcode.startswith(("fence", "membar")) for s in instructions)
    yield "bool carry = false;"
    for number, (name, kind) in enumerate(function.registers.items()):
        if kind in TYPE_BITS:
            symbols.registers[name] = f"r{number}"
            yield f"{storage(kind)} r{number} = 0;"
    labels = (s.name for s in function.body or () if isinstance(s, Label))
    symbols.labels = {name: f"label{number}" for number, name in enumerate(labels)}
    for listing in (s.operands for s in instructions if s.opcode == ".branchtargets"):
        if listing and isinstance(listing[0], Name):
            symbols.targets[listing[0].text] = listing[1:]
    for number, variable in enumerate(v for v in function.variables.values() if v.space == "param"):
        symbols.slots[variable.name] = f"slot{number}"
        yield f"alignas(16) u8 slot{number}[{max(variable.size, 1)}];"

    addressed: list[Variable] = []  # a function's parameters whose address is taken
    if function.is_kernel:
        for name, offset in pack(function.parameters)[0].items():
            symbols.slots[name], symbols.offsets[name] = (
                f"t.params + {offset}",
                f"(param_base + {offset})",
            )
    else:
        moved = {
            o.text
            for s in instructions
            if s.opcode.startswith("mov")
            for o in s.operands or ()
            if isinstance(o, Name)
        }
        addressed = [parameter for parameter in function.parameters if parameter.name in moved]
        for number, parameter in enumerate((*function.results, *function.parameters)):
            symbols.slots[parameter.name] = f"slots[{number}]"
    frame = [*(v for v in function.variables.values() if v.space == "local"), *addressed]
    if frame or not function.is_kernel:
        offsets, size = pack(frame)
        site = _site(
            result, Instruction("call", (), None, instructions[0].place if instructions else ())
        )
        yield f"const Frame frame(t, {site}, {size}, {max([16, *(v.alignment for v in frame)])});"
        symbols.offsets |= {name: f"(frame.base + {offset})" for name, offset in offsets.items()}
        for parameter in addressed:
            target = f"local_base + {symbols.offsets[parameter.name]} + i"
            yield (
                f"for (u32 i = 0; i < {parameter.size}; ++i) kb_store(t, {site}, {target},"
                f" {symbols.slots[parameter.name]} + i, 1, weak);"
            )


def _body(function: Function, result: Translation, writes: list[tuple[str, int]]) -> Iterator[str]:
    symbols = Symbols(function, result.layout)
    yield from _declare(function, symbols, result)
    starts_run = True
    for statement in function.body or ():
        if isinstance(statement, Label):
            symbols.passed.add(statement.name)
            starts_run = True
            yield f"{symbols.labels[statement.name]}:;"
        elif statement.opcode != ".branchtargets":
            if starts_run:
                yield f"++t.hits[{len(result.runs)}];"
                result.runs.append(Counter())
            result.runs[-1][statement.place] += 1
            starts_run = statement.opcode.partition(".")[0] in control.ENDS_A_RUN
            yield _statement(statement, symbols, result, writes)


def _statement(
    instruction: Instruction, symbols: Symbols, result: Translation, writes: list[tuple[str, int]]
) -> str:
    site, guard = len(result.sites), ""
    try:
        if instruction.guard:
            if instruction.guard.text not in symbols.registers:
                raise Unsupported
            guard = (
                f"if ({'!' * instruction.guard.negated}{symbols.registers[instruction.guard.text]})"
                " "
            )
        op = Op(instruction, symbols, site)
        if op.name not in _HANDLERS or not (op.types or op.name not in arithmetic.HANDLERS):
            raise Unsupported
        code = _HANDLERS[op.name](op)
        if op.modifiers:
            raise Unsupported
        writes += [op.written] if op.written else []
    except Unsupported:
        code = f"kb_unsupported(t, {site});"
    if f"(t, {site}" in code:
        _site(result, instruction)
    return f"{guard}{{{code}}}"
