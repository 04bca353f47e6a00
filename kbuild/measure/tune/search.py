"""The first half of a search, the screening: compile, verify and briefly time each candidate."""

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
from kbuild.measure.tune.budget import Budget
from kbuild.measure.tune.guide import Guide, features
from kbuild.measure.tune.records import Record, Records, verification_digest
from kbuild.measure.tune.result import Candidate, misbehaviour
from kbuild.measure.tune.runner import DROP_RATIO, CandidateRunner
from kbuild.measure.tune.space import Goal, Point, explore
from kbuild.measure.verify.reference_program import ReferenceBuilder
from kbuild.measure.verify.verdict_key import short_digest
from kbuild.plan.digest import plan_digest
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value

# Once some candidate has a time, the next counts as hung after this multiple of the best time.
_HANG_RATIO = 1000
_MIN_TIME_LIMIT_S = 3.0
_COMPILES_AHEAD_PER_CORE = 4

# Called with the number of measurements made, and the number expected in all.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class TuneOptions:
    budget: Budget
    seed: int = 0
    time_limit: float = 30.0
    max_seconds: float = 3.0
    fresh: bool = False


def changed_argument(plan: Plan, first: Plan) -> str:
    """Return how a plan's arguments differ from those of the first candidate's, if they do."""
    expected = [(buffer.name, str(buffer)) for buffer in first.arguments]
    for buffer in plan.arguments:
        if (buffer.name, str(buffer)) not in expected:
            return f"it changes an argument to `{buffer.name}: {buffer}`"
    return ""


