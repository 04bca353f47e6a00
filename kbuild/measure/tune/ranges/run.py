"""Tune one rule on one GPU: compile, measure, fit, verify, and write it to the lock."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.build.builder import Builder
from kbuild.build.lock_audit import TimedChoice, make_rule, numbers_of
from kbuild.build.pool import CompilePool
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.internal_kernels import READ, InternalKernels
from kbuild.measure.tune.fit import TimingTable
from kbuild.measure.tune.ranges.candidates import Candidate, Compiles
from kbuild.measure.tune.ranges.checks import Checks
from kbuild.measure.tune.ranges.draft import Draft, Drafter
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.measure.tune.ranges.history import History
from kbuild.measure.tune.ranges.measurements import Measurements, term_values
from kbuild.measure.tune.ranges.result import RuleOutcome
from kbuild.measure.tune.ranges.timer import ShapeTimer
from kbuild.measure.tune.result import no_winner
from kbuild.measure.tune.search import Progress, TuneOptions
from kbuild.measure.verify.check import require_reference
from kbuild.plan.lock.entries import belongs_to, lock_path
from kbuild.plan.lock.model import LockItem
from kbuild.plan.lock.update import update_lock, without_rules
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Case

# The shares of a time budget by which compiling and measuring end. Verifying has the rest.
_COMPILED_BY = 0.4
_MEASURED_BY = 0.7
_RESUME = "run it again, which resumes from what is cached, or raise --budget"


def survey(goal: RuleGoal, seed: int) -> RuleOutcome:
    """Return the goal's candidates and shapes, checked by planning alone. This needs no GPU."""
    outcome = RuleOutcome(goal, warnings=list(goal.sample.left_out))
    try:
        term_values(goal.recipe.tuning.cost_terms, _first_plan(goal, seed))
    except KbuildError as error:
        outcome.error = error
    return outcome


def _plans(
    goal: RuleGoal, candidate: Candidate, cases: Sequence[Case], seed: int
) -> Iterator[Plan]:
    for case in cases if candidate.configs else ():
        with contextlib.suppress(KbuildError):
            yield make_plan(candidate.configs[0], case, goal.target, seed)


def _first_plan(goal: RuleGoal, seed: int) -> Plan:
    cases = [goal.sample.shapes[0].case]
    return next(plan for each in goal.candidates for plan in _plans(goal, each, cases, seed))


class RuleTuner:
    def __init__(
        self,
        builder: Builder,
        workers: Sequence[DeviceWorker],
        pool: CompilePool,
        options: TuneOptions,
    ) -> None:
        """`workers` are processes on one GPU. The first times, and all of them verify."""
        self._builder = builder
        self._workers = workers
        self._pool = pool
        self._compiles = Compiles(builder, pool)
        self._options = options

    def tune(self, goal: RuleGoal, following: RuleGoal | None, progress: Progress) -> RuleOutcome:
        """The candidates of the `following` goal compile while this one's are measured."""
        started = time.monotonic()
        outcome = survey(goal, self._options.seed)
        try:
            if not outcome.error:
                self._tune(outcome, following, started, progress)
        except KbuildError as error:
            outcome.error = error
        outcome.seconds = time.monotonic() - started
        return outcome

    def _tune(
        self, outcome: RuleOutcome, following: RuleGoal | None, started: float, progress: Progress
    ) -> None:
        goal, options, seconds = outcome.goal, self._options, self._options.budget.seconds
        measured_by, deadline = started + _MEASURED_BY * seconds, started + seconds
        plan = _first_plan(goal, options.seed)
        require_reference(plan)
        history = History(self._builder.cache_dir(plan.config), goal, options)
        with _phase(outcome, "compile"):
            timer = self._compile(goal, started + _COMPILED_BY * seconds)
            if following:
                self._compiles.start_some(following.candidates, started + _COMPILED_BY * seconds)
            workers = self._open_workers()
        measurements = Measurements(goal, timer, history, options)
        checks = Checks(goal, self._compiles, workers, history, options, self._builder)

        only_passed = False
        while True:  # Each further turn follows the exclusion of a candidate that was kept.
            with _phase(outcome, "measure"):
                measurements.run(measured_by, progress)
            rows, table = measurements.table()
            _note_measurements(outcome, measurements, rows, table)
            with _phase(outcome, "fit"):
                draft = Drafter(goal, rows, table).draft(_eligible(outcome, table, only_passed))
            served = _served(goal, rows, table, draft)
            with _phase(outcome, "verify"):
                checks.run(served, deadline)
            if all(candidate.has_passed for candidate in served):
                break
            if time.monotonic() > deadline:
                only_passed = True
        if only_passed:
            message = "the budget ran out while verifying, so the rule has only what had passed"
            outcome.warnings.append(f"{message}: {_RESUME}")
        self._write(outcome, draft, served)

    def _compile(self, goal: RuleGoal, deadline: float) -> ShapeTimer:
        kernels = InternalKernels(self._builder, goal.recipe.project, goal.target)
        flush_build = kernels.start(READ, self._pool)
        self._compiles.finish(goal.candidates, deadline)
        flush_build.wait()
        builds = [each.build for each in goal.candidates if each.build]
        return ShapeTimer(self._workers[0], kernels.l2_flush(), builds)

    def _open_workers(self) -> list[DeviceWorker]:
        """Wait for the other processes now, since a context that is starting disturbs timing."""
        opened = [self._workers[0]]
        for worker in self._workers[1:]:
            with contextlib.suppress(KbuildError):  # A GPU may allow only one process.
                worker.info()
                opened.append(worker)
        self._workers = opened
        return opened

    def _write(
        self, outcome: RuleOutcome, draft: Draft, served: Mapping[Candidate, Sequence[Case]]
    ) -> None:
        goal = outcome.goal
        lock = lock_path(goal.recipe)
        choices = []
        for column, place, _ in draft.choices:
            candidate = goal.candidates[column]
            candidate.status, candidate.reason = "kept", ""
            config = candidate.configs[0]
            # The lock's own case stays if it can, so that a choice's block changes only for cause.
            key = config.params, config.knobs
            cases = [e.case for e in goal.in_lock if (e.params, e.schedule) == key]
            case, plan = next(
                (case, plan)
                for case in (*cases, *served[candidate])
                for plan in _plans(goal, candidate, [case], self._options.seed)
            )
            builds = [candidate.pending[variant].wait() for variant in range(len(goal.variants))]
            choices.append(TimedChoice(builds, place, numbers_of(plan, case)))
        rule = make_rule(choices, goal.target, lock)

        def is_owned(item: LockItem) -> bool:
            return belongs_to(item, goal.recipe, lock) and item.card.name == goal.target.name

        outcome.lock_changed = update_lock(
            lock, lambda items: [*without_rules(items, is_owned, goal.variants), rule]
        )
        outcome.draft = draft


