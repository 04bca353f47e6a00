"""Find the product of a recipe's values that gives a buffer's measured sizes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kbuild.deliver.adopt.draft import multiplied
from kbuild.runtime.rounding import cdiv

Series = tuple[int, ...]  # a value in each run
_DIVISORS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_FACTORS = 8
_MOST_CANDIDATES = 14  # from which a product is made that need not be exact
# A tight fit may leave out this many rows, as a stencil does, if one of the runs has that many.
_LEAST_ROWS = {1: 32, 5: 64}
_LEAST_REACHED = 4  # different sizes, for a fit that most runs reach to count as tight
_MOST_STATES = 300
_MOST_MARGIN = 32  # elements that a buffer may have beyond a product, as a halo does


@dataclass(frozen=True)
class Factor:
    text: str
    values: Series
    rounds: tuple[str, int] | None = None  # the name and the divisor, if it is such a quotient


@dataclass(frozen=True)
class Fit:
    factors: tuple[Factor, ...]
    scale: int
    margin: int = 0

    def sizes(self) -> list[str]:
        sizes = [factor.text for factor in self.factors]
        if self.scale != 1 or not sizes:
            sizes.append(str(self.scale))
        if self.margin:
            return [f"{multiplied(sizes)} + {self.margin}"]
        return sizes

    def is_plain(self) -> bool:
        """Return whether it is a product of names and a constant."""
        return not self.margin and all(each.text.isidentifier() for each in self.factors)

    def is_contrived(self) -> bool:
        """A few sizes can be matched by chance, with several quotients of the same value."""
        divided = [each.rounds[0] for each in self.factors if each.rounds]
        return len(set(divided)) < len(divided)

    def whole_groups(self) -> tuple[str, int] | None:
        """Return `n` and 4, if the kernel touches such as `4 * cdiv(n, 4)` or `n // 4` elements."""
        for each in self.factors:
            if each.rounds and (self.scale % each.rounds[1] == 0 or "//" in each.text):
                return each.rounds
        return None


_State = tuple[tuple[Factor, ...], NDArray[np.int_]]  # the factors so far, and rows of a table


def _derived(values: Mapping[str, Series]) -> Iterator[Factor]:
    for name, series in values.items():
        yield Factor(f"{name} + 1", tuple(each + 1 for each in series))
        for divisor in _DIVISORS:
            floors = tuple(each // divisor for each in series)
            ceilings = tuple(cdiv(each, divisor) for each in series)
            yield Factor(f"{name} // {divisor}", floors, (name, divisor))
            yield Factor(f"cdiv({name}, {divisor})", ceilings, (name, divisor))
        yield Factor(f"{name} - 1", tuple(each - 1 for each in series))


def _combined(values: Mapping[str, Series]) -> Iterator[Factor]:
    for (a, first), (b, second) in itertools.permutations(values.items(), 2):
        pairs = list(zip(first, second, strict=True))
        if all(second):
            yield Factor(f"cdiv({a}, {b})", tuple(cdiv(x, y) for x, y in pairs))
            yield Factor(f"{a} // {b}", tuple(x // y for x, y in pairs))
        yield Factor(f"{a} - {b} + 1", tuple(x - y + 1 for x, y in pairs))
        yield Factor(f"{a} + 2 * {b}", tuple(x + 2 * y for x, y in pairs))
        if a < b:
            yield Factor(f"{a} + {b}", tuple(x + y for x, y in pairs))
            yield Factor(f"{a} + {b} - 1", tuple(x + y - 1 for x, y in pairs))


def _steadiest(states: Collection[Series]) -> set[Series]:
    """Return those that vary least from run to run, if there are too many to follow."""
    if len(states) <= _MOST_STATES:
        return set(states)
    listed = list(states)
    table = np.array(listed, float)
    variation = np.abs(np.log(table / table[:, :1])).sum(axis=1)
    return {listed[each] for each in variation.argsort(kind="stable")[:_MOST_STATES]}


def _product(sizes: Series, factors: Sequence[Factor], most: int) -> Fit | None:
    """Return the fit with the fewest factors, and among those the one with the earliest."""
    distinct = {each.values: each for each in reversed(factors)}
    largest = max(sizes)
    varying = [
        each
        for each in factors
        if distinct[each.values] is each and 0 < min(each.values) < max(each.values) <= largest
    ]
    table = np.array([each.values for each in varying], np.int64).reshape(-1, len(sizes))
    # The search is breadth-first. Each state has what is left to explain, and what may divide that.
    states: dict[Series, _State] = {sizes: ((), np.arange(len(varying)))}
    for _ in range(most + 1):
        following: dict[Series, _State] = {}
        for rest, (chosen, usable) in states.items():
            if len(set(rest)) == 1:
                return Fit(chosen, rest[0])
            left = np.array(rest)
            dividing = usable[~(left % table[usable]).any(axis=1)]
            for position, quotients in enumerate(map(tuple, (left // table[dividing]).tolist())):
                if quotients not in following:
                    factor = varying[dividing[position]]
                    following[quotients] = (*chosen, factor), dividing[position:]
        kept = _steadiest(following)
        states = {rest: state for rest, state in following.items() if rest in kept}
    return None


def fit_exactly(
    sizes: Series,
    inputs: Mapping[str, Series],
    others: Mapping[str, Series],
    is_plain: bool = False,
) -> Fit | None:
    """`others` are lets and the launch's sizes, which are used if the inputs alone do not do."""
    if not sizes or min(sizes) <= 0:
        return None
    plain = [Factor(name, series) for name, series in inputs.items()]
    if is_plain:
        return _product(sizes, plain, _MOST_FACTORS)
    named = {name: series for name, series in {**inputs, **others}.items() if name.isidentifier()}
    wider = [*plain, *(Factor(name, named[name]) for name in others if name in named)]
    # The host's `min(cdiv(n, 32), 128)` comes first, since small runs never reach its limit.
    written = [Factor(text, each) for text, each in others.items()]
    limited = [each for each in written if each.text.startswith("min(")]
    widest = [*wider, *limited, *_derived(named), *written]
    for factors in (plain, wider, widest, [*widest, *_combined(named)]):
        fit = _product(sizes, factors, _MOST_FACTORS)
        if fit and not fit.is_contrived():
            return fit
    for margin in range(1, _MOST_MARGIN + 1):
        # The last record may not be touched to its end.
        fit = _product(tuple(size + margin for size in sizes), wider, _MOST_FACTORS)
        if fit and fit.scale > margin:
            return fit
        if min(sizes) > margin and (fit := _product(tuple(s - margin for s in sizes), wider, 3)):
            return Fit(fit.factors, fit.scale, margin)
    return None


