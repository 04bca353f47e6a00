"""The `when` of a choice: tests on a shape's sizes, a tree of them, and a box around its shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kbuild.device.protocol import Array

_DIVISORS = (2, 4, 8, 16)  # Vector loads and TMA depend on these.
_LEAST_SPLIT_GAIN = 0.0003  # in the mean penalty
_LARGEST_WRITTEN_OUT = 1 << 16


class SizeTest(NamedTuple):
    """A test such as `m * n <= 4096` or `k % 8 != 0`."""

    subject: str
    sign: str  # "<=", ">", "==" or "!="
    limit: int
    holds: Array  # for each row

    def negated(self) -> SizeTest:
        sign = {"<=": ">", ">": "<=", "==": "!=", "!=": "=="}[self.sign]
        return SizeTest(self.subject, sign, self.limit, ~self.holds)


Region = Sequence[SizeTest]  # the shapes for which all these tests hold


def rows_in(regions: Sequence[Region], count: int) -> Array:
    """Return which rows lie in any of the regions."""
    inside = np.zeros(count, bool)
    for region in regions:
        inside |= np.all([np.ones(count, bool), *(test.holds for test in region)], axis=0)
    return inside


def when_text(regions: Sequence[Region]) -> str:
    """Return the condition for these regions, or "" if they cover every shape."""
    texts = [_region_text(region) for region in regions]
    if not all(texts):
        return ""
    return " or ".join(f"({t})" if len(texts) > 1 and " and " in t else t for t in texts)


def _region_text(region: Region) -> str:
    parts = []
    for subject in dict.fromkeys(test.subject for test in region):
        own = [test for test in region if test.subject == subject]
        low = max((test.limit for test in own if test.sign == ">"), default=None)
        high = min((test.limit for test in own if test.sign == "<="), default=None)
        if low is not None and high is not None:
            parts.append(f"{_number(low)} < {subject} <= {_number(high)}")
        elif low is not None:
            parts.append(f"{subject} > {_number(low)}")
        elif high is not None:
            parts.append(f"{subject} <= {_number(high)}")
        else:
            parts.append(f"{subject} {own[0].sign} 0")
    return " and ".join(parts)


def _number(value: int) -> str:
    if value > _LARGEST_WRITTEN_OUT and value.bit_count() == 1:
        return f"2**{value.bit_length() - 1}"
    return str(value)


class SizeTests:
    """The tests that a rule may make on a table's shapes. Their limits are round numbers."""

    def __init__(self, shapes: Sequence[Mapping[str, int]], is_exhaustive: bool) -> None:
        """If `is_exhaustive`, there are also tests that tell any two sizes apart."""
        names = [name for name in shapes[0] if all(name in shape for shape in shapes)]
        columns = {name: np.array([shape[name] for shape in shapes]) for name in names}
        self._sizes = {name: sizes for name, sizes in columns.items() if sizes.min() < sizes.max()}
        distinct: dict[bytes, SizeTest] = {}
        for test in self._all_tests(is_exhaustive):
            if test.holds.any() and not test.holds.all():
                distinct.setdefault(test.holds.tobytes(), test)
        self.tests = [each for test in distinct.values() for each in (test, test.negated())]
        self.holds = np.array([test.holds for test in self.tests], float).reshape(-1, len(shapes))

    def _all_tests(self, is_exhaustive: bool) -> Iterator[SizeTest]:
        """Yield the simplest first, since of two tests that do as well, the first is taken."""
        sizes = self._sizes
        powers = [1 << exponent for exponent in range(63)]
        for limits in (powers, [3 * power for power in powers[:-1]]):
            for name, values in sizes.items():
                yield from (SizeTest(name, "<=", limit, values <= limit) for limit in limits)
        for names in (*itertools.combinations(sizes, 2), tuple(sizes)):
            if len(names) > 1:
                product = np.prod([sizes[name].astype(float) for name in names], axis=0)
                subject = " * ".join(names)
                yield from (SizeTest(subject, "<=", limit, product <= limit) for limit in powers)
        for name, values in sizes.items():
            for divisor in _DIVISORS:
                yield SizeTest(f"{name} % {divisor}", "==", 0, values % divisor == 0)
            if is_exhaustive:
                yield from (SizeTest(name, "<=", int(v), values <= v) for v in np.unique(values))

    def box_around(self, rows: Array, seen: Array, margin: float) -> Region:
        """Return bounds on each size that leave a factor of `margin` around these rows.

        A side stays open if none of the rows that were `seen` lies beyond it.
        """
        bounds = []
        for name, values in self._sizes.items():
            least, most = (max(float(end(values[rows])), 1) for end in (np.min, np.max))
            high = 1 << math.ceil(math.log2(most * margin))
            bounds.append(SizeTest(name, "<=", high, values <= high))
            if least >= margin:
                low = 1 << math.floor(math.log2(least / margin))
                bounds.append(SizeTest(name, ">", low, values > low))
        return [test for test in bounds if not test.holds[seen].all()]


class Leaf(NamedTuple):
    region: Region
    column: int


def grow_tree(tests: SizeTests, penalties: Array, weights: Array) -> Iterator[list[Leaf]]:
    """Yield the leaves of a decision tree, again after each split. The best split comes first."""
    weighted = penalties * weights[:, None]

    def within(region: Region) -> Array:
        own: Array = weighted * rows_in([region], len(weights))[:, None]
        return own

    def leaf(region: Region) -> Leaf:
        return Leaf(region, int(within(region).sum(axis=0).argmin()))

    def best_split(region: Region) -> tuple[float, int]:
        own = within(region)
        inside, total = tests.holds @ own, own.sum(axis=0)
        # Rounding lets the simplest of equal tests win.
        gains = (total.min() - inside.min(axis=1) - (total - inside).min(axis=1)).round(9)
        return (float(gains.max()), int(gains.argmax())) if gains.size else (0.0, 0)

    leaves = [leaf([])]
    splits = [best_split([])]
    while True:
        yield list(leaves)
        position = max(range(len(leaves)), key=lambda each: splits[each][0])
        gain, index = splits[position]
        if gain < _LEAST_SPLIT_GAIN:
            return
        test = tests.tests[index]
        halves = [[*leaves[position].region, each] for each in (test, test.negated())]
        leaves[position : position + 1] = map(leaf, halves)
        splits[position : position + 1] = map(best_split, halves)
