"""The times of candidates at shapes, and what it loses to pick one that is not the fastest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbuild.device.protocol import Array

DEFAULT = 0  # the column of the recipe's default, which gets any call that no choice takes
_UNMEASURED_RATIO = 2.0  # The tuner leaves a candidate out where it expects it to be far behind.
_WORST_RATIO = 10.0  # also stands for a call that even the default refuses
_WORST_CASE_WEIGHT = 3.0


@dataclass(frozen=True)
class Loss:
    """How much longer some picks take than the fastest measured candidate: 0.03 is 3% longer."""

    shapes: int
    mean: float
    worst: float


@dataclass(frozen=True, eq=False)
class TimingTable:
    """It has a row for each shape, and a column for each candidate. Every row has some time."""

    shapes: Sequence[Mapping[str, int]]
    # In microseconds. It is infinite where a candidate refuses, and NaN where it was not measured.
    times: Array
    terms: Sequence[str] = ()  # the expressions that a cost is made of
    term_values: Array | None = None  # by shape, candidate and term

    @cached_property
    def ratios(self) -> Array:
        """Each time over the best of its row."""
        ratios: Array = self.times / np.nanmin(self.times, axis=1, keepdims=True)
        return ratios

    @cached_property
    def accepts(self) -> Array:
        accepts: Array = ~np.isinf(self.times)
        return accepts

    @cached_property
    def penalties(self) -> Array:
        """What fitting minimises. It is the loss while that is small, and then grows faster.

        So one shape that loses 50% counts for more than ten that lose 5%. Where a candidate
        refuses, it has the default's penalty.
        """
        ratios = np.where(np.isnan(self.ratios), _UNMEASURED_RATIO, self.ratios)
        ratios = np.where(self.accepts, ratios, ratios[:, [DEFAULT]])
        logs = np.log(np.minimum(ratios, _WORST_RATIO))
        penalties: Array = logs + _WORST_CASE_WEIGHT * logs**2
        return penalties

    def penalties_of(self, picks: Array) -> Array:
        """Return each row's penalty, given the column that is picked there."""
        penalties: Array = self.penalties[np.arange(len(picks)), picks]
        return penalties

    def loss(self, picks: Array, weights: Array) -> Loss | None:
        """Return the loss over the rows that have a weight, and whose pick has a measured time."""
        ratios = self.ratios[np.arange(len(picks)), picks]
        rows = np.isfinite(ratios) & (weights > 0)
        if not rows.any():
            return None
        losses = ratios[rows] - 1
        mean = np.average(losses, weights=weights[rows])
        return Loss(int(rows.sum()), float(mean), float(losses.max()))