class Search:
    """The screening of one goal's candidates.

    The candidates that planning leaves are numbered, and such a number is called a row: it is also
    the candidate's row in the guide's table.
    """

    def __init__(
        self,
        goal: Goal,
        builder: Builder,
        pool: CompilePool,
        records: Records,
        options: TuneOptions,
    ) -> None:
        self._builder = builder
        self._pool = pool
        self._records = records
        self._options = options
        self._deadline = time.monotonic() + options.budget.seconds
        self._space_digest = short_digest(goal.axes)

        points = explore(goal, options.seed)
        self.candidates = [Candidate(point.choices) for point in points]
        # The first valid plan stands for all, since every candidate must have the same arguments.
        self.plan = next((point.plan for point in points if point.plan), None)
        self._points: list[Point] = []  # by row
        self._viable: list[Candidate] = []  # by row
        for point, candidate in zip(points, self.candidates, strict=True):
            self._prune(point, candidate)
            if candidate.status == "untried":
                self._points.append(point)
                self._viable.append(candidate)

        self._untried = set(range(len(self._viable)))
        self._builds: dict[int, PendingBuild] = {}
        self._by_key: dict[str, Candidate] = {}
        self._recorded = records.read(options.fresh)
        self.references = ReferenceBuilder(builder).for_plan(self.plan) if self.plan else []
        self._verification_digest = verification_digest(goal.recipe) if self.plan else ""
        self._verification_digest += "".join(each.stamp.content for each in self.references)
        self._spent = 0  # the measurements that count against the budget
        self.guide = None
        if not options.budget.covers(len(self._viable)):
            self.guide = Guide(features(self._points), options.seed)

    @property
    def strategy(self) -> str:
        return "guided" if self.guide else "whole"

    def _prune(self, point: Point, candidate: Candidate) -> None:
        """Give the candidate its final status, if planning alone rules it out."""
        if point.duplicate_of:
            _mark_duplicate(candidate, point.duplicate_of.choices)
        elif point.error:
            candidate.reject("pruned", point.error)
        else:
            assert point.plan and self.plan
            if changed := changed_argument(point.plan, self.plan):
                candidate.status = "pruned"
                candidate.reason = changed

    def _plan(self, row: int) -> Plan:
        plan = self._points[row].plan
        assert plan
        return plan

    def _times(self) -> dict[int, float]:
        return {row: each.us for row, each in enumerate(self._viable) if each.us is not None}

    def _upcoming(self) -> list[int]:
        """Return the untried rows, in the order in which they should be measured."""
        if self.guide:
            return self.guide.rank(self._times(), self._untried)
        return sorted(self._untried)

    def _start_build(self, row: int) -> PendingBuild:
        if row not in self._builds:
            self._builds[row] = self._builder.start(self._plan(row).config, self._pool)
        return self._builds[row]

    def compile_ahead(self, rows: list[int] | None = None) -> None:
        """Start compiling the next rows, so that every core is busy while the GPU measures."""
        if rows is None:
            rows = self._upcoming()
        lookahead = _COMPILES_AHEAD_PER_CORE * self._pool.size
        # A guide's order changes with each measurement, so with one no compile is queued.
        limit = self._pool.size if self.guide else lookahead
        running = sum(not build.is_done() for build in self._builds.values())
        for row in rows[:lookahead]:
            if running >= limit:
                break
            if row not in self._builds and not self._start_build(row).is_done():
                running += 1

    def _finish_build(self, row: int) -> bool:
        """Wait for a row's build. Return whether it can be launched, and is not a duplicate."""
        plan = self._plan(row)
        candidate = self._viable[row]
        build = self._start_build(row).wait()
        if isinstance(build.error, CannotRun) and not isinstance(build.error, WorkerDied):
            raise build.error
        try:
            candidate.program = bind(plan, build.need())
        except KbuildError as error:
            candidate.reject("pruned" if build.built else "failed", error)
            return False
        cubin_digest = build.need().artifact.cubin_digest
        candidate.key = short_digest(cubin_digest, plan_digest(plan), self._verification_digest)
        first = self._by_key.setdefault(candidate.key, candidate)
        if first is not candidate:
            _mark_duplicate(candidate, first.choices)
        return first is candidate

    def _recall(self, candidate: Candidate) -> bool:
        """Take the candidate's result from an earlier run, and return whether there was one."""
        record = self._recorded.get(candidate.key)
        if record is None or record.timed_out_before(self._options.time_limit):
            return False
        candidate.status = record.status
        candidate.us = record.us
        candidate.reason = record.reason
        candidate.is_recalled = True
        if record.space == self._space_digest:
            self._spent += 1
        return True

    def _record(self, candidate: Candidate, time_limit: float | None = None) -> None:
        record = Record(
            key=candidate.key,
            choices=candidate.choices,
            space=self._space_digest,
            status=candidate.status,
            us=candidate.us,
            reason=candidate.reason,
            time_limit=time_limit,
        )
        self._records.add(record)

    def exclude(
        self, candidate: Candidate, error: KbuildError, had_full_limit: bool = True
    ) -> None:
        """Record that a candidate ran, and hung, faulted or gave a wrong result.

        A hang is retried under a longer --timeout only if it `had_full_limit`. A candidate that
        was stopped sooner, for being far slower than the best, could not win with more time.
        """
        candidate.reject(misbehaviour(error), error)
        may_retry = candidate.status == "timeout" and had_full_limit
        self._record(candidate, self._options.time_limit if may_retry else None)

    def _measure(self, candidate: Candidate, runner: CandidateRunner) -> None:
        assert candidate.program
        best_us = min(self._times().values(), default=math.inf)
        full_limit = self._options.time_limit
        limit = min(full_limit, max(_MIN_TIME_LIMIT_S, _HANG_RATIO * best_us / 1e6))
        runner.set_up()  # This is outside the `try`, since an error here is not the candidate's.
        self._spent += 1
        try:
            candidate.us, is_dropped = runner.try_out(candidate.program, best_us, limit)
        except (CheckFailed, WorkerDied) as error:
            self.exclude(candidate, error, had_full_limit=limit == full_limit)
            return
        except CannotRun as error:  # For example, its scratch does not fit on the card.
            candidate.reject("pruned", error)
            return
        if is_dropped:
            candidate.status = "dropped"
            candidate.reason = f"over {DROP_RATIO} times the best so far"
        else:
            candidate.status = "timed"
        self._record(candidate)

    def _recall_all(self) -> None:
        """Take every result that earlier runs recorded, so that the guide starts from them."""
        recorded = {describe(record.choices) for record in self._recorded.values()}
        rows = [row for row, each in enumerate(self._viable) if describe(each.choices) in recorded]
        for position, row in enumerate(rows):
            self.compile_ahead(rows[position:])
            if not self._finish_build(row) or self._recall(self._viable[row]):
                self._untried.remove(row)

    def run(self, runner: CandidateRunner, first: Sequence[Candidate], progress: Progress) -> None:
        """Screen candidates until the budget is spent, starting with those in `first`."""
        self._recall_all()
        first_ids = {id(candidate) for candidate in first}
        first_rows = [row for row, each in enumerate(self._viable) if id(each) in first_ids]
        while self._untried and not self._should_stop():
            upcoming = [row for row in first_rows if row in self._untried] + self._upcoming()
            row = upcoming[0]
            self._start_build(row)
            self.compile_ahead(upcoming)
            self._untried.remove(row)
            if self._finish_build(row) and not self._recall(self._viable[row]):
                self._measure(self._viable[row], runner)
            expected = min(self._options.budget.count, self._spent + len(self._untried))
            progress(self._spent, int(expected))
        for row in self._untried:
            self._viable[row].reason = "the budget was spent"
        self._pool.drain()

    def _should_stop(self) -> bool:
        if not self._times():
            return False  # Whatever the budget, the search goes on until some candidate works.
        if self.guide and self._spent >= self._options.budget.count:
            return True
        return time.monotonic() > self._deadline


def _mark_duplicate(candidate: Candidate, original: Mapping[str, Value]) -> None:
    candidate.status = "duplicate"
    candidate.reason = f"the same code and launches as {describe(original)}"
