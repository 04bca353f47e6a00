"""Summaries of samples, and the rule for when there are enough."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

LEAST_SAMPLES = 15
NOISE_GOAL = 0.002


@dataclass(frozen=True)
class Timing:
    median_us: float
    spread: float  # the interquartile range over the median
    samples: int
    series: tuple[float, ...] = field(default=(), compare=False, repr=False)  # in the order taken

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples_us, n=4, method="inclusive")
        spread = (high - low) / median if median else 0.0
        return cls(median, spread, len(samples_us), tuple(samples_us))

    @property
    def noise(self) -> float:
        """The relative standard error of the median, for roughly normal samples."""
        # A normal distribution's interquartile range is 1.349 standard deviations, and the standard
        # error of its median is 1.253 times that of its mean.
        return 1.253 * (self.spread / 1.349) / math.sqrt(self.samples)


def is_settled(samples_us: Sequence[float]) -> bool:
    return len(samples_us) >= LEAST_SAMPLES and Timing.of(samples_us).noise <= NOISE_GOAL