def fit_from_above(sizes: Series, values: Mapping[str, Series]) -> tuple[Fit, bool]:
    """Return the product that is never too small and wastes the least, and whether it is tight.

    It is tight if every run reached the last rows along one of its axes, as a kernel does that
    touches a part of each row. The lengths of the rows then leave no other choice. It is also
    tight if most runs reached its very end, as a kernel does that clamps its indices.
    """
    usable = {each: name for name, each in reversed([*values.items()]) if 0 < min(each) < max(each)}
    factors = [Factor(name, each) for name, each in values.items() if usable.get(each) == name]
    factors = factors[:_MOST_CANDIDATES]
    # The last row stands for no factor.
    table = np.array([*(each.values for each in factors), [1] * len(sizes)], float)
    choices = np.array(list(itertools.combinations_with_replacement(range(len(table)), 6))[::-1])
    products = np.prod([table[column] for column in choices.T], axis=0)
    scales = np.ceil((np.array(sizes) / products).max(axis=1))
    totals = scales[:, None] * products
    best = int(np.log(totals).sum(axis=1).round(9).argmin())
    chosen = tuple(factors[each] for each in choices[best] if each < len(factors))
    spare = totals[best] - sizes
    is_tight = any(
        max(each.values) >= least and all(spare * each.values < rows * totals[best])
        for each in chosen
        for rows, least in _LEAST_ROWS.items()
    )
    reached = totals[best][spare == 0]
    is_often_reached = 2 * len(reached) >= len(sizes) and len(set(reached)) >= _LEAST_REACHED
    return Fit(chosen, int(scales[best])), is_tight or is_often_reached
