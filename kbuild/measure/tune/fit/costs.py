"""The `cost` of a choice: a sum of the recipe's terms, or the larger of two such sums.

A cost is an array with a row for each sum. A row has a constant, and then a factor for each term.
The larger of two sums is a roofline: one is bound by arithmetic, and the other by memory.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from kbuild.device.protocol import Array

_TINY = 1e-9
_ROOFLINE_ROUNDS = 4
_ROOFLINE_GAIN = 0.7  # Two sums must leave at most this share of the squared error of one.
_NEGLIGIBLE = 0.005  # A term that is never this share of the time is left out.
_DIGITS = 3

_REFINING_STEPS = 120
_STEP_SIZE = 0.02  # of a factor's logarithm
_SOFTNESS = 0.03  # Costs that differ by about this share both count as picked, in part.
_FIDELITY = 0.5  # the weight of the costs' own error, which keeps them close to the times


def predict(cost: Array, features: Array) -> Array:
    """`features` has a row for each shape: a 1, and then the terms' values."""
    predicted: Array = (features @ cost.T).max(axis=1)
    return predicted


def non_negative_least_squares(matrix: Array, wanted: Array) -> Array:
    """Minimise |matrix @ x - wanted| for x >= 0, by Lawson and Hanson's active sets."""
    scales = np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
    scaled = matrix / scales
    count = len(scales)
    gram = scaled.T @ scaled + _TINY * np.eye(count)  # Terms may be multiples of each other.
    projected = scaled.T @ wanted
    solution = np.zeros(count)
    is_free = np.zeros(count, bool)
    for _ in range(3 * count):
        slopes = np.where(is_free, 0, projected - gram @ solution)
        if slopes.max() <= 1e-7 * np.abs(projected).max():
            break
        is_free[slopes.argmax()] = True
        while True:
            trial = np.zeros(count)
            trial[is_free] = np.linalg.solve(gram[is_free][:, is_free], projected[is_free])
            negative = np.flatnonzero(trial < 0)
            if not negative.size:
                break
            steps = solution[negative] / (solution[negative] - trial[negative])
            solution = np.maximum(solution + steps.min() * (trial - solution), 0)
            is_free[negative[steps.argmin()]] = False
        solution = trial
    unscaled: Array = solution / scales
    return unscaled


def fit_cost(features: Array, times: Array, weights: Array, may_be_roofline: bool) -> Array:
    """Return the cost with the least weighted squares of relative error. All times are finite."""
    shares = features / times[:, None]
    roots = np.sqrt(weights)

    def fit_sum(rows: Array) -> Array:
        return non_negative_least_squares(shares[rows] * roots[rows, None], roots[rows])

    def error(cost: Array) -> float:
        return float(weights @ (predict(cost, shares) - 1) ** 2)

    best = fit_sum(np.ones(len(times), bool))[None]
    least_error = _ROOFLINE_GAIN * error(best)
    least_rows = 2 * np.count_nonzero(best) + 2
    # One side of the roofline starts as the shapes at which some term is largest beside the time.
    for share in shares.T[1:] if may_be_roofline else ():
        side = share > np.average(share, weights=weights)
        for _ in range(_ROOFLINE_ROUNDS):
            if min(side.sum(), (~side).sum()) < least_rows:
                break
            cost = np.stack([fit_sum(side), fit_sum(~side)])
            if error(cost) < least_error:
                best, least_error = cost, error(cost)
            side = shares @ cost[0] > shares @ cost[1]
    return best


def refine(
    costs: Sequence[Array],
    features: Array,
    times: Array,
    fit_weights: Array,
    competes: Array,
    penalties: Array,
) -> list[Array]:
    """Adjust the costs together, so that the cheapest is more often the fastest.

    The other arrays go by shape and then by choice, and `penalties` has the shapes' weights in it.
    This is gradient descent, by Adam, on the penalty of a soft minimum of the costs.
    """
    factors = np.stack([np.broadcast_to(cost, (2, cost.shape[1])) for cost in costs])
    log_times = np.log(np.where(fit_weights > 0, times, 1))
    by_choice = features.transpose(1, 0, 2)
    mean, variance = np.zeros_like(factors), np.zeros_like(factors)
    for step in range(1, _REFINING_STEPS + 1):
        sums = by_choice @ factors.transpose(0, 2, 1)  # by choice, shape and sum
        predicted = np.maximum(sums.max(axis=2), _TINY)
        logs = np.log(predicted).T
        exponents = np.where(competes, -logs / _SOFTNESS, -1e6)
        picked = np.exp(exponents - exponents.max(axis=1, keepdims=True)) * competes
        picked /= np.maximum(picked.sum(axis=1, keepdims=True), _TINY)
        expected = (picked * penalties).sum(axis=1, keepdims=True)
        by_log = picked * (expected - penalties) / _SOFTNESS
        by_log += 2 * _FIDELITY * fit_weights * (logs - log_times)
        by_sum = (by_log.T / predicted)[:, :, None] * (sums >= predicted[:, :, None])
        gradient = (by_sum.transpose(0, 2, 1) @ by_choice) * factors
        mean = 0.8 * mean + 0.2 * gradient
        variance = 0.99 * variance + 0.01 * gradient**2
        direction = mean / (np.sqrt(variance / (1 - 0.99**step)) + 1e-5)
        factors = factors * np.exp(-_STEP_SIZE * (1 - step / _REFINING_STEPS) * direction)
    return [new[: len(old)] for new, old in zip(factors, costs, strict=True)]


def rounded(cost: Array, features: Array) -> Array:
    """Return the cost as the lock will have it, without what hardly matters at these shapes."""
    totals = np.maximum(predict(cost, features), _TINY)
    shares = np.abs(features / totals[:, None]).max(axis=0, initial=0) * cost
    kept = np.where(shares >= _NEGLIGIBLE, cost, 0)
    return np.array([[float(f"{factor:.{_DIGITS}g}") for factor in row] for row in kept])


def cost_text(cost: Array, terms: Sequence[str]) -> str:
    def sum_text(row: Array) -> str:
        parts = [_number(row[0])] if row[0] else []
        for factor, term in zip(row[1:], terms, strict=True):
            if factor:
                is_one_word = re.fullmatch(r"[\w.]+(\([^()]*\))?", term)
                parts.append(f"{_number(factor)} * {term if is_one_word else f'({term})'}")
        return " + ".join(parts) or "0.0"

    sums = sorted(map(sum_text, cost))
    return sums[0] if len(sums) == 1 else f"max({', '.join(sums)})"


def _number(value: float) -> str:
    """Spell a float, so that its product with an integer cannot overflow."""
    return repr(float(value)).replace("e-0", "e-")
