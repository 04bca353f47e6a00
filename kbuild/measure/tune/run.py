"""Tune one goal on one GPU, and write its winner to the lock."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.base.results import to_json
from kbuild.build.builder import Builder
from kbuild.build.lock_audit import make_entry
from kbuild.build.pool import CompilePool
from kbuild.build.results import Build
from kbuild.device.program import Program
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.ceilings import Ceilings
from kbuild.measure.bench.internal_kernels import COPY, FINGERPRINT, READ, InternalKernels
from kbuild.measure.bench.timing import TimingMethod
from kbuild.measure.tune.finals import choose_winner
from kbuild.measure.tune.goals import is_entry_for
from kbuild.measure.tune.records import Records
from kbuild.measure.tune.result import Candidate, TuneOutcome, no_winner
from kbuild.measure.tune.runner import CandidateRunner, RunnerSetup
from kbuild.measure.tune.search import Progress, Search, TuneOptions
from kbuild.measure.tune.space import Goal
from kbuild.measure.verify.added import run_added_trials
from kbuild.measure.verify.check import require_reference
from kbuild.measure.verify.recorder import VerdictRecorder
from kbuild.measure.verify.reference_program import ReferenceBuilder, ReferenceProgram
from kbuild.measure.verify.runner import TrialRunner
from kbuild.measure.verify.trials import Trial
from kbuild.measure.verify.verdict_key import short_digest
from kbuild.plan.config import configure
from kbuild.plan.lock.entries import lock_path
from kbuild.plan.lock.file import read_lock
from kbuild.plan.lock.model import LockEntry, LockItem
from kbuild.plan.lock.update import update_lock
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe, select_cases
from kbuild.recipe.model import Recipe

_NOTABLE_CHANGE = 0.1  # a lock entry's time is rewritten only if it has moved by this share


class Tuner:
    def __init__(
        self, builder: Builder, worker: DeviceWorker, pool: CompilePool, options: TuneOptions
    ) -> None:
        self._builder = builder
        self._worker = worker
        self._recorder = VerdictRecorder(worker, builder.warn)
        self._pool = pool
        self._options = options
        self._ceilings: Ceilings | None = None
        self._cases_passed: set[tuple[str, str]] = set()

    def survey(self, goal: Goal) -> TuneOutcome:
        """Return the goal's space, pruned by planning alone."""
        search = Search(goal, self._builder, self._pool, self._records(goal), self._options)
        return TuneOutcome(goal, search.candidates, search.strategy)

    def _internal_kernels(self, goal: Goal) -> InternalKernels:
        return InternalKernels(self._builder, goal.recipe.project, goal.target)

    def _records(self, goal: Goal) -> Records:
        config = self._internal_kernels(goal).config(FINGERPRINT)
        name = short_digest(goal.target.name, describe(goal.variants), describe(goal.case))
        return Records(self._builder.cache_dir(config), goal.recipe.name, name)

    def tune(self, goal: Goal, progress: Progress) -> TuneOutcome:
        started = time.monotonic()
        outcome = TuneOutcome(goal)
        try:
            self._tune(goal, outcome, progress)
        except KbuildError as error:
            outcome.error = error
            self._pool.drain()
        outcome.seconds = time.monotonic() - started
        if outcome.winner and not outcome.error:
            names = {"recipe": goal.recipe.name, "variants": goal.variants}
            self._records(goal).keep_summary({**names, **to_json(outcome.summary())})
        return outcome

    def _tune(self, goal: Goal, outcome: TuneOutcome, progress: Progress) -> None:
        """Fill in `outcome` step by step, so that it shows how far a search got before an error."""
        recipe = goal.recipe
        options = self._options
        lock = lock_path(recipe)
        entries = (item for item in read_lock(lock) if isinstance(item, LockEntry))
        old_entry = next((entry for entry in entries if is_entry_for(entry, goal)), None)
        kernels = self._internal_kernels(goal)
        internal_builds = [kernels.start(name, self._pool) for name in (READ, FINGERPRINT, COPY)]

        search = Search(goal, self._builder, self._pool, self._records(goal), options)
        outcome.candidates = search.candidates
        outcome.strategy = search.strategy
        if search.plan is None:
            raise no_winner(search.candidates)
        require_reference(search.plan)
        if not search.plan.launches:
            raise CannotRun("this case launches nothing, so there is nothing to time")
        search.compile_ahead()
        for build in internal_builds:
            build.wait()

        runner = self._make_runner(goal, search.plan, search.references)
        preferred = [each for each in search.candidates if old_entry and _matches(each, old_entry)]
        preferred.append(search.candidates[0])  # the default
        try:
            runner.set_up()
            search.run(runner, preferred, progress)
            self._record_wrong_results(recipe, search.candidates)
            winner = choose_winner(search, runner, preferred, partial(self._check_cases, recipe))
        except KbuildError:
            runner.take_down()
            raise
        runner.take_down()  # This is not in a `finally`, so that Ctrl-C never waits for the GPU.
        if winner is None:
            raise no_winner(search.candidates)

        outcome.winner = winner
        self._flag_suspects(search.plan, search.candidates)
        assert winner.program and winner.final
        program = winner.program
        entry = make_entry(program.plan, goal.case, program.built, winner.final.median_us, lock)
        outcome.lock_changed = update_lock(lock, partial(_with_entry, goal, entry))

    def _make_runner(
        self, goal: Goal, plan: Plan, references: Sequence[ReferenceProgram]
    ) -> CandidateRunner:
        project = goal.recipe.project
        if self._ceilings is None:
            self._ceilings = Ceilings(self._worker, self._builder, goal.target, project)
        options = self._options
        method = TimingMethod(self._ceilings.flush, False, options.max_seconds, options.time_limit)
        fingerprint = self._internal_kernels(goal).program(FINGERPRINT, n=1)
        return CandidateRunner(self._worker, RunnerSetup(plan, method, fingerprint, references))

    def _flag_suspects(self, plan: Plan, candidates: list[Candidate]) -> None:
        """Mark the candidates whose times are shorter than the card's ceilings allow."""
        assert self._ceilings
        with contextlib.suppress(CannotRun):  # The card may lack the memory to measure them.
            floor = self._ceilings.floor(plan)
            for candidate in candidates:
                us = candidate.final.median_us if candidate.final else candidate.us
                candidate.is_suspect = us is not None and floor.makes_suspect(us)

    def _check_cases(self, recipe: Recipe, program: Program) -> None:
        """Verify a winner on `cases` and the added ones, since it also serves untuned shapes."""
        plan = program.plan
        config = configure(recipe, {**plan.config.variants, **plan.config.params}, plan.config.arch)
        key = (program.built.entry.key, config.label)
        if key in self._cases_passed:
            return
        cases = select_cases(recipe, recipe.cases, {}, config.choices, all_params=True)
        build, references = Build(config, program.built), ReferenceBuilder(self._builder)
        without_case = Trial(recipe, config, build=build, references=references)
        trials = [without_case.with_case(case, plan.target, plan.seed) for case in cases]

        runner = TrialRunner(self._worker, self._recorder, self._options.time_limit)
        self._recorder.watch()
        done = []
        for trial in itertools.chain(
            map(runner.run, trials), run_added_trials(trials, (), runner.run)
        ):
            done.append(trial)
            if trial.error and trial.is_wrong:
                self._recorder.record([trial], is_complete=False)
                message = f"for {describe(trial.case or {})}, {trial.error.message}"
                raise type(trial.error)(message)
            if trial.program and trial.error:
                raise trial.error
        self._cases_passed.add(key)
        if trials and all(trial.program for trial in trials):
            self._recorder.record(done, is_complete=True)

    def _record_wrong_results(self, recipe: Recipe, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            program = candidate.program
            if program and candidate.status in ("wrong", "fault"):
                plan, error = program.plan, CheckFailed(candidate.reason)
                build = Build(plan.config, program.built)
                trial = Trial(recipe, plan.config, plan.case, build, program, error)
                self._recorder.record([trial], is_complete=False)


def _matches(candidate: Candidate, entry: LockEntry) -> bool:
    chosen: Mapping[str, object] = {**entry.params, **entry.schedule}
    return all(chosen.get(name, "auto") == value for name, value in candidate.choices.items())


def _with_entry(goal: Goal, new: LockEntry, items: list[LockItem]) -> list[LockItem]:
    """Return the lock's entries with `new` as the goal's entry.

    An entry that differs only by a small change of its time is kept, so that the diff stays empty.
    """
    replaced = [i for i in items if isinstance(i, LockEntry) and is_entry_for(i, goal)]
    others = [item for item in items if item not in replaced]
    for old in replaced:
        is_same_choice = old == replace(new, median_us=old.median_us)
        if is_same_choice and abs(old.median_us / new.median_us - 1) < _NOTABLE_CHANGE:
            return [*others, old]
    return [*others, new]
