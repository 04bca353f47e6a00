"""How much one search may measure."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from kbuild.base.errors import UsageError

SMALL = 128  # a space up to this is searched whole, and a larger one gets this many by default
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    count: float = SMALL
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
        """Whether a space of this size is searched whole, with no model."""
        return candidates <= (self.count if math.isinf(self.seconds) else min(self.count, SMALL))
