"""Write a `[reduction]` as a computation of the engine.

The axes before, along and after `over` form three groups, and the engine sees each group as one
axis. An input's last group is contiguous, and each group before it has a stride. A reduction of
rows has one result for each row, and those have a stride too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from kbuild.base.errors import RecipeError
from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import FormulaReader, Formulas
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.lowering import Computation
from kbuild.plan.schedule.compute.stages import Buffer
from kbuild.plan.schedule.reduction.problem import PresentAxes, Problem, significant_axes
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import Arg
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.strides import stride_name

if TYPE_CHECKING:
    from kbuild.plan.schedule.reduction.schedule import Reduction

# Each is also the let that has the group's size.
AXES = OUTER, LENGTH, INNER = "reduction.outer", "reduction.length", "reduction.inner"


def write_computation(reduction: Reduction, scope: Scope) -> Computation:
    problem = Problem(reduction, scope)
    strides = {arg.name: _result_strides(problem, arg) for arg in problem.outputs}
    for arg in problem.late_inputs:
        strides.setdefault(arg.name, _dense_result_strides(problem))
    strides |= {arg.name: _input_strides(problem, arg, axes) for arg, axes in problem.inputs}
    buffers = {
        name: Buffer(tuple(own), scope.dtype(scope.recipe.buffers[name]))
        for name, own in strides.items()
    }
    formulas = _formulas(reduction, problem, buffers, scope)
    listed = {name: list(own.values()) for name, own in strides.items()}
    return Computation(formulas, buffers, listed, is_exact=True)


def _axes(problem: Problem) -> list[str]:
    """Return the groups that the reduction has."""
    outer, _, inner = problem.groups
    present = (significant_axes(outer), True, inner)
    return [axis for axis, is_present in zip(AXES, present, strict=True) if is_present]


def _input_strides(problem: Problem, arg: Arg, present: PresentAxes) -> dict[str, str]:
    """Return the stride of each group that an input has. It is that of the group's last axis."""
    positions = significant_axes(arg.shape or ())
    strides = {}
    count = 0
    for axis, group, is_present in zip(AXES, problem.groups, present, strict=True):
        if is_present and axis in _axes(problem):
            count += len(significant_axes(group))
            is_strided = count < len(positions) and significant_axes(group)
            strides[axis] = stride_name(arg.name, positions[count - 1]) if is_strided else "1"
    return strides


def _dense_result_strides(problem: Problem) -> dict[str, str]:
    strides = {OUTER: INNER if problem.groups.inner else "1", INNER: "1"}
    return {axis: stride for axis, stride in strides.items() if axis in _axes(problem)}


def _result_strides(problem: Problem, arg: Arg) -> dict[str, str]:
    positions = significant_axes(arg.shape or ())
    if problem.groups.inner or not positions or arg.clear:  # `zero` clears a buffer in one piece.
        return _dense_result_strides(problem)
    return {OUTER: stride_name(arg.name, positions[-1])}


def _formulas(
    reduction: Reduction, problem: Problem, buffers: Mapping[str, Buffer], scope: Scope
) -> Formulas:
    dtypes = [buffers[arg.name].dtype for arg, _ in problem.inputs]
    if problem.value:
        dtypes.append(buffers[problem.value.name].dtype)
    formulas = Formulas({}, DTYPES["f64" if DTYPES["f64"] in dtypes else "f32"])
    loads = {name: graph.load(name, each.dtype.kind, each.axes) for name, each in buffers.items()}

    def read(expr: Expr, values: Mapping[str, Node]) -> Node:
        return FormulaReader(expr, scope, values, (), formulas).read(expr.tree)

    element = read(problem.before, loads)
    for axis in _axes(problem):
        element = graph.broadcast(element, axis)
    op = reduction.op.text.removeprefix("arg")
    if problem.index:
        position = formulas.stores[problem.index.name] = graph.reduce(f"arg{op}", element, [LENGTH])
        formulas.places[position] = reduction.over[0].where
    if problem.value:
        result = graph.reduce(op, element, [LENGTH])
        formulas.places[result] = reduction.over[0].where
        name = problem.value.name
        formulas.stores[name] = read(problem.after, {**loads, "value": result})
        if formulas.stores[name].kind == "float" and buffers[name].dtype.kind != "float":
            message = f"the result is a float, and `{name}` is {buffers[name].dtype}"
            raise RecipeError(message, reduction.outputs[0].where, f"declare `{name}` as f32")
    return formulas
