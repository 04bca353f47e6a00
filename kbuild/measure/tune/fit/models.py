"""The rules that could be made from one set of shapes, from the simplest to the most elaborate."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.tune.fit import costs
from kbuild.measure.tune.fit.regions import Region, SizeTests, grow_tree, rows_in
from kbuild.measure.tune.fit.table import DEFAULT, TimingTable

_TREE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # in leaves
_COMPETITIVE = 1.25  # A choice is competitive where it is within this factor of the best kept one.
_BOX_MARGIN = 2
# A shape's weight in a cost's fit falls by e for each such step in the logarithm of that factor.
_WEIGHT_DECAY = 0.3
_LEAST_WEIGHT = 0.02
_OUTSIDE_WEIGHT = 0.001  # of a shape outside the choice's `when`
_LEAST_GAIN = 0.0005  # in the mean penalty, for which a choice stays in the rule
_LEAST_TEST_GAIN = 0.001  # for which a `when` gets one more test
_MOST_ADDED_TESTS = 6


class Option(NamedTuple):
    """A choice of a rule that is being fitted."""

    column: int
    regions: Sequence[Region]
    cost: Array | None = None


Model = Sequence[Option]


class Models:
    """Fits models to the rows that have a weight. `kept[0]` serves wherever no other does."""

    def __init__(
        self, table: TimingTable, tests: SizeTests, weights: Array, kept: Sequence[int]
    ) -> None:
        self._table = table
        self._tests = tests
        self._weights = weights
        self._kept = list(kept)
        values = table.term_values
        if values is None:
            values = np.zeros((*table.times.shape, 0))
        self._features = np.concatenate([np.ones((*table.times.shape, 1)), values], axis=2)

    def all(self) -> dict[str, Model]:
        """Return each kind of model by its name, the simplest first."""
        trees = self._trees()
        if not self._table.terms:
            return trees
        models = dict(itertools.islice(trees.items(), 2))
        for name, may_be_roofline in (("costs", False), ("roofline costs", True)):
            fitted, refined = self._cost_models(may_be_roofline)
            models[name] = self._without_idle(fitted)
            models[f"refined {name}"] = self._without_idle(refined)
            models[f"refined {name} and regions"] = self._without_idle(self._narrowed(refined))
        return models | trees

    def _costs(self, model: Model) -> Array:
        """Return each option's cost in each row. It is infinite where the option is passed over."""
        table = self._table
        columns = []
        for column, regions, cost in model:
            competes = rows_in(regions, len(table.times)) & table.accepts[:, column]
            predicted = 0.0 if cost is None else costs.predict(cost, self._features[:, column])
            columns.append(np.where(competes, predicted, np.inf))
        return np.stack(columns, axis=1)

    def _picks_by(self, model: Model, by_option: Array) -> Array:
        columns = np.array([option.column for option in model])
        return np.where(np.isinf(by_option.min(axis=1)), DEFAULT, columns[by_option.argmin(axis=1)])

    def picks(self, model: Model) -> Array:
        """Return the column that each row gets."""
        return self._picks_by(model, self._costs(model))

    def _penalties_without(self, model: Model, by_option: Array, position: int) -> Array:
        others = np.where(np.arange(len(model)) == position, np.inf, by_option)
        return self._table.penalties_of(self._picks_by(model, others))

    def _trees(self) -> dict[str, Model]:
        table, kept = self._table, self._kept
        penalties = table.penalties[:, kept]
        penalties = np.where(table.accepts[:, kept], penalties, penalties[:, :1])
        trees = grow_tree(self._tests, penalties, self._weights)
        grown = list(itertools.islice(trees, _TREE_SIZES[-1]))
        models: dict[str, Model] = {}
        for size in _TREE_SIZES:
            leaves = grown[min(size, len(grown)) - 1]
            options = [
                Option(column, [leaf.region for leaf in leaves if kept[leaf.column] == column])
                for column in sorted(kept[1:])
            ]
            options = [option for option in options if option.regions]
            models[f"tree of {size}"] = [*options, Option(kept[0], [[]])]
        return models

    def _cost_models(self, may_be_roofline: bool) -> tuple[Model, Model]:
        """Return the kept candidates with costs that fit their times, and with refined costs."""
        table, weights = self._table, self._weights
        seen = weights > 0
        is_timed = np.isfinite(table.times) & seen[:, None]
        kept = [column for column in self._kept if is_timed[:, column].any()]
        if len(kept) < 2:
            only = [Option(self._kept[0], [[]])]
            return only, only
        times = np.where(is_timed, table.times, np.inf)[:, kept]
        behind = times / np.minimum(times.min(axis=1, keepdims=True), 1e300)
        fit_weights = np.zeros_like(times)
        fitted = []
        for position, column in enumerate(kept):
            own = behind[:, position]
            regions: list[Region] = [[]]
            if position:
                competitive = own <= max(_COMPETITIVE, own.min())
                regions = [self._tests.box_around(competitive, seen, _BOX_MARGIN)]
            nearness = _LEAST_WEIGHT + own ** (-1 / _WEIGHT_DECAY)
            nearness = np.where(rows_in(regions, len(own)), nearness, _OUTSIDE_WEIGHT)
            rows = is_timed[:, column]
            fit_weights[:, position] = weights * nearness * rows
            data = self._features[rows, column], times[rows, position], fit_weights[rows, position]
            fitted.append(Option(column, regions, costs.fit_cost(*data, may_be_roofline)))
        refined = costs.refine(
            [option.cost for option in fitted if option.cost is not None],
            self._features[:, kept],
            times,
            fit_weights,
            np.isfinite(self._costs(fitted)),
            table.penalties[:, kept] * weights[:, None],
        )

        def rounded(option: Option, cost: Array | None) -> Option:
            assert cost is not None
            features = self._features[is_timed[:, option.column], option.column]
            return option._replace(cost=costs.rounded(cost, features))

        return [rounded(o, o.cost) for o in fitted], list(map(rounded, fitted, refined))

    def _narrowed(self, model: Model) -> Model:
        """Add tests to the options' regions, to keep each out of where its cost misleads."""
        options, tests = list(model), self._tests
        for _ in range(_MOST_ADDED_TESTS if tests.tests and len(options) > 1 else 0):
            by_option = self._costs(options)
            now = self._table.penalties_of(self._picks_by(options, by_option))
            positions = range(1, len(options))
            without = np.stack([self._penalties_without(options, by_option, p) for p in positions])
            gains = (((now - without) * self._weights) @ (1 - tests.holds).T).round(9)
            if gains.max() < _LEAST_TEST_GAIN:
                break
            row, index = divmod(int(gains.argmax()), len(tests.tests))
            option = options[positions[row]]
            regions = [[*region, tests.tests[index]] for region in option.regions]
            options[positions[row]] = option._replace(regions=regions)
        return options

    def _without_idle(self, model: Model) -> Model:
        """Leave out the options that gain next to nothing, and order the rest by column."""
        options = list(model)
        while len(options) > 1:
            by_option = self._costs(options)
            now = self._table.penalties_of(self._picks_by(options, by_option))
            gains = {
                p: float(self._weights @ (self._penalties_without(options, by_option, p) - now))
                for p in range(1, len(options))
            }
            idlest = min(gains, key=gains.__getitem__)
            if gains[idlest] >= _LEAST_GAIN:
                return sorted(options, key=lambda option: option.column)
            del options[idlest]
        return [options[0]._replace(cost=None)]
