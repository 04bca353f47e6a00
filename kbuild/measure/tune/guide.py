"""Which candidate of a large space to measure next, by Bayesian optimisation.

A Gaussian process from scikit-learn models the logarithm of the time, and candidates are ranked
by their expected improvement.
"""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.tune.space import Point
from kbuild.recipe.expr import Value

_OPENING = 8  # measurements before there is a model
_MOST_FITTED = 300


def _traits(point: Point) -> dict[str, Value]:
    """Its choices, and what they do to its largest launch."""
    assert point.plan
    step = max(
        point.plan.launches, key=lambda step: math.prod(step.grid + step.block), default=None
    )
    shape = (math.prod(step.grid), math.prod(step.block), step.smem) if step else ()
    return {**point.choices, **{f"launch.{index}": size for index, size in enumerate(shape)}}


def features(points: Sequence[Point]) -> Array:
    """A row for each point, in the unit cube. Sizes go by their logarithm; words are one-hot."""
    traits = list(map(_traits, points))
    columns = [np.zeros(len(points))]
    for name in dict.fromkeys(name for each in traits for name in each):
        values = [each.get(name, 0) for each in traits]
        words = sorted({value for value in values if isinstance(value, str)})
        columns += [np.array([value == word for value in values], float) for word in words]
        numbers = np.array([0 if isinstance(value, str) else value for value in values], float)
        columns.append(np.sign(numbers) * np.log1p(np.abs(numbers)))
    table = np.stack([column for column in columns if np.ptp(column)] or columns[:1], axis=1)
    scaled: Array = (table - table.min(0)) / np.maximum(np.ptp(table, axis=0), 1e-12)
    return scaled


class Guide:
    def __init__(self, table: Array, seed: int) -> None:
        self._table = table
        self._opening = [0, *random.Random(seed).sample(range(1, len(table)), len(table) - 1)]

    def rank(self, times: Mapping[int, float], open_: Collection[int]) -> list[int]:
        """The `open_` rows, the most promising first."""
        if len(times) < _OPENING or not open_:
            return [index for index in self._opening if index in open_]
        from scipy.stats import norm
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        known = sorted(times, key=times.__getitem__)[:_MOST_FITTED]
        logs = np.log([times[index] for index in known])
        kernel = kernels.Matern(1.5, "fixed", nu=2.5)
        model = GaussianProcessRegressor(kernel, alpha=1e-2, normalize_y=True)
        rows = sorted(open_)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.fit(self._table[known], logs)
            mean, deviation = model.predict(self._table[rows], return_std=True)
        z = (logs.min() - mean) / np.maximum(deviation, 1e-9)
        gain = deviation * (z * norm.cdf(z) + norm.pdf(z))
        return [rows[index] for index in np.argsort(-gain, kind="stable")]
