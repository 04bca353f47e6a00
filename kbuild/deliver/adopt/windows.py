"""Find the conditions of a kernel that works on only a part of a buffer, as a crop does."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt.conditions import only_adds, require, sizes_that_change
from kbuild.deliver.adopt.draft import Draft, DraftArgument
from kbuild.deliver.adopt.measurements import Measurements

_LEAST_RUNS = 5  # that have to bear out a condition
_MOST_NAMES = 12  # Each pair of them takes a run.


def require_windows(seen: Measurements) -> Iterator[Draft]:
    """Require that a window at the buffer's start fits into it. The runs so far can show that."""
    for buffer in seen.unsized:
        for inner, outer in itertools.permutations(sizes_that_change(seen, buffer), 2):
            inside = seen.of(seen.draft)
            inside.runs = [r for r in seen.touching(buffer) if r.numbers[inner] <= r.numbers[outer]]
            if len(inside.runs) < _LEAST_RUNS:
                continue
            fit, is_tight = inside.fit_from_above(buffer)
            if is_tight and outer in fit.sizes() and inner not in fit.sizes():
                draft = seen.draft.copy()
                require(draft, f"{inner} <= {outer}", f"touches a window of `{buffer.name}`")
                yield draft


def require_boxes(seen: Measurements) -> Iterator[Draft]:
    """Require that a box, which may start anywhere in the buffer, fits along each axis.

    In `x[(y0 + y) * width + x0 + x]`, a step in `y0` or in the box's height moves the furthest
    access by `width`. So values with the same effect belong to one axis, and that is its stride.
    """
    for buffer in seen.unsized:
        names = sizes_that_change(seen, buffer)
        if sum(only_adds(seen, buffer, name) for name in names) > 1 and len(names) <= _MOST_NAMES:
            with contextlib.suppress(KbuildError):
                yield _with_box(seen, buffer, names)


def _with_box(seen: Measurements, buffer: DraftArgument, names: list[str]) -> Draft:
    base = seen.runs[0].numbers

    @cache
    def extent(*raised: str) -> int:
        return seen.measure(base | {n: base[n] + 1 for n in raised}).extents[buffer.name].size

    def stride(name: str) -> int:
        return extent(name) - extent()

    def is_factor(length: str, name: str) -> bool:
        longer = extent(*sorted((length, name))) - extent(length)
        return length != name and longer * base[length] == stride(name) * (base[length] + 1)

    factors = {name: [each for each in names if is_factor(each, name)] for name in names}
    uses = Counter(length for each in factors.values() for length in each)
    innermost_first = [length for length, _ in uses.most_common()]
    axes = defaultdict(list)
    for name in (each for each in names if each not in uses):
        axes[len(factors[name]), stride(name)].append(name)
    draft = seen.draft.copy()
    for (depth, _), parts in axes.items():
        end = " + ".join(parts)
        if depth >= len(innermost_first):  # The outermost axis may end where the box does.
            draft.local_sizes = list(dict.fromkeys([*draft.local_sizes, end]))
        elif (condition := f"{end} <= {innermost_first[depth]}") not in draft.require:
            require(draft, condition, f"touches a box within `{buffer.name}`")
    return draft
