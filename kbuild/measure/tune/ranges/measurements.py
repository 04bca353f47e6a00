"""Fill in a table of times, shape by shape. The host plans a shape while the GPU times the last."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kbuild.base.errors import CheckFailed, KbuildError, RecipeError
from kbuild.base.worker import WorkerDied
from kbuild.device.program import Program, bind
from kbuild.device.protocol import DeviceLost, TimedOut
from kbuild.measure.tune.fit import TimingTable
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.measure.tune.ranges.history import History
from kbuild.measure.tune.ranges.timer import Request, ShapeTimer, Times, TimingFailure
from kbuild.measure.tune.records import Record
from kbuild.measure.tune.search import Progress, TuneOptions, changed_argument
from kbuild.plan.lock.entries import sizes
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Expr, evaluate

_FAULTS = (DeviceLost, WorkerDied)

# Under a time budget, a candidate waits for the second pass if it is this far behind at each of
# the nearest shapes, and those are within a factor of about three in each size.
_FAR_BEHIND = 1.5
_NEIGHBOURS = 4
_NEIGHBOUR_OCTAVES = 1.6

Programs = dict[int, Program]  # by candidate


def term_values(terms: Sequence[Expr], plan: Plan) -> list[float]:
    """Return the values of the cost terms, under the plan's configuration and at its case."""
    values = []
    for term in terms:
        term.check_names(plan.values)
        value = evaluate(term, plan.values.__getitem__)
        if isinstance(value, str) or not math.isfinite(value):
            message = f"a cost term must be a finite number, and for {describe(plan.case)} it is"
            raise RecipeError(f"{message} {value!r}", term.where)
        values.append(float(value))
    return values


