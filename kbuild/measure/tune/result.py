"""What a search found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kbuild.base.errors import KbuildError
from kbuild.device.program import Program
from kbuild.measure.bench.stats import Timing
from kbuild.measure.tune.space import Goal
from kbuild.recipe.cases import show
from kbuild.recipe.expr import Value

MISBEHAVED = ("wrong", "fault", "timeout")


@dataclass
class Candidate:
    choices: Mapping[str, Value]
    # Or "timed", "dropped", "pruned", "failed" (to compile), "duplicate", or one of MISBEHAVED.
    status: str = "untried"
    reason: str = ""
    us: float | None = None  # from its brief timing
    final: Timing | None = None
    is_recalled: bool = False
    is_suspect: bool = False
    key: str = ""  # of its record
    program: Program | None = None
    error: KbuildError | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "choices": dict(self.choices),
            "status": self.status,
            "reason": self.reason,
            "screen_us": self.us,
            "median_us": self.final.median_us if self.final else None,
            "recalled": self.is_recalled,
            "suspect": self.is_suspect,
        }


@dataclass
class TuneOutcome:
    goal: Goal
    candidates: list[Candidate] = field(default_factory=list)
    strategy: str = "whole"  # or "guided"
    winner: Candidate | None = None
    error: KbuildError | None = None
    seconds: float = 0.0
    lock_changed: bool = False

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(candidate.status for candidate in self.candidates))

    def as_json(self) -> dict[str, Any]:
        tried = [c for c in self.candidates if c.us is not None or c.status in MISBEHAVED]
        timings = [c and c.final for c in (self.winner, *self.candidates[:1], None)]
        best, default = (timing.median_us if timing else None for timing in timings[:2])
        return {
            "device_name": self.goal.target.name,
            "case": {n: v if type(v) is int else show(v) for n, v in self.goal.case.items()},
            "winner": dict(self.winner.choices) if self.winner else None,
            "median_us": best,
            "default_us": default,
            "strategy": self.strategy,
            "space": self.goal.size,
            "measured": sum(not candidate.is_recalled for candidate in tried),
            "recalled": sum(candidate.is_recalled for candidate in tried),
            "counts": self.counts,
            "seconds": self.seconds,
            "candidates": [candidate.as_json() for candidate in self.candidates],
        }
