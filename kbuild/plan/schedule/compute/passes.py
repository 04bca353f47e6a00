"""What one stage does in each of its passes over a row, and how it reaches each buffer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.patterns import rises_by_one
from kbuild.plan.schedule.compute.stages import Program, Stage, is_plain
from kbuild.runtime.arithmetic import prev_pow2
from kbuild.runtime.dtypes import DTYPES, DType
from kbuild.runtime.rounding import round_up

_VECTOR_BYTES = 16
_MOST_VECTOR_ELEMENTS = 8
_CHEAP_OPS = ("load", "constant", "scalar", "add", "subtract", "multiply", "abs", "to_float")
_HELD_REGISTERS = 32  # for a thread's inputs


@dataclass(frozen=True)
class Reducer:
    """A partial result. Several reductions of one value may share it."""

    op: str  # its class in C++
    value: Node
    over: tuple[str, ...]
    ctype: str  # of the value, as it is accumulated
    value_bytes: int

    @property
    def state_bytes(self) -> int:
        numbers = {"SquaredDeviations": 3, "Exponentials": 2, "IndexedExtremum": 2}
        return numbers.get(self.op.partition("<")[0], 1) * self.value_bytes


class Passes:
    def __init__(self, stage: Stage, program: Program) -> None:
        self.stage = stage
        self.program = program
        self.domain = stage.domain
        reductions = [node for node in stage.nodes if node.op == "reduce"]
        self.reducer_of = {node: self._reducer(node, reductions) for node in reductions}
        reducers = list(dict.fromkeys(self.reducer_of.values()))
        self.column_reducers = [each for each in reducers if each.over == self.domain.down != ()]
        self.row_reducers = [each for each in reducers if each not in self.column_reducers]

        # A value's level is how many merges along the row it waits for.
        self.level: dict[Node, int] = {}
        for node in stage.nodes:
            below = max((self.level[operand] for operand in node.operands), default=0)
            self.level[node] = below + (self.reducer_of.get(node) in self.row_reducers)
        self.merges = max((self.level[each.value] + 1 for each in self.row_reducers), default=0)

        self.element_stores: dict[str, Node] = {}
        self.row_stores: dict[str, Node] = {}
        self.column_stores: dict[str, Node] = {}
        for name, value in stage.stores.items():
            axes = program.buffers[name].axes
            if set(axes).isdisjoint(self.domain.cols):
                self.row_stores[name] = value
            elif self.domain.is_whole(axes):
                self.element_stores[name] = value
            else:
                self.column_stores[name] = value
        last = [*self.element_stores.values(), *(each.value for each in self.column_reducers)]
        self.count = max([self.merges, *(self.level[value] + 1 for value in last)])

    def _reducer(self, node: Node, reductions: Iterable[Node]) -> Reducer:
        (value,) = node.operands
        hows = {
            each.how for each in reductions if (each.operands, each.over) == ((value,), node.over)
        }
        extreme = node.how.removeprefix("arg")
        ctype, value_bytes = (
            ("Real", self.program.real.size) if value.kind == "float" else ("Int", 8)
        )
        if ctype == "Int" and value.op == "load" and extreme in ("min", "max"):
            _, greatest = self.program.buffers[value.detail].dtype.limits
            if greatest < 2**31:
                ctype, value_bytes = "int", 4
        exponentials = {"logsumexp", "sum_of_exponentials"}
        if node.how in exponentials or (node.how == "max" and hows & exponentials):
            op = "Exponentials<Real>"
        elif extreme in ("min", "max"):
            indexed = "Indexed" if f"arg{extreme}" in hows else ""
            op = f"{indexed}Extremum<{ctype}, {str(extreme == 'max').lower()}>"
        else:
            op = "SquaredDeviations<Real>" if node.how == "squared_deviations" else f"Sum<{ctype}>"
        return Reducer(op, value, node.over, ctype, value_bytes)

    @property
    def finds_positions(self) -> bool:
        return any(each.op.startswith("Indexed") for each in self.row_reducers)

    @property
    def only_reduces_rows(self) -> bool:
        is_along_rows = not self.domain.down and not self.domain.is_transposed
        return self.count == self.merges == 1 and is_along_rows and not self.element_stores

    @property
    def is_elementwise(self) -> bool:
        """Whether it stores whole rows, and reduces nothing."""
        return bool(self.domain.rows and self.element_stores and not self.reducer_of)

    @property
    def has_tiny_rows(self) -> bool:
        """Whether it needs the kernel for rows of under eight elements.

        That kernel's stores along a row would not be coalesced. A mere sum or extreme of one input
        is quick enough without it.
        """
        if self.domain.is_transposed:
            return True
        if self.domain.down or self.element_stores or not self.domain.rows or not self.merges:
            return False
        return len(self.domain.cols) == 1 and not self.is_mere_reduction

    @property
    def is_mere_reduction(self) -> bool:
        """Whether all that it does along a row is one sum or extreme of one input."""
        if not self.only_reduces_rows or len(self.row_reducers) > 1:
            return False
        (reducer,) = self.row_reducers
        return reducer.value.op == "load" and reducer.state_bytes == reducer.value_bytes

    @property
    def merges_rows_slowly(self) -> bool:
        """Whether merging its lanes is much of its work, so that few should share a row."""
        return sum(each.state_bytes for each in self.row_reducers) >= 12

    @property
    def may_use_32_bits(self) -> bool:
        """Whether some of its kernels need their strides to fit in 32 bits."""
        return self.is_elementwise or self.has_tiny_rows

    @property
    def is_light(self) -> bool:
        """Whether its first pass computes so little that its inputs may take more registers."""
        nodes = self.nodes_in(0)
        return len(nodes) <= 4 and all(node.op in _CHEAP_OPS for node in nodes)

    @property
    def is_light_reduction(self) -> bool:
        """Whether it only reduces its rows, and computes little for each element."""
        return self.only_reduces_rows and self.is_light

    def stores_in(self, number: int) -> dict[str, Node]:
        """A buffer that the stage also reads is stored last, since a pass may load it again."""
        return {
            name: value
            for name, value in self.element_stores.items()
            if number == (self.count - 1 if name in self.stage.loaded else self.level[value])
        }

    def reducers_in(self, number: int) -> list[Reducer]:
        reducers = (*self.row_reducers, *self.column_reducers)
        return [each for each in reducers if self.level[each.value] == number]

    def nodes_in(self, number: int) -> list[Node]:
        """Return what a pass computes for each element, and the row's values that it uses."""
        roots = [*self.stores_in(number).values(), *(r.value for r in self.reducers_in(number))]
        return graph.walk(roots, lambda node: node.op == "load" or not self.has_columns(node))

    def has_columns(self, node: Node) -> bool:
        return not node.axes.isdisjoint(self.domain.cols)

    # ---- Loads

    @cached_property
    def element_loads(self) -> list[Node]:
        roots = [node for number in range(self.count) for node in self.nodes_in(number)]
        nodes = graph.walk(roots, lambda node: not self.has_columns(node))
        return [node for node in nodes if node.op == "load" and self.has_columns(node)]

    def is_vector(self, load: Node) -> bool:
        """Return whether a load takes the stage's own columns, which lie next to one another.

        In a transposed stage, they lie a stride apart.
        """
        buffer = self.program.buffers[load.detail]
        if self.domain.is_transposed:
            return is_plain(load, buffer)
        return is_plain(load, buffer) and buffer.axes[-len(self.domain.cols) :] == self.domain.cols

    def is_run(self, load: Node) -> bool:
        """Return whether it takes other neighbouring elements, as with `at(x, d=index(d) + 1)`."""
        *leading, last = load.operands
        if (
            self.is_vector(load)
            or self.domain.is_transposed
            or len(self.domain.cols) != 1
            or any(map(self.has_columns, leading))
        ):
            return False
        needs_no_loads = all(n.op != "load" or not self.has_columns(n) for n in graph.walk([last]))
        return needs_no_loads and rises_by_one(last, self.domain.cols[0])

    @cached_property
    def vector_inputs(self) -> list[str]:
        return [load.detail for load in self.element_loads if self.is_vector(load)]

    @cached_property
    def scalar_inputs(self) -> dict[str, Node]:
        """These inputs have one element for the whole row, which is loaded with its vectors."""
        reducers = (*self.row_reducers, *self.column_reducers)
        stores = self.element_stores | self.row_stores
        nodes = graph.walk([*stores.values(), *(each.value for each in reducers)])
        return {
            node.detail: node
            for node in nodes
            if node.op == "load"
            and is_plain(node, self.program.buffers[node.detail])
            and not self.has_columns(node)
            and node.detail not in self.stage.stores
        }

    def is_shared(self, name: str) -> bool:
        """Return whether several rows read the same elements of an input."""
        return not set(self.domain.rows) <= set(self.program.buffers[name].axes)

    @cached_property
    def held_inputs(self) -> list[str]:
        """With several passes, what every row shares, such as a weight, is kept apart."""
        if self.count == 1 and not self.domain.down and not self.domain.is_transposed:
            return self.vector_inputs
        buffers, rows = self.program.buffers, set(self.domain.rows)
        return [n for n in self.vector_inputs if not rows or rows.intersection(buffers[n].axes)]

    @property
    def shared_inputs(self) -> list[str]:
        """These are the vector inputs that are not held. Every row reads the same elements."""
        return [name for name in self.vector_inputs if name not in self.held_inputs]

    @property
    def vector_buffers(self) -> list[str]:
        """The outputs come first, since an unaligned store costs more than an unaligned load."""
        buffers = self.program.buffers
        by_size = sorted(self.vector_inputs, key=lambda name: -len(buffers[name].axes))
        names = dict.fromkeys((*self.element_stores, *by_size))
        return sorted(names, key=lambda name: buffers[name].is_optional)

    @property
    def own_buffers(self) -> list[str]:
        """These are the vector buffers in which each row has its own elements."""
        return [name for name in self.vector_buffers if not self.is_shared(name)]

    @cached_property
    def width(self) -> int:
        """The elements in a vector."""
        runs = [load.detail for load in self.element_loads if self.is_run(load)]
        sizes = [self.program.buffers[name].dtype.size for name in (*self.vector_buffers, *runs)]
        return min(_MOST_VECTOR_ELEMENTS, _VECTOR_BYTES // max(sizes, default=4))

    @property
    def has_small_elements(self) -> bool:
        """Whether some of a row's own elements are so small that two fit in a register."""
        return any(self.program.buffers[name].dtype.size < 4 for name in self.own_buffers)

    @property
    def has_pairs(self) -> bool:
        return self.width >= 4 and self.has_small_elements

    @cached_property
    def held_registers(self) -> int:
        """The registers that one vector of each held input takes."""
        sizes = (self.program.buffers[name].dtype.size for name in self.held_inputs)
        return sum(round_up(self.width * size, 4) // 4 for size in sizes)

    def registers_for_one(self, names: Iterable[str]) -> int:
        """Return the registers that one element of each of these buffers takes, if none share."""
        return sum(max(1, self.program.buffers[name].dtype.size // 4) for name in names)

    def vectors_within(
        self, most: int, registers: int = _HELD_REGISTERS, more_for_each: int = 0
    ) -> int:
        """Return how many vectors of each input a thread takes at a time."""
        fitting = registers // max(1, self.held_registers + more_for_each)
        return min(most, prev_pow2(max(1, fitting)))

    @property
    def state_words(self) -> int:
        """The room that each of a row's partial results has in scratch."""
        alignment = max((each.value_bytes for each in self.row_reducers), default=4)
        largest = max((each.state_bytes for each in self.row_reducers), default=4)
        return round_up(largest, alignment) // 4

    @property
    def column_bytes(self) -> int:
        """The size of the C++ struct that holds a column's partial results."""
        end = 0
        for each in self.column_reducers:
            end = round_up(end, each.value_bytes) + each.state_bytes
        return round_up(end, max(each.value_bytes for each in self.column_reducers))

    @property
    def partial_bytes(self) -> int:
        """The size of one partial result in scratch."""
        return self.column_bytes if self.domain.down else 4 * self.state_words

    @property
    def partial_dtype(self) -> DType:
        """A partial result is one element of the scratch, if there is a dtype of its size."""
        return DTYPES["u64" if self.partial_bytes == 8 else "u32"]

    def contiguous_axes(self, name: str) -> tuple[str, ...]:
        """Return the last axes of a buffer that this stage needs to be dense."""
        if self.domain.is_transposed:
            return ()
        if name in self.vector_buffers:
            return self.domain.cols
        is_run = any(load.detail == name and self.is_run(load) for load in self.element_loads)
        return self.program.buffers[name].axes[-1:] if is_run else ()
