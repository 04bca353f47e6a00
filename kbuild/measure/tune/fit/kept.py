"""Choose the few candidates that together serve all the shapes best."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.tune.fit.table import DEFAULT, TimingTable

_LEAST_GAIN = 0.0005  # in the mean penalty, for which one more configuration is compiled
_PREFERENCE = 0.001  # what a candidate must gain to replace one that the lock already has


def choose_kept(
    table: TimingTable,
    weights: Array,
    eligible: Sequence[int],
    most: int,
    preferred: Collection[int],
) -> list[int]:
    """Add candidates greedily, and then replace any that the later ones have made a poor choice.

    `weights` sum to 1. The first of the result is the one that does best alone.
    """
    penalties = np.where(table.accepts, table.penalties, np.inf)
    bonus = np.array([_PREFERENCE if column in preferred else 0.0 for column in eligible])

    def means(lowest: Array) -> Array:
        result: Array = weights @ np.where(np.isinf(lowest), table.penalties[:, [DEFAULT]], lowest)
        return result

    def lowest_of(columns: Sequence[int]) -> Array:
        lowest: Array = penalties[:, columns].min(axis=1, keepdims=True, initial=np.inf)
        return lowest

    def best_beside(others: Sequence[int]) -> tuple[int, float]:
        """Return the candidate that gains the most beside `others`, and its gain."""
        lowest = lowest_of(others)
        gains = means(lowest) - means(np.minimum(lowest, penalties[:, eligible]))
        scores = gains + np.where(gains > 0, bonus, 0)
        position = int(np.argmax(np.where(np.isin(eligible, others), -np.inf, scores)))
        return eligible[position], float(gains[position])

    kept = [best_beside([])[0]]
    while len(kept) < min(most, len(eligible)):
        column, gain = best_beside(kept)
        if gain < _LEAST_GAIN:
            break
        kept.append(column)
    for position in [*range(len(kept))] * 2:
        kept[position] = best_beside(kept[:position] + kept[position + 1 :])[0]
    return sorted(kept, key=lambda column: float(weights @ table.penalties[:, column]))
