"""Which strides a recipe accepts, and their values over the axes that it declares.

A buffer may have any stride that its recipe reads. Every other axis nests on the axis after it: its
stride is that axis's stride times that axis's length. If the last stride is not read, it is 1.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .errors import ArgumentError

DENSE = -1  # A call passes this for a stride that is the same as in a contiguous array.


def stride_name(buffer: str, axis: int) -> str:
    """Return a stride as a recipe's expressions spell it."""
    return f"{buffer}.stride({axis})"


def is_stride_name(name: str) -> bool:
    return ".stride(" in name


def passed_stride_name(buffer: str, axis: int) -> str:
    """Return the planner's input for a stride: what the caller has, or DENSE."""
    return f"%{stride_name(buffer, axis)}"


def read_strides(
    name: str, shape: Sequence[int], strides: Sequence[int], rank: int, read: Collection[int]
) -> dict[str, int]:
    """Return the planner's inputs for an array's strides, or refuse a layout that they cannot give.

    The recipe declares `rank` axes, and reads the strides of those in `read`. Any further axes of
    the array are leading ones, which its first declared axis stands for.
    """
    passed = {passed_stride_name(name, axis): DENSE for axis in read}
    if 0 in shape:
        return passed
    leading = len(shape) - rank
    nested = 1  # the stride of the next axis, if it nests on those after it
    free = None  # the input that the next axis longer than 1 sets, if there is one
    for axis in reversed(range(len(shape))):
        if axis - leading in read:
            free = passed_stride_name(name, axis - leading)
        if shape[axis] == 1:
            continue
        stride = strides[axis]
        if stride != nested:
            if free is None or stride < 0:
                raise _refusal(name, shape, strides, axis, leading, nested)
            passed[free] = stride
        free = None
        nested = stride * shape[axis]
    return passed


def _refusal(
    name: str, shape: Sequence[int], strides: Sequence[int], axis: int, leading: int, nested: int
) -> ArgumentError:
    layout = f"its shape is {list(shape)} and its strides are {list(strides)}"
    fix = "Pass a contiguous array"
    if strides[axis] < 0:
        problem = "has a negative stride"
    elif any(length != 1 for length in shape[axis + 1 : leading + 1]):
        problem = "has leading axes that cannot be merged into one"
    else:
        problem = "has strides that are not contiguous and row-major"
        unread = stride_name(name, max(axis - leading, 0))
        layout += f", and axis {axis} needs a stride of {nested}"
        fix += f", or have the recipe read `{unread}`"
    return ArgumentError(f"`{name}` {problem}: {layout}. {fix}")
