"""A package as a C library over the driver API."""

from __future__ import annotations

import ast
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kbuild.base.terms import Term, node_of
from kbuild.build.toolchain.cpp import c_string
from kbuild.deliver.pack.c_functions import CFunction, c_functions, c_type
from kbuild.deliver.pack.contents import Contents
from kbuild.deliver.pack.render import fill
from kbuild.deliver.printers.c import CPrinter, CStepPrinter
from kbuild.hardware.target import TARGET_NAMES
from kbuild.plan.lock.rule import COST, WHEN, Choice
from kbuild.plan.planner.recipe_planner import recipe_planner
from kbuild.plan.planner.steps import Assign
from kbuild.recipe.expr.syntax import free_names
from kbuild.runtime.arithmetic import explain
from kbuild.runtime.card import TEGRA_ARCHES
from kbuild.runtime.choice import SCHEDULE_REACH
from kbuild.runtime.driver_version import too_old_parts
from kbuild.runtime.dtypes import DTYPES, DType, dtype_name
from kbuild.runtime.strides import passed_stride_name


class _Word(NamedTuple):
    """An entry of `kb_words`, in arithmetic.c."""

    text: str
    dtype: int
    dtype_bytes: int


def _as_uint64(data: bytes) -> str:
    """Spell bytes as 64-bit words, which are aligned and quick to compile. A zero ends PTX."""
    words = struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))
    text = " ".join([f"{word:#x}," for (word,) in words])
    return "\n".join(re.findall(r"0x.{0,1997},", text))  # `textwrap` is much slower.


def _comment(text: str) -> str:
    """Blank out whatever could end a C comment, or continue it."""
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", " ", text)


def _float_format(dtype: DType) -> str:
    fields = (dtype.size, dtype.precision, dtype.has_infinity, not dtype.struct_code)
    return f"(kb_float_format){{{', '.join(str(int(field)) for field in fields)}}}"


_FILTERS: dict[str, object] = {
    "string": c_string,
    "as_uint64": _as_uint64,
    "comment": _comment,
    "float_format": _float_format,
}


def _scalar_checks(c: CPrinter, function: CFunction) -> Iterator[str]:
    """Yield a call that checks each scalar whose C type holds more than its dtype does."""
    config = c.planner.config
    for name, arg in config.recipe.scalars.items():
        dtype, position = config.dtype(arg), function.positions[name]
        parameter = function.parameters[position]
        if name in config.recipe.dimensions or parameter.type == c_type(dtype):
            continue
        if dtype.name == "u64" and not parameter.is_float:
            continue  # an int64_t carries its bits
        names = f"{c_string(name)}, {c_string(dtype.name)}"
        value = f"call->values[{position}].{parameter.member}"
        if dtype.kind == "float":
            yield f"kb_check_float({names}, {_float_format(dtype)}, {value})"
        else:
            check = "kb_check_whole" if parameter.is_float else "kb_check_integer"
            least, most = (c.literal(min(limit, 2**63 - 1)) for limit in dtype.limits)
            yield f"{check}({names}, {least}, {most}, {value})"


def _inputs(function: CFunction) -> dict[str, str]:
    """Return the C expression for each value that the planner starts from."""
    inputs = {}
    for position, parameter in enumerate(function.parameters):
        name, value = parameter.name, f"call->values[{position}].{parameter.member}"
        if not parameter.is_buffer:
            inputs[name] = value
            continue
        inputs[f"{name}.alignment"] = f"kb_alignment({value})"
        if name in function.optional_buffers:
            number = function.optional_buffers.index(name)
            inputs[function.recipe.buffers[name].given_name] = (
                f"kb_is_given(call, {value}, {number})"
            )
        for axis in function.strided_axes.get(name, ()):
            inputs[passed_stride_name(name, axis)] = "KB_DENSE"  # until the strides are read
    for name in (*TARGET_NAMES, "target.arch"):
        inputs[name] = f"call->card.{name.removeprefix('target.')}"
    return inputs


