"""How much one search may measure."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from kbuild.base.errors import UsageError

DEFAULT_COUNT = 128
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    """A number of measurements, or a time. The one that is not given is infinite."""

    count: float = DEFAULT_COUNT
    seconds: float = math.inf

    @classmethod
    def parse(cls, text: str) -> Budget:
        word = text.strip().lower()
        if word == "all":
            return cls(math.inf)
        if re.fullmatch(r"[0-9]{1,9}", word) and int(word):
            return cls(int(word))
        timed = re.fullmatch(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) *({'|'.join(_SECONDS)})", word)
        if timed and float(timed[1]):
            return cls(math.inf, float(timed[1]) * _SECONDS[timed[2]])
        hint = "give a count such as 200, a time such as 90s, 5m or 1h, or all"
        raise UsageError(f"`{text}` is not a budget", hint=hint)

    def covers(self, candidates: int) -> bool:
        """Return whether a space of this size is searched whole, without a model."""
        if math.isinf(self.seconds):
            return candidates <= self.count
        # How many measurements fit in a time is not known, so only a small space is taken whole.
        return candidates <= min(self.count, DEFAULT_COUNT)