class Measurements:
    """A row for each shape of the sample, and a column for each candidate."""

    def __init__(
        self, goal: RuleGoal, timer: ShapeTimer, history: History, options: TuneOptions
    ) -> None:
        self._goal = goal
        self._timer = timer
        self._history = history
        self._options = options
        self._shapes = goal.sample.shapes
        self._sizes = [sizes(goal.recipe, shape.case) for shape in self._shapes]
        octaves = [
            [math.log2(max(own[n], 1)) for n in goal.recipe.dimensions] for own in self._sizes
        ]
        self._octaves = np.array(octaves).reshape(len(octaves), -1) if octaves[0] else None
        cells = len(self._shapes), len(goal.candidates)
        self._times = np.full(cells, np.nan)  # as in TimingTable
        self._terms = np.zeros((*cells, len(goal.recipe.tuning.cost_terms)))
        self._keys: dict[tuple[int, int], str] = {}
        self._is_raced = np.zeros(cells[0], bool)  # whether the row's best time can be trusted
        self.left_out: dict[int, str] = {}  # the rows that cannot be timed, with the reasons
        self.measured = 0
        self.recalled = 0

    def _columns(self) -> list[int]:
        return [c for c, each in enumerate(self._goal.candidates) if each.is_viable]

    def _missing(self, row: int) -> list[int]:
        return [column for column in self._columns() if np.isnan(self._times[row, column])]

    def _best(self, row: int) -> int | None:
        timed = [column for column in self._columns() if np.isfinite(self._times[row, column])]
        return min(timed, key=self._times[row].__getitem__, default=None)

    def table(self) -> tuple[list[int], TimingTable]:
        """Return the rows that have been timed, and their table. Excluded candidates refuse all."""
        rows = [
            row for row, raced in enumerate(self._is_raced) if raced and self._best(row) is not None
        ]
        times = np.full((len(rows), len(self._goal.candidates)), np.inf)
        times[:, self._columns()] = self._times[rows][:, self._columns()]
        terms = [term.text for term in self._goal.recipe.tuning.cost_terms]
        return rows, TimingTable(
            [self._sizes[row] for row in rows], times, terms, self._terms[rows]
        )

    def run(self, deadline: float, progress: Progress) -> None:
        """Measure what is missing, until the deadline."""
        threads = ThreadPoolExecutor(1)
        try:
            if deadline < math.inf:
                self._one_pass(threads, deadline, progress, skips_slow=True)
            self._one_pass(threads, deadline, progress, skips_slow=False)
        except KbuildError:
            threads.shutdown()
            self._timer.take_down()
            raise
        finally:
            threads.shutdown(wait=False)  # Ctrl-C must not wait for the GPU.
        self._timer.take_down()

    def _one_pass(
        self, threads: ThreadPoolExecutor, deadline: float, progress: Progress, skips_slow: bool
    ) -> None:
        everything = range(len(self._shapes))
        rows = [row for row in everything if self._missing(row) and row not in self.left_out]
        upcoming = None
        for position, row in enumerate(rows):
            if time.monotonic() > deadline:
                return
            programs = self._plan(row) if upcoming is None else upcoming
            waiting = self._far_behind(row) if skips_slow else []
            programs = self._to_race(row, programs, waiting)
            timing = None
            if programs:
                self._timer.set_up()
                timing = threads.submit(self._timer.time, self._request(row, programs, deadline))
            upcoming = self._plan(rows[position + 1]) if position + 1 < len(rows) else None
            if timing:
                self._finish(row, programs, timing, threads, deadline)
            else:
                self._is_raced[row] = True
            progress(position + 1, len(rows))

    def _plan(self, row: int) -> Programs:
        """Plan what the row lacks, and take what the cache has. Return the programs of the rest."""
        programs = {}
        first: Plan | None = None
        for column in self._missing(row):
            candidate = self._goal.candidates[column]
            program = self._program(row, column)
            if program is None:
                self._times[row, column] = np.inf
                continue
            plan = program.plan
            first = first or plan
            if changed := changed_argument(plan, first):
                candidate.reject("pruned", RecipeError(changed))
                continue
            self._terms[row, column] = term_values(self._goal.recipe.tuning.cost_terms, plan)
            key = self._keys[row, column] = self._history.timing_key(plan, program.built)
            record = self._history.recall(key, candidate)
            if record is None:
                programs[column] = program
            elif record.us:
                self._times[row, column] = record.us
                self.recalled += 1
        return programs

    def _program(self, row: int, column: int) -> Program | None:
        """Return None if the candidate refuses the shape."""
        candidate = self._goal.candidates[column]
        assert candidate.build
        case, target = self._shapes[row].case, self._goal.target
        try:
            plan = make_plan(candidate.build.config, case, target, self._options.seed)
            return bind(plan, candidate.build.need())
        except (RecipeError, CheckFailed) as refusal:
            candidate.reason = candidate.reason or refusal.message
            return None

    def _nearest(self, row: int) -> list[tuple[float, int]]:
        """Return the nearest rows that have been timed, each after its distance in octaves."""
        others = np.flatnonzero(self._is_raced)
        if self._octaves is None or not others.size:
            return []
        distances = np.abs(self._octaves[others] - self._octaves[row]).mean(axis=1)
        return sorted(zip(distances.tolist(), others.tolist(), strict=True))[:_NEIGHBOURS]

    def _far_behind(self, row: int) -> list[int]:
        """Return the candidates that were much slower than the best at the nearest shapes.

        A held-out shape has none, since it must compare the rule with the true best.
        """
        near = [other for distance, other in self._nearest(row) if distance <= _NEIGHBOUR_OCTAVES]
        near = [other for other in near if self._best(other) is not None]
        if len(near) < _NEIGHBOURS or self._shapes[row].is_held_out:
            return []
        best = np.array([[self._times[other, self._best(other)]] for other in near])
        ratios = self._times[near] / best
        is_far = np.isfinite(ratios).sum(axis=0) >= 2
        is_far &= ~(ratios < _FAR_BEHIND).any(axis=0) & ~np.isinf(ratios).any(axis=0)
        return [int(column) for column in np.flatnonzero(is_far) if column]

    def _to_race(self, row: int, programs: Programs, waiting: Sequence[int]) -> Programs:
        """Return the programs to time, with the likely fastest first, and no two the same.

        If the row has times already, its best runs again, so that the new times can be scaled.
        """
        running = self._columns()
        distinct = {self._keys[row, c]: c for c in programs if c in running and c not in waiting}
        racing = {column: programs[column] for column in distinct.values()}
        if not racing:
            return {}
        best = self._best(row)
        if best is not None and (again := self._program(row, best)):
            return {best: again, **racing}
        likely = [self._best(other) for _, other in self._nearest(row)]
        return {c: racing[c] for c in likely if c is not None and c in racing} | racing

    def _request(self, row: int, programs: Programs, deadline: float) -> bytes:
        seconds = deadline - time.monotonic()
        time_limit = min(self._options.time_limit, max(seconds, 0) + 1)
        seed = f"{self._options.seed} {row}"
        return self._timer.pickled(Request(programs, time_limit, seconds, seed))

    def _finish(
        self,
        row: int,
        programs: Programs,
        timing: Future[Times | TimingFailure],
        threads: ThreadPoolExecutor,
        deadline: float,
    ) -> None:
        """Take a shape's times. If a candidate misbehaves, exclude it and time the rest again."""
        while True:
            outcome = timing.result()
            if not isinstance(outcome, TimingFailure):
                return self._take(row, outcome)
            if isinstance(outcome.error, TimedOut) and time.monotonic() > deadline:
                return  # It was stopped for the budget, and may only be slow.
            if isinstance(outcome.error, WorkerDied):
                outcome = self._first_to_fault_alone(row, programs, deadline) or outcome
            if not self._blame(row, programs, outcome):
                return
            programs = self._to_race(row, programs, ())
            if not programs:
                return
            self._timer.set_up()
            timing = threads.submit(self._timer.time, self._request(row, programs, deadline))

    def _first_to_fault_alone(
        self, row: int, programs: Programs, deadline: float
    ) -> TimingFailure | None:
        """A process that died cannot say which candidate it was running, so try each in turn."""
        for column, program in programs.items():
            self._timer.set_up()
            alone = self._timer.time(self._request(row, {column: program}, deadline))
            if isinstance(alone, TimingFailure) and isinstance(alone.error, _FAULTS):
                return TimingFailure(alone.error, column)
        return None

    def _blame(self, row: int, programs: Programs, failure: TimingFailure) -> bool:
        """Exclude the candidate that failed, and return True. If none did, drop the row."""
        error, culprit = failure
        if culprit is None:
            self.left_out[row] = error.message
            return False
        candidate = self._goal.candidates[culprit]
        if isinstance(error, _FAULTS):
            plan = programs[culprit].plan
            self._history.exclude(self._keys[row, culprit], candidate, plan, error)
        else:
            candidate.reject("failed", error)  # The driver cannot load it.
        return True

    def _take(self, row: int, times: Times) -> None:
        if not times:
            return
        scale = 1.0
        if (best := self._best(row)) is not None and best in times:
            scale = self._times[row, best] / times.pop(best).us
        by_key = {self._keys[row, column]: each for column, each in times.items()}
        records = {}
        for column in self._missing(row):
            key = self._keys.get((row, column), "")
            if each := by_key.get(key):
                us = self._times[row, column] = float(f"{scale * each.us:.5g}")
                status = "timed" if each.rounds > 1 else "dropped"
                records[key] = Record(key, self._goal.candidates[column].choices, "", status, us)
        self._history.add(list(records.values()))
        self.measured += len(records)
        self._is_raced[row] = True
