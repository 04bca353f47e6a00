"""Differentiate formulas in reverse. The gradients are formulas too, for the same engine."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.base.errors import RecipeError
from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import Formulas, axes_of, show_axes
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.operations import OPERATIONS
from kbuild.plan.schedule.compute.patterns import as_shift, softmax_operand
from kbuild.recipe.scope import Scope
from kbuild.runtime.signature import GRADIENT


class _Term(NamedTuple):
    """A part of a gradient, which is zero where its guard is false.

    The guard is applied last, so that a branch which is not taken passes on no NaN.
    """

    value: Node
    guard: Node | None = None

    def guarded(self) -> Node:
        return graph.where(self.guard, self.value, 0.0) if self.guard else self.value

    def only_if(self, test: Node) -> _Term:
        if test.equals(True):
            return self
        return _Term(self.value, graph.logical("and", self.guard, test) if self.guard else test)


@dataclass(frozen=True)
class Gradients:
    formulas: Formulas  # It stores `grad_NAME` for each input, which is zero for an integer.
    missing: dict[str, str]  # the inputs that get none, with the reasons


def differentiate(forward: Formulas, scope: Scope) -> Gradients:
    """`scope` is of the forward's recipe."""
    buffers = scope.recipe.buffers
    backprop = _Backpropagation(forward, [axes_of(arg) for arg in buffers.values()])
    for name, value in forward.stores.items():
        if scope.dtype(buffers[name]).kind == "float":
            axes = axes_of(buffers[name])
            backprop.send(_Term(graph.load(GRADIENT + name, "float", axes)), frozenset(axes), value)
    found = backprop.run()
    stores = {
        GRADIENT + name: found.get(name, graph.constant(0))
        for name, arg in buffers.items()
        if arg.is_input and name not in backprop.missing
    }
    backward = Formulas(stores, forward.real, dict(forward.names), dict(forward.places))
    _read_saved_outputs(backward, forward, scope)
    return Gradients(backward, backprop.missing)


def _read_saved_outputs(backward: Formulas, forward: Formulas, scope: Scope) -> None:
    """Read the statistics that the forward stores in full precision, and its `inout` buffers.

    Any other value is computed again, which takes no more bytes than the gradients need anyway.
    """
    buffers = scope.recipe.buffers
    saved: dict[Node, Node] = {}
    for name, value in forward.stores.items():
        arg, dtype = buffers[name], scope.dtype(buffers[name])
        needed = graph.walk([value])
        is_statistic = any(each.op == "reduce" and value.axes <= each.axes for each in needed)
        is_exact = dtype.precision >= forward.real.precision and not arg.is_optional
        is_whole = value.kind == dtype.kind == "float" and value.axes == set(axes_of(arg))
        if is_whole and value.op != "load" and (arg.is_input or (is_statistic and is_exact)):
            saved[value] = graph.load(name, "float", axes_of(arg))
    for node in graph.walk(backward.stores.values(), saved.__contains__):
        if node.op == "load" and node.detail in forward.stores:
            message = f"the gradient needs the value that `{node.detail}` has before the call"
            hint = "make it an input, and store the result in an `out` buffer"
            raise RecipeError(message, buffers[node.detail].where, hint)
    values = graph.rewrite(
        backward.stores.values(), lambda node: saved.get(node, node), {}, saved.__contains__
    )
    backward.stores = dict(zip(backward.stores, values, strict=True))


