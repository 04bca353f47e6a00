"""Shapes of formula that have a better schedule, or a simpler derivative, than their parts."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.graph import Node


def _centred(value: Node, how: str, over: tuple[str, ...]) -> Node | None:
    """Return `v`, if `value` is `v` less its own maximum or mean over these axes."""
    if value.op == "subtract" and value.operands[1] is graph.reduce(how, value.operands[0], over):
        return value.operands[0]
    return None


def _exponent_summed(node: Node) -> Node | None:
    """Return `v`, if `node` is `sum(exp(v - max(v)))`."""
    if node.how == "sum" and node.operands[0].op == "exp":
        return _centred(node.operands[0].operands[0], "max", node.over)
    return None


def softmax_operand(node: Node) -> Node | None:
    """Return `v`, if `node` is `e / sum(e)` for `e = exp(v - max(v))`."""
    if node.op == "divide" and node.operands[1].operands == node.operands[:1]:
        return _exponent_summed(node.operands[1])
    return None


def online_form(node: Node) -> Node:
    """Replace a sum that waits for a maximum or a mean with one that needs no pass before it."""
    if exponent := _exponent_summed(node):
        return graph.reduce("sum_of_exponentials", exponent, node.over)
    if node.how in ("sum", "mean") and node.operands[0].op == "multiply":
        left, right = node.operands[0].operands
        if left is right and (value := _centred(left, "mean", node.over)):
            squares = graph.reduce("squared_deviations", value, node.over)
            return squares if node.how == "sum" else squares / graph.size(*node.over)
    return node


def is_variance(node: Node) -> bool:
    """Return whether `node` is the online form of a mean of squared deviations."""
    if node.op != "divide" or node.operands[0].how != "squared_deviations":
        return False
    squares, divisor = node.operands
    return divisor is graph.as_kind(graph.size(*squares.over), "float")


class Shift(NamedTuple):
    """The position `index(axis) + offset`, which `wraps` around at the end of its own axis."""

    axis: str
    offset: Node
    wraps: Node | None = None

    def is_reversible(self, onto: str) -> bool:
        return not self.wraps or self.axis == onto

    def reversed(self, position: Node) -> Node:
        """Return the index that has this position."""
        origin = position
        if self.offset.op == "negate":
            origin += self.offset.operands[0]
        elif not self.offset.equals(0):
            origin -= self.offset
        return graph.arithmetic("modulo", origin, self.wraps) if self.wraps else origin


def as_shift(position: Node, size: Node) -> Shift | None:
    """Recognise a position on an axis of `size` that goes up by one along some other axis."""
    if position.op == "modulo" and position.operands[1] is size:
        inner = _as_sum(position.operands[0])
        return inner and inner._replace(wraps=size)
    return _as_sum(position)


def _as_sum(position: Node) -> Shift | None:
    if position.op == "index":
        return Shift(position.detail, graph.constant(0))
    if position.op not in ("add", "subtract"):
        return None
    left, right = position.operands
    choices = [(left, right), (right, left)] if position.op == "add" else [(left, -right)]
    for moving, offset in choices:
        inner = _as_sum(moving)
        if inner and inner.axis not in offset.axes:
            return Shift(inner.axis, offset if inner.offset.equals(0) else inner.offset + offset)
    return None


def rises_by_one(position: Node, axis: str) -> bool:
    """Return whether a position goes up by one along `axis`, except where it wraps around."""
    if position is graph.index(axis):
        return True
    if position.op not in ("add", "subtract", "modulo"):
        return False
    left, right = position.operands
    if position.op == "add" and axis not in left.axes:
        left, right = right, left
    return axis not in right.axes and rises_by_one(left, axis)
