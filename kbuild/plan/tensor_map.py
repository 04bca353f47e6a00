"""A tensor map for one case, held to the rules of the copy engine (TMA)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kbuild.base.errors import RecipeError
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import TensorMapSpec
from kbuild.recipe.scope import Scope
from kbuild.runtime import work
from kbuild.runtime.dtypes import DType

BYTES = 128
UNIT = 16
MOST_AXES = 5
LARGEST_BOX = 256
_GUARD = "give the launch or the map a `when`, and take another path for such cases"


@dataclass(frozen=True)
class BoxedView:
    """Axes are in the recipe's order: the last one is contiguous."""

    name: str
    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        axes = range(len(self.shape))
        return tuple(math.prod(self.shape[axis + 1 :]) * self.dtype.size for axis in axes)

    def plain(self) -> work.TensorMap:
        return work.TensorMap(self.buffer, self.dtype.name, self.shape, self.box, self.swizzle)


def resolve(
    declared: TensorMapSpec, scope: Scope, dtype: DType, whole: tuple[int, ...], alignment: int
) -> BoxedView | None:
    """The view of a buffer whose shape is `whole`; None if the map's `when` does not hold."""
    if declared.when and not scope.value(declared.when):
        return None
    name, buffer = f"`{declared.name}`", f"`{declared.buffer.text}`"

    def sizes(exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple(scope.integer(expr, f"a size of {name}") for expr in exprs)

    shape = whole if declared.shape is None else sizes(declared.shape)
    box = sizes(declared.box)
    swizzle = scope.integer(declared.swizzle, "`swizzle`") if declared.swizzle else 0
    view = BoxedView(declared.name, declared.buffer.text, dtype, shape, box, swizzle)

    if len(box) != len(shape) or len(shape) > MOST_AXES:
        message = f"{name} has {len(shape)} axes, and its box {len(box)}"
        raise RecipeError(message, declared.box[0].where, f"both need the same, up to {MOST_AXES}")
    for size, expr in zip(box, declared.box, strict=True):
        if not 1 <= size <= LARGEST_BOX:
            raise RecipeError(f"a box's side is 1 to {LARGEST_BOX}, not {size}", expr.where)
    row = f"a row of the box has {box[-1]} x {dtype.size} = {box[-1] * dtype.size} bytes"
    if box[-1] * dtype.size % UNIT:
        raise RecipeError(f"{row}, which is not a multiple of {UNIT}", declared.box[-1].where)
    if declared.swizzle and swizzle not in (0, 32, 64, 128):
        message = f"`swizzle` is 0, 32, 64 or 128 bytes, not {swizzle}"
        raise RecipeError(message, declared.swizzle.where)
    if swizzle and box[-1] * dtype.size != swizzle:
        raise RecipeError(f"{row}, and its swizzle spans {swizzle}", declared.box[-1].where)
    if math.prod(shape) > math.prod(whole):
        message = f"{name} views {math.prod(shape)} elements, and {buffer} has {math.prod(whole)}"
        raise RecipeError(message, declared.where)

    problem = ""
    if not all(1 <= size <= 2**32 for size in shape) or view.strides[0] >= 2**40:
        problem = f"its shape is {list(shape)}, and TMA takes sizes from 1 to 2**32"
    elif shape[-1] * dtype.size % UNIT:  # even with one axis: a store writes whole pieces
        problem = (
            f"a row has {shape[-1]} x {dtype.size} = {shape[-1] * dtype.size} bytes,"
            f" which is not a multiple of {UNIT}"
        )
    elif alignment < UNIT:
        problem = f"`{declared.buffer.text}.alignment` is {alignment}, and TMA needs {UNIT}"
    if problem:
        raise RecipeError(f"{name} cannot map {buffer}: {problem}", declared.where, _GUARD)
    return view