@contextlib.contextmanager
def _phase(outcome: RuleOutcome, name: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        before = outcome.phase_seconds.get(name, 0.0)
        outcome.phase_seconds[name] = before + time.monotonic() - started


def _note_measurements(
    outcome: RuleOutcome, measurements: Measurements, rows: Sequence[int], table: TimingTable
) -> None:
    goal = outcome.goal
    shapes = goal.sample.shapes
    outcome.measured, outcome.recalled = measurements.measured, measurements.recalled
    outcome.times = {
        row: [None if math.isnan(us) else us for us in times]
        for row, times in zip(rows, table.times.tolist(), strict=True)
    }
    for candidate, times in zip(goal.candidates, table.times.T, strict=True):
        if candidate.is_viable and np.isfinite(times).any():
            candidate.status, candidate.reason = "timed", ""
        elif candidate.is_viable and rows and np.isinf(times).all():
            candidate.status = "pruned"  # Its reason is why it refused the first shape.
    outcome.warnings = list(goal.sample.left_out)
    for row, reason in measurements.left_out.items():
        outcome.warnings.append(f"{describe(shapes[row].case)} is left out: {reason}")


def _eligible(outcome: RuleOutcome, table: TimingTable, only_passed: bool) -> list[int]:
    """Return the columns that the rule may keep, or raise the reason why there are none."""
    candidates = outcome.goal.candidates
    running = [c for c, each in enumerate(candidates) if each.is_viable and each.is_eligible]
    timed = [column for column in running if candidates[column].status == "timed"]
    if columns := [column for column in timed if candidates[column].has_passed or not only_passed]:
        return columns
    if timed:
        raise CannotRun("the budget ran out before any candidate was verified", hint=_RESUME)
    if not any(each.status == "untried" and each.is_eligible for each in candidates):
        raise no_winner([each for each in candidates if each.is_eligible])
    if len(outcome.warnings) > len(outcome.goal.sample.left_out):
        raise CannotRun(f"no shape could be timed; {outcome.warnings[-1]}")
    raise CannotRun("the budget ran out before any shape was timed", hint=_RESUME)


def _served(
    goal: RuleGoal, rows: Sequence[int], table: TimingTable, draft: Draft
) -> dict[Candidate, list[Case]]:
    """Return, for each choice, the shapes that get it, or if none does, those that it accepts."""
    served = {}
    for column, _, _ in draft.choices:
        accepts = table.accepts[:, column]
        own = np.flatnonzero((draft.picks == column) & accepts).tolist()
        own = own or np.flatnonzero(accepts).tolist()
        served[goal.candidates[column]] = [goal.sample.shapes[rows[row]].case for row in own]
    return served
