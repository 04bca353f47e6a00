"""The first half of a search: build candidates ahead of need, and verify and time each briefly."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.base.worker import WorkerDied
from kbuild.build.builder import Builder, PendingBuild
from kbuild.build.pool import CompilePool
from kbuild.device.program import bind
from kbuild.device.protocol import DeviceLost, TimedOut
from kbuild.measure.tune.budget import Budget
from kbuild.measure.tune.guide import Guide, features
from kbuild.measure.tune.records import Record, Records, standard_of
from kbuild.measure.tune.result import Candidate
from kbuild.measure.tune.runner import DROP_RATIO, CandidateRunner
from kbuild.measure.tune.space import Goal, Point, explore
from kbuild.measure.verify.verdicts import short_digest
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value

# Once there is a time, a candidate gets this multiple of it, and these seconds at least.
_PATIENCE, _LEAST_LIMIT_S = 1000, 3.0

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class TuneOptions:
    budget: Budget
    seed: int = 0
    time_limit: float = 30.0
    max_seconds: float = 3.0
    fresh: bool = False


def _arguments(plan: Plan) -> list[str]:
    return [f"{b.name}: {b}" for b in plan.buffers.values() if b.arg.role != "scratch"]


class Search:
    def __init__(
        self,
        goal: Goal,
        builder: Builder,
        pool: CompilePool,
        records: Records,
        options: TuneOptions,
    ) -> None:
        self._builder, self._pool, self._records, self._options = builder, pool, records, options
        self._deadline = time.monotonic() + options.budget.seconds
        self._space = short_digest(goal.axes)
        points = explore(goal, options.seed)
        self.candidates = [Candidate(point.choices) for point in points]
        self.plan = next((point.plan for point in points if point.plan), None)
        pairs = list(zip(points, self.candidates, strict=True))
        self._rows = [pair for pair in pairs if self._admit(*pair)]
        self._open = set(range(len(self._rows)))
        self._pending: dict[int, PendingBuild] = {}
        self._by_key: dict[str, Candidate] = {}
        self._known = records.read()  # which refuses a later format
        if options.fresh:
            self._known.clear()
        self._standard = standard_of(self.plan) if self.plan else ""
        self._spent = 0
        self.guide = None
        if not options.budget.covers(len(self._rows)):
            self.guide = Guide(features([point for point, _ in self._rows]), options.seed)

    def _admit(self, point: Point, candidate: Candidate) -> bool:
        if point.twin:
            candidate.status, candidate.reason = "duplicate", _same_as(point.twin.choices)
        elif point.error:
            _refuse(candidate, "pruned", point.error)
        elif point.plan and self.plan and _arguments(point.plan) != _arguments(self.plan):
            own = next(a for a in _arguments(point.plan) if a not in _arguments(self.plan))
            candidate.status, candidate.reason = "pruned", f"it changes an argument to `{own}`"
        return candidate.status == "untried"

    @property
    def _times(self) -> dict[int, float]:
        return {row: c.us for row, (_, c) in enumerate(self._rows) if c.us is not None}

    def _upcoming(self) -> list[int]:
        return self.guide.rank(self._times, self._open) if self.guide else sorted(self._open)

    def _start(self, row: int) -> PendingBuild:
        if row not in self._pending:
            plan = self._rows[row][0].plan
            assert plan
            self._pending[row] = self._builder.start(plan.config, self._pool)
        return self._pending[row]

    def compile_ahead(self, rows: list[int] | None = None) -> None:
        """Keep every core busy. A guide changes its mind, so under one nothing waits in line."""
        room = self._pool.size * (1 if self.guide else 4)
        room -= sum(not pending.is_done() for pending in self._pending.values())
        for row in (self._upcoming() if rows is None else rows)[: 4 * self._pool.size]:
            if row not in self._pending and room > 0:
                room -= not self._start(row).is_done()

    def _build(self, row: int) -> bool:
        """Whether the candidate can be launched, and differs from all so far."""
        point, candidate = self._rows[row]
        assert point.plan
        build = self._start(row).wait()
        if isinstance(build.error, CannotRun) and not isinstance(build.error, WorkerDied):
            raise build.error
        try:
            candidate.program = bind(point.plan, build.need())
        except KbuildError as error:
            _refuse(candidate, "pruned" if build.built else "failed", error)
            return False
        candidate.key = short_digest(
            build.need().artifact.cubin_digest, point.plan.digest(), self._standard
        )
        if (first := self._by_key.setdefault(candidate.key, candidate)) is not candidate:
            candidate.status, candidate.reason = "duplicate", _same_as(first.choices)
        return first is candidate

    def _recall(self, candidate: Candidate) -> bool:
        record = self._known.get(candidate.key)
        if record is None or (record.time_limit or math.inf) < self._options.time_limit:
            return False
        candidate.status, candidate.us, candidate.reason = record.status, record.us, record.reason
        candidate.is_recalled = True
        self._spent += record.space == self._space
        return True

    def remember(self, candidate: Candidate, time_limit: float | None = None) -> None:
        facts = (candidate.status, candidate.us, candidate.reason, time_limit)
        self._records.add(Record(candidate.key, candidate.choices, self._space, *facts))

    def exclude(self, candidate: Candidate, error: KbuildError, is_limit_own: bool = True) -> None:
        """Note that a candidate ran, and did not give the right result."""
        has_hung = isinstance(error, TimedOut)
        is_fault = isinstance(error, DeviceLost | WorkerDied)
        _refuse(candidate, "timeout" if has_hung else "fault" if is_fault else "wrong", error)
        self.remember(candidate, self._options.time_limit if has_hung and is_limit_own else None)

    def _measure(self, candidate: Candidate, stand: CandidateRunner) -> None:
        assert candidate.program
        best = min(self._times.values(), default=math.inf)
        limit = min(self._options.time_limit, max(_LEAST_LIMIT_S, _PATIENCE * best / 1e6))
        stand.set_up()  # what goes wrong there is no fault of this candidate
        self._spent += 1
        try:
            candidate.us, is_dropped = stand.try_out(candidate.program, best, limit)
        except (CheckFailed, WorkerDied) as error:
            return self.exclude(candidate, error, limit == self._options.time_limit)
        except CannotRun as error:  # such as scratch that the card cannot hold
            return _refuse(candidate, "pruned", error)
        candidate.status = "dropped" if is_dropped else "timed"
        candidate.reason = f"over {DROP_RATIO} times the best so far" * is_dropped
        self.remember(candidate)

    def run(self, stand: CandidateRunner, first: Sequence[Candidate], progress: Progress) -> None:
        """Those in `first` are measured before the rest, whatever the model thinks."""
        recorded = {describe(record.choices) for record in self._known.values()}
        rows = [row for row, (_, c) in enumerate(self._rows) if describe(c.choices) in recorded]
        for position, row in enumerate(rows):
            self.compile_ahead(rows[position:])
            if not self._build(row) or self._recall(self._rows[row][1]):
                self._open.remove(row)
        urgent = [row for row, (_, c) in enumerate(self._rows) if any(c is each for each in first)]
        budget = self._options.budget
        while self._open and not (self._times and self._is_spent()):
            upcoming = [row for row in urgent if row in self._open] + self._upcoming()
            self._start(row := upcoming[0])
            self.compile_ahead(upcoming)
            self._open.remove(row)
            if self._build(row) and not self._recall(self._rows[row][1]):
                self._measure(self._rows[row][1], stand)
            progress(self._spent, int(min(budget.count, self._spent + len(self._open))))
        for row in self._open:
            self._rows[row][1].reason = "the budget was spent"
        self._pool.drain()

    def _is_spent(self) -> bool:
        is_counted_out = self.guide is not None and self._spent >= self._options.budget.count
        return is_counted_out or time.monotonic() > self._deadline


def _same_as(choices: Mapping[str, Value]) -> str:
    return f"the same code and launches as {describe(choices)}"


def _refuse(candidate: Candidate, status: str, error: KbuildError) -> None:
    candidate.status, candidate.reason, candidate.error = status, error.message, error
    candidate.us = candidate.final = None
