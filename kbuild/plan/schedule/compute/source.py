"""Write a stage as the C++ that `kbuild/compute.cu.j2` puts into its struct."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.cpp_names import Namer
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.operations import (
    COMPARISON,
    CONDITIONAL,
    OPERATIONS,
    PRODUCT,
    SUM,
    Text,
    number_text,
    spell,
)
from kbuild.plan.schedule.compute.passes import Passes, Reducer
from kbuild.plan.schedule.compute.patterns import as_shift, is_variance
from kbuild.runtime.dtypes import DTYPES, DType

_TYPES = {"float": "Real", "int": "Int", "bool": "bool"}
_LONGEST_TEXT = 60  # A longer part of an expression gets a variable of its own.
_PASS_START = "walk.pass([&](auto span, const auto& held, const auto& shared) {"
_STEPS = ("floor", "ceil", "rint", "floor_divide", "modulo")

Strides = Mapping[str, Sequence[str]]  # each buffer's, as planning expressions


class Member(NamedTuple):
    """One of a kernel's arguments."""

    type: str
    name: str
    value: str  # a planning expression


def _indented(lines: Sequence[str]) -> list[str]:
    return [line if line.startswith("#") or not line else f"  {line}" for line in lines]


def _constant(node: Node) -> Text:
    number = node.detail
    if node.kind == "bool":
        return Text(str(number).lower())
    if node.kind == "int":
        return Text(f"Int({number})" if number > -(2**63) else "Int(1ull << 63)")
    if math.isnan(number):
        return Text("Real(kb::not_a_number())")
    if math.isinf(number):
        return number_text(f"{'-' if number < 0 else ''}Real(kb::infinity())")
    return Text(f"Real({repr(number).removesuffix('.0') if 0 < abs(number) < 2**31 else number})")


class _Block:
    """A run of statements. `known` has the values that are in scope."""

    def __init__(self, source: StageSource, known: Mapping[Node, Text]) -> None:
        self.source = source
        self.known = dict(known)
        self.lines: list[str] = []

    def declare(self, node: Node, text: Text, hint: str = "t") -> Text:
        name = self.source.variable(node, hint)
        self.lines.append(f"const {_TYPES[node.kind]} {name} = {text.text};")
        self.known[node] = Text(name)
        return self.known[node]

    def value(self, root: Node) -> Text:
        texts = dict(self.known)
        for node in graph.walk([root], self.known.__contains__):
            if node in texts:
                continue
            texts[node] = text = self.source.spelled(node, [texts[each] for each in node.operands])
            if node.op == "load":
                texts[node] = self.declare(node, text, f"{node.detail}_value")
            elif node.operands and (self.source.is_shared(node) or len(text.text) > _LONGEST_TEXT):
                texts[node] = self.declare(node, text)
        return texts[root]

    def keep(self, node: Node) -> None:
        """Compute a value here, for the blocks within this one."""
        text = self.value(node)
        if node.operands and node not in self.known:
            self.declare(node, text)


