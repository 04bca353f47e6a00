"""Plan a buffer's strides, by the rule in `kbuild.runtime.strides`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kbuild.base.terms import Formula, Term, all_of, any_of, product, select
from kbuild.plan.planner.steps import as_expr
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.expr import Expr
from kbuild.recipe.expr.syntax import free_names
from kbuild.recipe.model import Arg, Recipe
from kbuild.runtime.strides import passed_stride_name, stride_name


def _all_strides(name: str, shape: Sequence[Formula], read: Collection[int]) -> list[Formula]:
    """Return each axis's stride, and after them a 1, on which the last axis nests."""
    strides: list[Formula] = [1]
    for axis in reversed(range(len(shape))):
        if axis in read:
            strides.insert(0, Term.variable(stride_name(name, axis)))
        else:
            strides.insert(0, _nested(shape, axis, strides[0]))
    return strides


def _nested(shape: Sequence[Formula], axis: int, next_stride: Formula) -> Formula:
    return product(next_stride, *shape[axis + 1 : axis + 2])


def _axes_with(axis: int, read: Collection[int]) -> slice:
    """Return `axis` together with the axes before it that nest on it."""
    return slice(max((other + 1 for other in read if other < axis), default=0), axis + 1)


def stride_lets(recipe: Recipe) -> dict[str, Expr]:
    """Return each stride that the recipe reads, as a let over what the caller passed.

    A stride that separates no two elements may be anything in an array, so it is made dense.
    """
    lets = {}
    for name, read in recipe.strided_axes.items():
        arg = recipe.buffers[name]
        shape = [Term(size.tree) for size in arg.shape or ()]
        strides = _all_strides(name, shape, read)
        for axis in read:
            passed = Term.variable(passed_stride_name(name, axis))
            matters = all_of(passed >= 0, product(*shape[_axes_with(axis, read)]) > 1)
            node = select(matters, passed, _nested(shape, axis, strides[axis + 1])).node
            lets[stride_name(name, axis)] = as_expr(node, arg.where, free_names(node))
    return lets


def plan_strides(
    writer: StepWriter, arg: Arg, shape: Sequence[Formula], read: Sequence[int]
) -> tuple[tuple[Formula, ...], Formula]:
    """Return a buffer's strides, and whether they differ from dense ones."""
    strides = _all_strides(arg.name, shape, read)
    differs = (strides[axis] != _nested(shape, axis, strides[axis + 1]) for axis in read)
    is_strided = writer.store(any_of(*differs))
    if arg.is_output:
        with writer.when(is_strided):
            _check_no_overlap(writer, arg, shape, strides, read)
    return tuple(strides[:-1]), is_strided


def _check_no_overlap(
    writer: StepWriter,
    arg: Arg,
    shape: Sequence[Formula],
    strides: Sequence[Formula],
    read: Sequence[int],
) -> None:
    """Require each stride to step past all that the strides no larger than it can reach."""
    runs = [(product(*shape[_axes_with(axis, read)]), strides[axis]) for axis in read]
    runs.append((product(*shape[max(read) + 1 :]), 1))
    apart = []
    for position, (length, stride) in enumerate(runs):
        reach: Formula = 0
        for other_length, other_stride in runs[:position] + runs[position + 1 :]:
            reach = reach + select(other_stride <= stride, (other_length - 1) * other_stride, 0)
        apart.append(any_of(length == 1, stride > reach))
    writer.check(
        any_of(product(*shape) == 0, all_of(*apart)),
        "`{name}` is written to, and overlaps itself: its shape is {shape} and its strides are"
        " {strides}. Pass an array whose elements each have memory of their own",
        arg.where,
        name=arg.name,
        shape=list(shape),
        strides=list(strides[:-1]),
    )
