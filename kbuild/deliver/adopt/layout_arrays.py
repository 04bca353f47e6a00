"""Fill in the arrays of sizes and strides of a kernel that takes tensors of any rank.

The draft passes contiguous matrices, all of one shape.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from kbuild.deliver.adopt.draft import Draft, Input

_RANK = re.compile(r"(?i)(\w+_)?(n_?dims?|num_dims|rank)_?")
_SIZES = re.compile(r"(?i)\w*(shape|dims|sizes)(_\w*)?")
_STRIDES = re.compile(r"(?i)\w*strides?(_\w*)?")


class LayoutArrays:
    def __init__(self, draft: Draft, words: Collection[str]) -> None:
        """`words` has the names that the kernel uses."""
        self._draft = draft
        self._has_rank = any(map(_RANK.fullmatch, words))
        self._axes: list[str] = []
        self._sizes: list[str] = []  # a let for each axis, which takes the type of an array's items
        self._shapes = 0

    def items(self, name: str) -> list[str] | None:
        """Return the items for an array of integers, if its name says that it is a layout's."""
        is_sizes = bool(_SIZES.fullmatch(name))
        if not self._has_rank or not (is_sizes or _STRIDES.fullmatch(name)):
            return None
        if not self._axes:
            self._add_axis("rows")
            self._add_axis("cols")
        self._shapes += is_sizes
        return list(self._sizes) if is_sizes else [self._sizes[1], "1"]

    def _add_axis(self, wanted: str) -> None:
        axis, size = self._draft.new_name(wanted), self._draft.new_name(f"size{len(self._axes)}")
        self._draft.inputs[axis] = Input()
        self._draft.lets[size] = axis
        self._axes.append(axis)
        self._sizes.append(size)

    def tie_scalars(self) -> None:
        """Make the rank 2, and the count of threads that of the matrix's elements."""
        draft = self._draft
        if not self._axes:
            return
        for name in [each for each in draft.inputs if _RANK.fullmatch(each)]:
            draft.define(name, "2")
        if draft.thread_bound in draft.inputs:
            draft.define(draft.thread_bound, " * ".join(self._axes))
        draft.notes.append("the arrays of sizes and strides are those of a contiguous matrix")
        if self._shapes > 1:
            draft.guesses.append("the draft gives the same sizes to each of the kernel's shapes")
