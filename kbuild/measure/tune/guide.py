"""Choose which candidate of a large space to measure next, by Bayesian optimisation.

A Gaussian process models the logarithm of the time, and candidates are ranked by their expected
improvement. The process has fixed hyperparameters, so fitting it is one linear solve.
"""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.tune.space import Point
from kbuild.recipe.expr import Value

_RANDOM_SAMPLES = 8  # the model is used once this many candidates have a time
_MAX_FITTED = 300  # the model is fitted to at most this many of the fastest
_LENGTH_SCALE = 1.5  # in the unit cube of the features
_NOISE_VARIANCE = 1e-2  # as a share of the variance of the times' logarithms


def _properties(point: Point) -> dict[str, Value]:
    """Return the point's choices, and the shape that they give its largest launch."""
    assert point.plan
    properties = dict(point.choices)
    if point.plan.launches:
        largest = max(point.plan.launches, key=lambda each: math.prod(each.grid + each.block))
        properties["launch.blocks"] = math.prod(largest.grid)
        properties["launch.threads"] = math.prod(largest.block)
        properties["launch.smem"] = largest.smem
    return properties


def features(points: Sequence[Point]) -> Array:
    """Return a row for each point, scaled to the unit cube.

    A number is represented by its logarithm, and a string by a one-hot encoding.
    """
    properties = [_properties(point) for point in points]
    columns = []
    for name in dict.fromkeys(name for each in properties for name in each):
        values = [each.get(name, 0) for each in properties]
        for word in sorted({value for value in values if isinstance(value, str)}):
            columns.append(np.array([value == word for value in values], float))
        numbers = np.array([0 if isinstance(value, str) else value for value in values], float)
        columns.append(np.sign(numbers) * np.log1p(np.abs(numbers)))
    varying = [column for column in columns if np.ptp(column)]
    table = np.stack(varying or [np.zeros(len(points))], axis=1)
    scaled: Array = (table - table.min(0)) / np.maximum(np.ptp(table, axis=0), 1e-12)
    return scaled


def _covariance(first: Array, second: Array) -> Array:
    """Return the Matern 5/2 covariance between each row of `first` and each row of `second`."""
    squared = np.add.outer((first**2).sum(axis=1), (second**2).sum(axis=1)) - 2 * first @ second.T
    distance = np.sqrt(5 * np.maximum(squared, 0)) / _LENGTH_SCALE
    covariance: Array = (1 + distance + distance**2 / 3) * np.exp(-distance)
    return covariance


def predict(known: Array, values: Array, wanted: Array) -> tuple[Array, Array]:
    """Return the mean and standard deviation at the `wanted` rows, given the `known` rows' values.

    The prior has the mean and the variance of those values.
    """
    offset = values.mean()
    scale = values.std() if np.ptp(values) else 1.0
    covariance = _covariance(known, known) + _NOISE_VARIANCE * np.eye(len(known))
    inverse_factor = np.linalg.inv(np.linalg.cholesky(covariance))
    projected = inverse_factor @ _covariance(known, wanted)
    mean = offset + (inverse_factor @ (values - offset)) @ projected
    variance = np.maximum(1 - (projected**2).sum(axis=0), 0)
    return mean, scale * np.sqrt(variance)


def _expected_improvement(best: float, mean: Array, deviation: Array) -> Array:
    """Return how far each normally distributed value is expected to fall below `best`."""
    z = (best - mean) / np.maximum(deviation, 1e-9)
    # erfc keeps its precision far out in the tail, where 1 + erf would round to 0.
    cumulative = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()])
    density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    improvement: Array = deviation * (z * cumulative + density)
    return improvement


class Guide:
    """Orders the rows of a table of `features`. Row 0, the default, is measured first."""

    def __init__(self, table: Array, seed: int) -> None:
        self._table = table
        self._random_order = [0, *random.Random(seed).sample(range(1, len(table)), len(table) - 1)]

    def rank(self, times: Mapping[int, float], untried: Collection[int]) -> list[int]:
        """Return the `untried` rows with the most promising first, given the times so far."""
        if len(times) < _RANDOM_SAMPLES or not untried:
            return [row for row in self._random_order if row in untried]
        fitted = sorted(times, key=times.__getitem__)[:_MAX_FITTED]
        log_times = np.log([times[row] for row in fitted])
        rows = sorted(untried)
        mean, deviation = predict(self._table[fitted], log_times, self._table[rows])
        improvement = _expected_improvement(log_times.min(), mean, deviation)
        return [rows[index] for index in np.argsort(-improvement, kind="stable")]