class _Backpropagation:
    def __init__(self, forward: Formulas, shapes: Sequence[Sequence[str]]) -> None:
        self._nodes = graph.walk(forward.stores.values())
        self._shapes = shapes
        self._terms: dict[Node, list[_Term]] = defaultdict(list)
        self._needs_gradient: set[Node] = set()  # the floats that depend on a float input
        for node in self._nodes:
            has_input = node.op == "load" or not self._needs_gradient.isdisjoint(node.operands)
            if node.kind == "float" and has_input:
                self._needs_gradient.add(node)
        self.missing: dict[str, str] = {}

    def send(self, term: _Term, axes: frozenset[str], to: Node) -> None:
        """Add `term`, which spans `axes`, to the gradient of `to`. Sum over the axes `to` lacks."""
        if to not in self._needs_gradient:
            return
        widest = max(self._shapes, key=lambda shape: len(axes.intersection(shape)))
        ordered = dict.fromkeys((*widest, *sorted(axes)))
        if over := [axis for axis in ordered if axis in axes - to.axes]:
            if term.guard and not term.guard.axes.isdisjoint(over):
                term = _Term(term.guarded())
            term = _Term(_total(term.value, over), term.guard)
        if not term.value.equals(0):
            self._terms[to].append(term)

    def run(self) -> dict[str, Node]:
        """Return the gradient of each input that the outputs depend on."""
        found = {}
        for node in reversed(self._nodes):
            terms = self._terms.get(node)
            if not terms:
                continue
            if len({term.guard for term in terms}) > 1:
                terms = [_Term(term.guarded()) for term in terms]
            values = (term.value for term in terms)
            gradient = _Term(functools.reduce(_plus, values), terms[0].guard)
            if node.op == "load":
                found[node.detail] = gradient.guarded()
            elif node.op == "at":
                self._through_gather(node, gradient)
            elif node.op == "reduce":
                self._through_reduction(node, gradient)
            else:
                self._through_operation(node, gradient)
        return found

    def _through_operation(self, node: Node, gradient: _Term) -> None:
        g, guard = gradient
        if node.op == "where":
            test, then, otherwise = node.operands
            self.send(gradient.only_if(test), node.axes, then)
            self.send(gradient.only_if(graph.logical("not", test)), node.axes, otherwise)
        elif node.op == "round_to":
            self.send(gradient, node.axes, node.operands[0])
        elif logits := softmax_operand(node):  # The maximum that it subtracts cancels.
            g = gradient.guarded()
            self.send(
                _Term(node * (g - _total(g * node, node.operands[1].over))), node.axes, logits
            )
        elif derivative := OPERATIONS[node.op].derivative:
            parts = derivative(g, node, *node.operands)
            if node.op == "multiply" and node.operands[0] is node.operands[1]:
                parts = (g * 2 * node.operands[0], None)
            for operand, part in zip(node.operands, parts, strict=True):
                if part:
                    self.send(_Term(part, guard), node.axes, operand)

    def _through_reduction(self, node: Node, gradient: _Term) -> None:
        (operand,) = node.operands
        g, guard = gradient
        if node.how == "mean":
            gradient = _Term(g / graph.size(*node.over), guard)
        elif node.how == "logsumexp":
            gradient = _Term(g * graph.function("exp", operand - node), guard)
        elif node.how in ("min", "max"):
            # A position stays right even if another stage rounds the value in another way.
            own = graph.index(node.over[0])
            for axis in node.over[1:]:
                own = own * graph.size(axis) + graph.index(axis)
            first = graph.reduce(f"arg{node.how}", operand, node.over)
            gradient = gradient.only_if(graph.compare("==", own, first))
        self.send(gradient, operand.axes, operand)

    def _through_gather(self, node: Node, gradient: _Term) -> None:
        """A scatter would need atomics, so each element of the source finds its own gradient."""
        source, position = node.operands
        axis = node.detail
        axes = node.axes | {axis}
        shift = as_shift(position, graph.size(axis))
        if shift and shift.axis not in source.axes - {axis} and shift.is_reversible(axis):
            origin = shift.reversed(graph.index(axis))
            term = _Term(graph.at(gradient.guarded(), shift.axis, origin))
            inside = graph.is_inside(origin, shift.axis)
            self.send(term.only_if(inside), node.axes - {shift.axis} | {axis}, source)
        elif axis not in position.axes and any(axes <= set(shape) for shape in self._shapes):
            is_picked = graph.compare("==", graph.index(axis), position)
            self.send(gradient.only_if(is_picked), axes, source)
        else:
            reason = (
                f"`at` may read an element of it at any place on {show_axes(position.axes)},"
                " so its gradient is a scatter"
            )
            for each in graph.walk([source]):
                if each.op == "load" and each.kind == "float":
                    self.missing.setdefault(each.detail, reason)


def _plus(left: Node, right: Node) -> Node:
    if left.equals(0) or right.equals(0):
        return right if left.equals(0) else left
    return left - right.operands[0] if right.op == "negate" else left + right


def _depth(node: Node) -> int:
    """Return how many reductions must follow one another to give this value."""
    depths: dict[Node, int] = {}
    for each in graph.walk([node]):
        below = max((depths[operand] for operand in each.operands), default=0)
        depths[each] = below + (each.op == "reduce")
    return depths[node]


def _total(value: Node, over: Collection[str]) -> Node:
    """Return a sum, in the form that waits for the fewest other sums."""
    absent = [axis for axis in over if axis not in value.axes]
    over = [axis for axis in over if axis in value.axes]
    total = _sum_along(value, over) if over else value
    return total if total.equals(0) else total * graph.size(*absent)


def _sum_along(value: Node, over: Sequence[str]) -> Node:
    plain = graph.reduce("sum", value, over)
    if not value.operands:
        return plain
    left, right = value.operands[0], value.operands[-1]
    if value.op == "subtract" and right is graph.reduce("mean", left, over):
        return graph.constant(0.0)
    if value.op == "negate":
        return -_total(left, over)
    if value.op in ("multiply", "divide"):
        if value.op == "multiply" and left.axes.isdisjoint(over):
            left, right = right, left
        if right.axes.isdisjoint(over):
            inner = _total(left, over)
            return inner if inner.equals(0) else graph.arithmetic(value.op, inner, right)
    if value.op in ("add", "subtract"):
        second = _total(right, over)
        apart = _plus(_total(left, over), second if value.op == "add" else -second)
        if _depth(apart) < _depth(plain):
            return apart
    return plain
