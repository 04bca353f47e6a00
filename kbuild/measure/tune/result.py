"""What a search found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kbuild.base.errors import CheckFailed, KbuildError
from kbuild.base.results import INLINE, OPTIONAL, Bindings, Unbounded, status_of
from kbuild.base.worker import WorkerDied
from kbuild.device.program import Program
from kbuild.device.protocol import DeviceLost, TimedOut
from kbuild.measure.bench.stats import Timing
from kbuild.measure.tune.space import Goal
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.cases import describe, show
from kbuild.recipe.expr import Value

MISBEHAVED = ("wrong", "fault", "timeout")


def misbehaviour(error: KbuildError) -> str:
    """Return the status of a candidate that ran and ended with `error`. It is in MISBEHAVED."""
    if isinstance(error, TimedOut):
        return "timeout"
    return "fault" if isinstance(error, DeviceLost | WorkerDied) else "wrong"


@dataclass(frozen=True)
class CandidateResult:
    choices: Bindings
    status: str
    reason: str
    screen_us: float | None  # from its brief timing
    median_us: float | None  # from its full timing, if it was a finalist
    recalled: bool  # whether its time came from the cache
    suspect: bool

    @property
    def best_us(self) -> float | None:
        """The more exact of its times."""
        return self.median_us or self.screen_us


@dataclass(frozen=True)
class SearchSummary:
    """The whole of one search. The cache keeps the last one of each case, for `kbuild report`."""

    device_name: str
    case: Bindings
    winner: Bindings | None
    median_us: float | None  # of the winner
    default_us: float | None
    strategy: str
    space: Unbounded  # how many combinations of choices there are
    measured: int
    recalled: int
    counts: Mapping[str, int]  # of the candidates with each status
    seconds: float
    candidates: Sequence[CandidateResult]  # the default first


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    message: str | None = field(default=None, metadata=OPTIONAL)
    search: SearchSummary = field(metadata=INLINE)


@dataclass
class Candidate:
    choices: Mapping[str, Value]
    # It may become "timed", "dropped", "pruned", "failed" (to compile), "duplicate" or MISBEHAVED.
    status: str = "untried"
    reason: str = ""
    us: float | None = None  # from its brief timing
    final: Timing | None = None
    is_recalled: bool = False
    is_suspect: bool = False
    key: str = ""  # of its record in the cache
    program: Program | None = None
    error: KbuildError | None = None

    def reject(self, status: str, error: KbuildError) -> None:
        self.status = status
        self.reason = error.message
        self.error = error
        self.us = None
        self.final = None

    def result(self) -> CandidateResult:
        return CandidateResult(
            choices=self.choices,
            status=self.status,
            reason=self.reason,
            screen_us=self.us,
            median_us=self.final.median_us if self.final else None,
            recalled=self.is_recalled,
            suspect=self.is_suspect,
        )


class Rejected(Protocol):
    """A candidate, for one shape or for a rule."""

    choices: Mapping[str, Value]
    status: str
    reason: str
    error: KbuildError | None


def no_winner(candidates: Sequence[Rejected]) -> KbuildError:
    """Return an error with the most specific reason why no candidate won."""
    order = (*MISBEHAVED, "failed", "pruned")
    rejected = [candidate for candidate in candidates if candidate.status in order]
    example = min(rejected, key=lambda candidate: order.index(candidate.status))
    cause = example.error or CheckFailed(example.reason)
    subject = describe(example.choices) or "the only one"
    error_type = CheckFailed if example.status in MISBEHAVED else type(cause)
    message = f"no candidate can win; {subject}: {cause.message}"
    return error_type(message, cause.where, cause.hint)


@dataclass
class TuneOutcome:
    """The state of one search, which the tuner fills in as it goes."""

    goal: Goal
    candidates: list[Candidate] = field(default_factory=list)  # the default first
    strategy: str = "whole"  # or "guided"
    winner: Candidate | None = None
    error: KbuildError | None = None
    seconds: float = 0.0
    lock_changed: bool = False

    def summary(self) -> SearchSummary:
        goal, winner = self.goal, self.winner
        candidates = [candidate.result() for candidate in self.candidates]
        tried = [c for c in candidates if c.screen_us is not None or c.status in MISBEHAVED]
        return SearchSummary(
            device_name=goal.target.name,
            case={name: v if type(v) is int else show(v) for name, v in goal.case.items()},
            winner=winner.choices if winner else None,
            median_us=winner.result().median_us if winner else None,
            default_us=candidates[0].median_us if candidates else None,
            strategy=self.strategy,
            space=goal.size,
            measured=sum(not candidate.recalled for candidate in tried),
            recalled=sum(candidate.recalled for candidate in tried),
            counts=Counter(candidate.status for candidate in candidates),
            seconds=self.seconds,
            candidates=candidates,
        )

    def result(self) -> TuneResult:
        goal, winner = self.goal, self.winner
        config = winner.program.plan.config if winner and winner.program else None
        config_id = ConfigId.of(goal.recipe, config)
        return TuneResult(
            config=replace(config_id, variants=goal.variants, arch=str(goal.arch)),
            status=status_of(self.error, "tuned" if winner else "planned"),
            message=str(self.error or ""),
            search=self.summary(),
        )
