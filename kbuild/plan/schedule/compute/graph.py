"""The values that formulas compute, as a graph in which equal values are the same object.

A value varies along some axes, each of which is known by the text of its size. These are its kinds:

    op            operands                  detail
    "constant"                              the number
    "scalar"                                a planning expression, which is a kernel's argument
    "index"                                 the axis
    "load"        a position on each axis   the buffer's name
    "at"          a value and a position    the axis
    "reduce"      a value                   how it is reduced, and over which axes
    "round_to"    a value                   the dtype's name

Every other op works element by element, and has a row in `operations.py`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kbuild.recipe.expr import Kind, kind_of
from kbuild.runtime.dtypes import DType

Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    operands: tuple[Node, ...]
    detail: Any
    kind: Kind
    axes: frozenset[str]

    def __add__(self, other: Node | Number) -> Node:
        return arithmetic("add", self, other)

    def __sub__(self, other: Node | Number) -> Node:
        return arithmetic("subtract", self, other)

    def __mul__(self, other: Node | Number) -> Node:
        return arithmetic("multiply", self, other)

    def __truediv__(self, other: Node | Number) -> Node:
        return arithmetic("divide", as_kind(self, "float"), other)

    def __neg__(self) -> Node:
        if self.op == "constant":
            return constant(-self.detail)
        if self.op == "negate":
            return self.operands[0]
        return arithmetic("negate", self)

    def equals(self, number: Number) -> bool:
        return self.op == "constant" and bool(self.detail == number)

    @property
    def how(self) -> str:
        """How a reduction joins its elements. It is empty for any other value."""
        return str(self.detail[0]) if self.op == "reduce" else ""

    @property
    def over(self) -> tuple[str, ...]:
        """The axes of a reduction."""
        return tuple(self.detail[1])


_NODES: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()


def _node(op: str, operands: Sequence[Node], kind: Kind, detail: object = None) -> Node:
    key = op, tuple(operands), repr(detail), kind
    if known := _NODES.get(key):
        return known
    axes = frozenset[str]().union(*(operand.axes for operand in operands))
    if op == "index":
        axes = frozenset([str(detail)])
    elif op == "at":
        axes = operands[0].axes - {detail} | operands[1].axes
    elif isinstance(detail, tuple):
        axes -= set(detail[1])
    return _NODES.setdefault(key, Node(op, tuple(operands), detail, kind, axes))


def constant(number: Node | Number) -> Node:
    if isinstance(number, Node):
        return number
    return _node("constant", (), kind_of(number), number)


def scalar(expression: str, kind: Kind) -> Node:
    return _node("scalar", (), kind, expression)


def size(*axes: str) -> Node:
    """Return the number of elements along these axes."""
    count = constant(1)
    for axis in axes:
        count *= constant(int(axis)) if axis.isdigit() else scalar(axis, "int")
    return count


def index(axis: str) -> Node:
    return _node("index", (), "int", axis)


def load(buffer: str, kind: Kind, axes: Iterable[str]) -> Node:
    return _node("load", [index(axis) for axis in axes], kind, buffer)


def at(value: Node, axis: str, position: Node) -> Node:
    return _node("at", (value, position), value.kind, axis)


def outside_value(kind: Kind) -> Node:
    """Return what `at` gives beyond the ends of an axis."""
    return constant(math.nan) if kind == "float" else as_kind(constant(0), kind)


def is_inside(position: Node, axis: str) -> Node:
    if position.op == "modulo" and position.operands[1] is size(axis):
        return constant(True)
    return logical("and", compare(">=", position, 0), compare("<", position, size(axis)))


def broadcast(value: Node, axis: str) -> Node:
    """Return the same value, as one that counts as varying along `axis`."""
    return value if axis in value.axes else where(compare(">=", index(axis), 0), value, value)


def reduce(how: str, value: Node, over: Iterable[str]) -> Node:
    over = tuple(over)
    if how == "mean" and value.kind != "float":  # The sum of integers is exact.
        return reduce("sum", value, over) / size(*over)
    is_float = how not in ("sum", "min", "max", "argmin", "argmax")
    value = as_kind(value, "float" if is_float else _widest(value))
    return _node("reduce", [value], "int" if "arg" in how else value.kind, (how, over))


def round_to(value: Node, dtype: DType) -> Node:
    if dtype.kind == "bool":
        return as_kind(value, "bool")
    value = as_kind(value, "float" if dtype.kind == "float" else _widest(value))
    return _node("round_to", [value], dtype.kind, dtype.name)


def as_kind(value: Node, kind: Kind) -> Node:
    if value.kind == kind:
        return value
    if value.op == "constant":
        return constant({"bool": bool, "int": int, "float": float}[kind](value.detail))
    if kind == "bool":
        return compare("!=", value, 0)
    return _node(f"to_{kind}", [value], kind)


def _widest(*values: Node) -> Kind:
    return "float" if any(value.kind == "float" for value in values) else "int"


def _alike(values: Iterable[Node | Number]) -> list[Node]:
    nodes = [constant(value) for value in values]
    return [as_kind(node, _widest(*nodes)) for node in nodes]


def arithmetic(op: str, *values: Node | Number) -> Node:
    """Return an operation whose result is a float if any operand is, and else an integer."""
    operands = _alike(values)
    first, last = operands[0], operands[-1]
    if op in ("multiply", "divide", "power") and last.equals(1):
        return first
    if op == "multiply" and first.equals(1):
        return last
    if op == "power" and last.equals(2):
        return first * first
    return _node(op, operands, first.kind)


def function(name: str, value: Node) -> Node:
    """Return a function of one float."""
    return _node(name, [as_kind(value, "float")], "bool" if name.startswith("is") else "float")


def compare(sign: str, left: Node | Number, right: Node | Number) -> Node:
    return _node(sign, _alike((left, right)), "bool")


def logical(op: str, *values: Node) -> Node:
    return _node(op, [as_kind(value, "bool") for value in values], "bool")


def where(test: Node, then: Node | Number, otherwise: Node | Number) -> Node:
    branches = [constant(then), constant(otherwise)]
    if any(branch.kind != "bool" for branch in branches):
        branches = _alike(branches)
    if test.equals(True):
        return branches[0]
    return _node("where", [as_kind(test, "bool"), *branches], branches[0].kind)


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    return _node(node.op, operands, node.kind, node.detail)


Change = Callable[[Node], Node]
Stops = Callable[[Node], bool]


def never(node: Node) -> bool:
    return False


def walk(roots: Iterable[Node], stops: Stops = never) -> list[Node]:
    """Return `roots` and all that they need, each after its operands.

    The operands of a node at which it `stops` are left out.
    """
    order: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if node in order:
            continue
        if is_ready or stops(node):
            order[node] = None
        else:
            pending.append((node, True))
            pending += ((operand, False) for operand in reversed(node.operands))
    return list(order)


def rewrite(
    roots: Collection[Node],
    change: Change,
    names: dict[Node, str],
    stops: Stops = never,
) -> list[Node]:
    """Return `roots` with `change` applied to each value, after it has been to its operands.

    Where it `stops`, the value keeps its operands. A new value takes the name of the old one.
    """
    new: dict[Node, Node] = {}
    for node in walk(roots, stops):
        operands = node.operands if stops(node) else [new[each] for each in node.operands]
        new[node] = change(with_operands(node, operands))
        if node in names:
            names.setdefault(new[node], names[node])
    return [new[root] for root in roots]