class StageSource:
    """The attributes that end in `lines` are the bodies of the struct's functions."""

    def __init__(
        self, passes: Passes, strides: Strides, scalars: Mapping[str, DType], is_exact: bool
    ) -> None:
        self.passes = passes
        self._buffers = passes.program.buffers
        self._strides = strides
        self._scalars = scalars
        self._is_exact = is_exact
        self._namer = Namer()
        self._members: dict[str, Member] = {}
        self.used_strides: list[str] = []  # as planning expressions
        self._uses = Counter(operand for node in passes.stage.nodes for operand in node.operands)
        self._exact = set(passes.stage.nodes if is_exact else self._before_steps())
        used = passes.stage.loaded | passes.stage.stores.keys()
        for name in (name for name in self._buffers if name in used):
            qualifier = "" if name in passes.stage.stores else "const "
            self._member(f"{qualifier}{self._buffers[name].dtype.ctype}*", name, name)
        self._indices = {axis: self._namer.name(f"{axis}_index") for axis in passes.domain.rows}
        self.reducers = {each: self._reducer_name(each) for each in passes.reducer_of.values()}

        self.row_members = [("Int", name) for name in self._indices.values()]
        self.row_members += [self._members[name][:2] for name in passes.vector_buffers]
        self._column_strides = {name: self._column_stride(name) for name in passes.vector_buffers}
        self.row_lines = self._row_lines()
        self.scalar_loads = [self._scalar_load(name) for name in passes.scalar_inputs]
        self.row_after_lines = self._row_after_lines() if passes.domain.down else []
        self.run_lines = self._run_lines()
        self.prefetch_lines = [] if passes.domain.down else self._prefetch_lines()
        self.finish_lines = self._finish_lines() if passes.domain.down else []
        self.members = list(self._members.values())

    # ---- Names

    def _member(self, ctype: str, hint: str, value: str) -> str:
        if value not in self._members:
            self._members[value] = Member(ctype, self._namer.name(hint), value)
        return self._members[value].name

    def pointer(self, buffer: str) -> str:
        return self._members[buffer].name

    def variable(self, node: Node, hint: str) -> str:
        name = self.passes.program.names.get(node, hint)
        return self._namer.name(f"{name}_value" if name in self._buffers else name, node)

    def is_shared(self, node: Node) -> bool:
        is_cast = node.op in ("to_float", "to_int")
        return node in self.passes.program.names or (self._uses[node] > 1 and not is_cast)

    def _reducer_name(self, reducer: Reducer) -> str:
        word = re.sub(r"(?<=.)([A-Z])", r"_\1", reducer.op.partition("<")[0]).lower()
        return self._namer.name(word, reducer)

    def _before_steps(self) -> list[Node]:
        """Return what is compared or made whole, where an exact tie must go the right way."""
        stores = self.passes.stage.stores
        roots = [v for name, v in stores.items() if self._buffers[name].dtype.kind != "float"]
        roots += [n for n in self.passes.stage.nodes if n.kind != "float" or n.op in _STEPS]
        return graph.walk(roots)

    # ---- Values

    def spelled(self, node: Node, operands: list[Text]) -> Text:
        if node.op == "constant":
            return _constant(node)
        if node.op == "scalar":
            ctype = self._scalars[node.detail].ctype if node.detail in self._scalars else ""
            wanted = _TYPES[node.kind]
            name = self._member(ctype or wanted, node.detail, node.detail)
            is_wide = ctype in ("", "bool", "long long", self.passes.program.real.ctype)
            return Text(name if is_wide else f"{wanted}({name})")
        if node.op == "load":
            return self._single_load(node, operands)
        if node.op == "round_to":
            rounded = f"kb::round_to<{DTYPES[node.detail].ctype}>({operands[0].text})"
            is_narrow = node.kind == "float" and DTYPES[node.detail].size < 4
            return Text(f"{_TYPES[node.kind]}({f'float({rounded})' if is_narrow else rounded})")
        if node.op == "exp" and not self._is_exact:
            return Text(f"kb::quick_exp({operands[0].text})")
        if is_variance(node):
            return Text(self._average(operands[0].text, operands[1].text))
        if node.op == "divide" and self.passes.has_columns(node) and not self._is_exact:
            arguments = f"({operands[0].text}, {operands[1].text})"
            if node not in self._exact:
                return Text(f"kb::quick_divide{arguments}")
            if not self.passes.has_columns(node.operands[1]):
                return Text(f"kb::divide_by_shared{arguments}")
        if node.op == "modulo" and node.kind == "int" and node.operands[1].op != "constant":
            return Text(f"kb::wrap({operands[0].text}, {operands[1].text})")
        operation = OPERATIONS[node.op]
        if operation.precedence == COMPARISON:
            operands = self._as_places(node, operands)
        return spell(operation.cpp, operation.precedence, operands)

    def _average(self, total: str, count: str) -> str:
        return f"{total} / {count}" if self._is_exact else f"kb::divide_by_count({total}, {count})"

    def _as_places(self, node: Node, operands: list[Text]) -> list[Text]:
        """Compare a span's columns with a number that is the same for all of them in 32 bits."""
        varying = [self.passes.has_columns(operand) for operand in node.operands]
        if sorted(varying) != [False, True] or operands[varying.index(True)].text != "span.col(i)":
            return operands
        return [
            Text("span.place(i)" if is_column else f"span.place_of({operand.text})")
            for is_column, operand in zip(varying, operands, strict=True)
        ]

    def _size(self, *axes: str) -> Text:
        if len(axes) < 2:
            return _Block(self, {}).value(graph.size(*axes))
        return Text(self._member("Int", "_".join(axes), " * ".join(f"({axis})" for axis in axes)))

    def _stride(self, buffer: str, number: int) -> Text:
        stride = self._strides[buffer][number]
        if stride not in self.used_strides:
            self.used_strides.append(stride)
        return Text(self._member("Int", f"{buffer}_stride{number}", stride))

    def _offset(self, buffer: str, positions: Sequence[Text | None]) -> str:
        """Return ` + ...` for the positions on a buffer's first axes. None stands for 0."""
        terms = []
        for number, (position, stride) in enumerate(
            zip(positions, self._strides[buffer], strict=False)
        ):
            if position is None:
                continue
            if stride != "1":
                position = spell("{} * {}", PRODUCT, [position, self._stride(buffer, number)])
            terms.append(
                f" + ({position.text})" if position.precedence >= SUM else f" + {position.text}"
            )
        return "".join(terms)

    def _tests(self, load: Node, positions: Sequence[Text]) -> list[str]:
        """Return what must hold for the buffer to have these positions on its first axes."""
        buffer = self._buffers[load.detail]
        tests = [self.pointer(load.detail)] if buffer.is_optional else []
        for axis, operand, position in zip(buffer.axes, load.operands, positions, strict=False):
            if operand is not graph.index(axis):
                tests.append(f"kb::is_inside({position.text}, {self._size(axis).text})")
        return tests

    def _single_load(self, load: Node, positions: Sequence[Text]) -> Text:
        address = self.pointer(load.detail) + self._offset(load.detail, positions)
        text = f"{_TYPES[load.kind]}(kb::load({address}))"
        tests = self._tests(load, positions)
        if not tests:
            return Text(text)
        is_absent = tests == [self.pointer(load.detail)]
        otherwise = "0" if is_absent else _constant(graph.outside_value(load.kind)).text
        return Text(f"{' && '.join(tests)} ? {text} : {otherwise}", CONDITIONAL)

    def _positions(self, number: str, axes: Sequence[str]) -> dict[Node, Text]:
        """Return the index on each of some axes, given the position on them as one."""
        found = {}
        for position, axis in enumerate(axes):
            text = Text(number, SUM if " " in number else 0)
            if later := axes[position + 1 :]:
                text = spell("{} / {}", PRODUCT, [text, self._size(*later)])
            if position:
                text = spell("{} % {}", PRODUCT, [text, self._size(axis)])
            found[graph.index(axis)] = text
        return found

    def _results(self, block: _Block, reducers: Sequence[Reducer], owner: str) -> None:
        for node, reducer in self.passes.reducer_of.items():
            if reducer not in reducers:
                continue
            name = owner + self.reducers[reducer]
            if node.how in ("min", "max", "argmin", "argmax"):
                text = f"{name}.{'position' if 'arg' in node.how else 'extreme'}()"
            elif node.how == "mean":
                text = self._average(f"{name}.result()", f"Real({self._size(*node.over).text})")
            elif node.how == "sum_of_exponentials":
                text = f"{name}.sum({self._size(*node.over).text})"
            else:
                text = f"{name}.result()"
            block.declare(node, Text(text), f"{node.how}_value")

    def _store_singly(self, block: _Block, stores: Mapping[str, Node]) -> None:
        values = {name: block.value(value).text for name, value in stores.items()}
        for name, value in values.items():  # after every load, since a buffer may be `inout`
            buffer = self._buffers[name]
            offset = self._offset(name, [block.known[graph.index(axis)] for axis in buffer.axes])
            rounding = "narrow" if self._is_exact else "round_to"
            element = f"{self.pointer(name)}[{offset.removeprefix(' + ') or 0}]"
            line = f"{element} = kb::{rounding}<{buffer.dtype.ctype}>({value});"
            block.lines.append(self._if_given(name, line))

    def _if_given(self, buffer: str, line: str) -> str:
        return f"if ({self.pointer(buffer)}) {line}" if self._buffers[buffer].is_optional else line

    # ---- The functions

    def _row_lines(self) -> list[str]:
        domain = self.passes.domain
        if domain.down:
            found = self._positions("group", domain.groups) | self._positions("number", domain.down)
        else:
            found = self._positions("number", domain.rows)
        lines = ["Row row;"]
        lines += [
            f"row.{name} = {found[graph.index(axis)].text};" for axis, name in self._indices.items()
        ]
        if domain.down:
            self.row_members.append(("Int", "number"))
            lines.append("row.number = number;")
        for name in self.passes.vector_buffers:
            stride = self._column_strides[name]
            offset = "col" if stride == "1" else f"col * {stride}"
            address = f"{self._address_in_row(name)} + {offset}"
            lines.append(f"row.{self.pointer(name)} = kb::pinned({address});")
        return [*lines, "return row;"]

    def _address_in_row(self, buffer: str) -> str:
        """Return the address of a buffer's first element for `row`."""
        indices = {axis: Text(f"row.{name}") for axis, name in self._indices.items()}
        positions = [indices.get(axis) for axis in self._buffers[buffer].axes]
        return self.pointer(buffer) + self._offset(buffer, positions)

    def _column_stride(self, buffer: str) -> str:
        """Return how far apart a buffer's neighbouring columns lie."""
        if not self.passes.domain.is_transposed:
            return "1"
        number = self._buffers[buffer].axes.index(self.passes.domain.cols[0])
        return "1" if self._strides[buffer][number] == "1" else self._stride(buffer, number).text

    def _scalar_load(self, buffer: str) -> str:
        given = f", {self.pointer(buffer)}" if self._buffers[buffer].is_optional else ""
        return f"kb::load_scalar({self._address_in_row(buffer)}{given})"

    def _row_after_lines(self) -> list[str]:
        """Down a single axis, each pointer needs only an addition."""
        domain = self.passes.domain
        if len(domain.down) > 1:
            return ["return this->row(group, row.number + rows_on, col);"]
        (down,) = domain.down
        lines = ["row.number += rows_on;", f"row.{self._indices[down]} += rows_on;"]
        for name in self.passes.vector_buffers:
            leading = self._buffers[name].axes[: -len(domain.cols)]
            if down in leading:
                steps = [Text("rows_on") if axis == down else None for axis in leading]
                pointer = f"row.{self.pointer(name)}"
                lines.append(f"{pointer} = kb::pinned({pointer}{self._offset(name, steps)});")
        return [*lines, "return row;"]

    def _prefetch_lines(self) -> list[str]:
        """Prefetch the inputs that have one element for each row."""
        return [
            self._if_given(name, f"kb::prefetch_to_l2({self._address_in_row(name)});")
            for name in self.passes.scalar_inputs
            if self._buffers[name].axes and not self.passes.is_shared(name)
        ]

    def vector_load(self, buffer: str) -> str:
        passes, pointer = self.passes, self.pointer(buffer)
        given = pointer if self._buffers[buffer].is_optional else "true"
        if passes.domain.is_transposed:
            return f"span.load(row.{pointer}, {given}, {self._column_strides[buffer]})"
        if self._buffers[buffer].is_optional:
            return f"span.load(row.{pointer}, {given})"
        is_streamed = passes.only_reduces_rows and not passes.is_shared(buffer)
        return f"span.{'stream' if is_streamed else 'load'}(row.{pointer})"

    def access(self, buffer: str) -> str:
        given = (
            f"{self.pointer(buffer)} != nullptr" if self._buffers[buffer].is_optional else "true"
        )
        reads = given if buffer in self.passes.vector_inputs else "false"
        writes = given if buffer in self.passes.element_stores else "false"
        return f"kb::Access{{{reads}, {writes}}}"

    def _run_lines(self) -> list[str]:
        passes = self.passes
        indices = {graph.index(axis): Text(f"row.{name}") for axis, name in self._indices.items()}
        block = _Block(self, indices)
        for name, load in passes.scalar_inputs.items():
            text = f"{_TYPES[load.kind]}(scalars.{self.pointer(name)}[0])"
            block.declare(load, Text(text), f"{name}_value")
        # These loads start early, so that the row's last thread does not wait for them at the end.
        for node in graph.walk(passes.row_stores.values(), lambda node: node.op == "reduce"):
            if node.op != "load" or passes.level[node] or not passes.count:
                continue
            loaded = {each.detail for each in graph.walk([node]) if each.op == "load"}
            if loaded.isdisjoint(passes.stage.stores):
                block.keep(node)
        for number in range(passes.count):
            reducers = [each for each in passes.reducers_in(number) if each in passes.row_reducers]
            body = self._pass_lines(number, block)
            for each in reducers:
                slot = passes.row_reducers.index(each)
                block.lines.append(f"kb::Reducer<kb::{each.op}, {slot}> {self.reducers[each]};")
            block.lines += [_PASS_START, *_indented(body), "});"]
            if reducers:
                names = ", ".join(self.reducers[each] for each in reducers)
                block.lines += [f"if (!walk.merge({names})) return;", ""]
                self._results(block, reducers, "")
        if passes.row_stores:
            block.lines.append("if (!walk.leads()) return;")
            self._store_singly(block, passes.row_stores)
        return block.lines

    def _pass_lines(self, number: int, row: _Block) -> list[str]:
        passes = self.passes
        stores, reducers = passes.stores_in(number), passes.reducers_in(number)
        roots = [*stores.values(), *(each.value for each in reducers)]
        roots = self._with_reciprocals(roots)
        nodes = graph.walk(roots, lambda node: not passes.has_columns(node))
        for node in nodes:
            if not passes.has_columns(node):
                row.keep(node)
        before = ["constexpr int N = span.size;"]
        element = _Block(self, row.known | self._positions("span.col(i)", passes.domain.cols))
        for load in (node for node in nodes if node.op == "load" and passes.has_columns(node)):
            if source := self._vector_of(load, row, before):
                element.declare(load, Text(f"{source}[i]"), f"{load.detail}_value")
        after = []

        def items(name: str, ctype: str, value: Node) -> str:
            array = self._namer.name(f"{name}_items", (name, ctype, "items"))
            before.append(f"{ctype} {array}[N];")
            text = element.value(value).text
            element.lines.append(f"{array}[i] = {text};")
            return array

        for name, value in zip(stores, roots, strict=False):
            array = items(self.pointer(name), _TYPES[value.kind], value)
            stride = f", {self._column_strides[name]}" if passes.domain.is_transposed else ""
            store = f"span.store(row.{self.pointer(name)}, {array}{stride});"
            after.append(self._if_given(name, store))
        for reducer, value in zip(reducers, roots[len(stores) :], strict=True):
            name = self.reducers[reducer]
            if reducer in passes.column_reducers:
                text = element.value(value).text
                element.lines.append(f"span.columns[i].{name}.add({text}, row.number, span.count);")
            else:
                after.append(f"{name}.add(span, {items(name, reducer.ctype, value)});")
        loop = ["#pragma unroll", "for (int i = 0; i < N; ++i) {", *_indented(element.lines), "}"]
        return [*before, *loop, *after]

    def _with_reciprocals(self, roots: Sequence[Node]) -> list[Node]:
        """Multiply by the reciprocal of a divisor that is the same along the row."""
        has_columns = self.passes.has_columns
        nodes = graph.walk(roots, lambda node: not has_columns(node))
        new: dict[Node, Node] = {}
        for node in nodes:
            if not has_columns(node) or node in self._exact or node.op == "load":
                new[node] = node
                continue
            operands = [new[operand] for operand in node.operands]
            if node.op == "divide" and not has_columns(operands[1]):
                new[node] = operands[0] * (graph.constant(1.0) / operands[1])
            else:
                new[node] = graph.with_operands(node, operands)
            self._uses[new[node]] = self._uses[node]
            if name := self.passes.program.names.get(node):
                self.passes.program.names.setdefault(new[node], name)
        return [new[root] for root in roots]

    def _vector_of(self, load: Node, row: _Block, before: list[str]) -> str:
        """Return the array that has a load's elements, if they are neighbours, and else nothing."""
        passes, name = self.passes, load.detail
        if passes.is_vector(load):
            return f"{'held' if name in passes.held_inputs else 'shared'}.{self.pointer(name)}"
        if not passes.is_run(load):
            return ""
        array = self._namer.name(f"{name}_vector", (load, "vector"))
        before += [f"{_TYPES[load.kind]} {array}[N];", *self._gather_lines(load, row, array)]
        return array

    def _gather_lines(self, load: Node, row: _Block, array: str) -> list[str]:
        """Return the call that fills `array` with neighbouring elements of a buffer's last axis."""
        name, cols = load.detail, self.passes.domain.cols
        *leading, last = load.operands
        axis = self._buffers[name].axes[-1]
        positions = [row.value(operand) for operand in leading]
        start = self.pointer(name) + self._offset(name, positions)
        length = self._size(axis).text
        tests = self._tests(load, positions)
        shift = as_shift(last, graph.size(axis))
        if shift and shift.wraps and cols == (axis,) and shift.axis == axis and not tests:
            offset = graph.arithmetic("modulo", shift.offset, shift.wraps)
            row.keep(offset)
            return [f"span.rotate({array}, {start}, {length}, {row.value(offset).text});"]
        if tests:
            length = f"{' && '.join(tests)} ? {length} : 0"
        position = _Block(self, row.known | self._positions("col", cols))
        position.lines.append(f"return {position.value(last).text};")
        outside = _constant(graph.outside_value(load.kind)).text
        return [
            f"span.gather({array}, {start}, {length}, {outside}, {str(bool(shift)).lower()},",
            f"            [&](Int col) {{ {' '.join(position.lines)} }});",
        ]

    def _finish_lines(self) -> list[str]:
        domain = self.passes.domain
        block = _Block(
            self, self._positions("group", domain.groups) | self._positions("col", domain.cols)
        )
        self._exact.update(graph.walk(self.passes.column_stores.values()))
        self._results(block, self.passes.column_reducers, "column.")
        self._store_singly(block, self.passes.column_stores)
        return block.lines
