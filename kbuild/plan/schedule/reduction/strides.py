"""The strides that a reduction reads, as planning expressions.

The axes before, along and after `over` form three groups, and the kernels see each group as one
axis. An input's last group is contiguous, and each group before it has a stride. A reduction of
rows has one result for each row, and those have a stride too.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.plan.schedule.reduction.problem import Problem, ReductionOperand, significant_axes
from kbuild.plan.schedule.shorthand import product
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.strides import stride_name


class Strides(NamedTuple):
    arguments: list[str]  # each input's outer and reduced stride, and then each output's stride
    any_differs: str  # whether any of them is not the dense one


class _Stride(NamedTuple):
    value: str
    differs: str = ""  # empty if the stride is a constant


def read_strides(problem: Problem, recipe: Recipe) -> Strides | None:
    """Return None if no buffer has a stride to read, as when a whole array is reduced."""
    strides: list[_Stride] = []
    for operand in problem.inputs:
        strides += _input_strides(problem, operand, recipe.buffers[operand.name])
    for operand in problem.outputs:
        strides.append(_output_stride(problem, recipe.buffers[operand.name]))
    tests = [stride.differs for stride in strides if stride.differs]
    if not tests:
        return None
    return Strides([stride.value for stride in strides], " or ".join(tests))


def _input_strides(problem: Problem, operand: ReductionOperand, arg: Arg) -> list[_Stride]:
    """Return the strides that kb::InputStrides describes."""
    axes = significant_axes(arg.shape or ())
    outer = len(significant_axes(problem.outer)) if operand.axes.outer else 0
    reduced = len(significant_axes(problem.reduced)) if operand.axes.reduced else 0
    inner = len(axes) - outer - reduced
    outer_stride = reduced_stride = _Stride("0")
    if outer:
        outer_stride = _read(arg, axes[outer - 1]) if reduced or inner else _Stride("1")
    if reduced and inner:
        reduced_stride = _read(arg, axes[outer + reduced - 1])
    return [outer_stride, reduced_stride]


def _output_stride(problem: Problem, arg: Arg) -> _Stride:
    axes = significant_axes(arg.shape or ())
    if problem.inner or not axes or arg.clear:  # a `zero` buffer is cleared in one piece
        return _Stride("1")
    return _read(arg, axes[-1])


def _read(arg: Arg, axis: int) -> _Stride:
    stride = stride_name(arg.name, axis)
    dense = product(f"({size})" for size in (arg.shape or ())[axis + 1 :])
    return _Stride(stride, f"{stride} != {dense}")