def _stride_reads(c: CStepPrinter, function: CFunction) -> Iterator[str]:
    """Yield the lines that read each buffer's strides into the planner's inputs.

    That takes the buffer's shape, and must precede the planner's checks, which may test a stride.
    So the few assignments that the shape needs are made here too, ahead of their turn.
    """
    recipe, buffers = c.config.recipe, c.recipe_planner.buffers
    assignments = {step.name: step for step in c.steps if isinstance(step, Assign)}
    stride_owners = {
        passed_stride_name(name, axis): name
        for name, axes in recipe.strided_axes.items()
        for axis in axes
    }
    numbers = {parameter.name: number for number, parameter in enumerate(function.buffers)}
    assigned, read = set(), set()

    def prepare(node: ast.expr) -> Iterator[str]:
        for variable in sorted(free_names(node)):
            if variable in stride_owners:  # one buffer's size may be another's stride
                yield from read_strides(stride_owners[variable])
            elif variable in assignments and variable not in assigned:
                assigned.add(variable)
                yield from prepare(assignments[variable].expr.tree)
                yield c.assignment(assignments[variable])

    def read_strides(name: str) -> Iterator[str]:
        shape = buffers[name].shape
        if name in read or not shape:
            return
        read.add(name)
        for size in shape:
            yield from prepare(node_of(size))
        sizes = ", ".join(map(c.formula, shape))
        passed = (passed_stride_name(name, axis) for axis in range(len(shape)))
        inputs = ", ".join(
            f"&{c.identifier(each)}" if each in c.inputs else "NULL" for each in passed
        )
        yield (
            f"if ({c.formula(buffers[name].is_given)}) KB_TRY(kb_read_strides(&failure,"
            f" {c_string(name)}, {len(shape)}, (const int64_t[]){{{sizes}}},"
            f" call->strides[{numbers[name]}], (int64_t* const[]){{{inputs}}}));"
        )

    for name in numbers:
        yield from read_strides(name)


class _PrintedCost(NamedTuple):
    """The parts of the function that gives the cost of one choice of a rule."""

    label: str
    declarations: list[str]
    stride_reads: list[str]
    body: list[str]
    when: str
    cost: str


def _printed_cost(choice: Choice, function: CFunction, words: dict[str, int]) -> _PrintedCost:
    # Reading strides takes the buffers' shapes, so the printer must know the planner's steps too.
    planner = recipe_planner(choice.config)
    c = CStepPrinter(planner, [*planner.writer.steps, *choice.steps], words)
    body = c.body(choice.steps)
    strided_axes = choice.config.recipe.strided_axes.items()
    strides = {passed_stride_name(name, axis) for name, axes in strided_axes for axis in axes}
    stride_reads = []
    if function.has_strided_pair and strides & c.used:
        stride_reads = list(_stride_reads(c, function))
    when, cost = (c.formula(Term.variable(name)) for name in (WHEN, COST))
    declarations = [
        f"KB_UNUSED {c.type_of(name)} {c.identifier(name)} = {value};"
        for name, value in _inputs(function).items()
        if name in c.used
    ]
    declarations += c.declarations(only_used=True)
    return _PrintedCost(choice.config.label, declarations, stride_reads, body, when, cost)


def _word_table(words: Mapping[str, int]) -> list[_Word]:
    table = []
    for text in words:
        dtype = DTYPES.get(dtype_name(text))
        table.append(_Word(text, words[dtype.name], dtype.size) if dtype else _Word(text, 0, 0))
    return table


def library_files(contents: Contents) -> dict[str, bytes]:
    functions = {function.recipe.name: function for function in c_functions(contents)}
    words = {text: index for index, text in enumerate(("", *DTYPES))}
    planners = []
    for number, planner in enumerate(contents.planners):
        config = planner.config
        function = functions[config.recipe.name]
        printer = CPrinter(planner, words)
        source = fill(
            "planner.c.j2",
            _FILTERS,
            c=printer,
            number=number,
            image=contents.image_of(config),
            inputs=_inputs(function),
            scalar_checks=_scalar_checks(printer, function),
            stride_reads=list(_stride_reads(printer, function))
            if function.has_strided_pair
            else [],
            positions=function.positions,
            scalars={name: config.dtype(arg) for name, arg in config.recipe.scalars.items()},
        )
        planners.append(source.decode())
    for number, (rule, positions) in enumerate(contents.rules):
        costs = [_printed_cost(c, functions[c.config.recipe.name], words) for c in rule.choices]
        source = fill("rule.c.j2", _FILTERS, number=number, choices=costs, planners=positions)
        planners.append(source.decode())
    values = {
        "package": contents,
        "functions": list(functions.values()),
        "planners": planners,
        "words": _word_table(words),
        "failures": {
            "overflow": explain(OverflowError())[0],
            "division": explain(ZeroDivisionError())[0],
            "integers": explain(TypeError())[0],
        },
        "too_old_parts": too_old_parts,
        "schedule_reach": SCHEDULE_REACH,
        "tegra_arches": TEGRA_ARCHES,
        "limits": [name.removeprefix("target.") for name in TARGET_NAMES],
    }
    files = {
        f"{contents.name}.h": "header.h.j2",
        f"{contents.name}.c": "source.c.j2",
        "CMakeLists.txt": "CMakeLists.txt.j2",
    }
    return {file: fill(template, _FILTERS, **values) for file, template in files.items()}
