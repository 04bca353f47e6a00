"""Tune every `bench` case of a selection, and write the winners to the lock."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, RecipeError
from kbuild.build.builder import Builder
from kbuild.build.lock_audit import make_winner
from kbuild.build.pool import CompilePool
from kbuild.build.results import Build
from kbuild.device.program import Program
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.ceilings import Ceilings, own_config, own_program
from kbuild.measure.bench.timing import TimingMethod
from kbuild.measure.tune.finals import decide
from kbuild.measure.tune.goals import holds_slot
from kbuild.measure.tune.records import Records
from kbuild.measure.tune.result import MISBEHAVED, Candidate, TuneOutcome
from kbuild.measure.tune.runner import CandidateRunner, RunnerSetup
from kbuild.measure.tune.search import Progress, Search, TuneOptions
from kbuild.measure.tune.space import Goal
from kbuild.measure.verify.check import check, require_reference
from kbuild.measure.verify.run import edge_trials
from kbuild.measure.verify.trials import Trial
from kbuild.measure.verify.verdicts import VerdictStore
from kbuild.plan.config import configure
from kbuild.plan.lock.choose import lock_path
from kbuild.plan.lock.file import LockEntry, read_lock, update_lock
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe, select_cases
from kbuild.recipe.model import Recipe

FINGERPRINT = "internal/fingerprint"


class Tuner:
    def __init__(
        self, builder: Builder, remote: DeviceWorker, pool: CompilePool, options: TuneOptions
    ) -> None:
        self._builder, self._remote, self._pool, self._options = builder, remote, pool, options
        self._ceilings: Ceilings | None = None
        self._cases_passed: set[tuple[str, str]] = set()

    def survey(self, goal: Goal) -> TuneOutcome:
        """The space, pruned by planning alone."""
        search = Search(goal, self._builder, self._pool, self._records(goal), self._options)
        return TuneOutcome(goal, search.candidates, "guided" if search.guide else "whole")

    def _records(self, goal: Goal) -> Records:
        config = own_config(FINGERPRINT, goal.recipe.project, goal.target, {})
        return Records(self._builder.cache_dir(config), goal)

    def tune(self, goal: Goal, progress: Progress) -> TuneOutcome:
        started, outcome = time.monotonic(), TuneOutcome(goal)
        try:
            self._tune(goal, outcome, progress)
        except KbuildError as error:
            outcome.error = error
            self._pool.drain()
        outcome.seconds = time.monotonic() - started
        if outcome.winner and not outcome.error:
            names = {"recipe": goal.recipe.name, "variants": goal.variants}
            self._records(goal).keep_summary({**names, **outcome.as_json()})
        return outcome

    def _tune(self, goal: Goal, outcome: TuneOutcome, progress: Progress) -> None:
        recipe, options, builder = goal.recipe, self._options, self._builder
        lock = lock_path(recipe)
        incumbent = next((w for w in read_lock(lock) if holds_slot(w, goal)), None)
        own = replace(builder, compiler=None)
        tools = [
            own.start(own_config(file, recipe.project, goal.target, {}), self._pool)
            for file in ("ceilings/read", FINGERPRINT, "ceilings/copy")
        ]
        search = Search(goal, builder, self._pool, self._records(goal), options)
        outcome.candidates, outcome.strategy = (
            search.candidates,
            "guided" if search.guide else "whole",
        )
        if search.plan is None:
            raise _no_winner(search.candidates)
        require_reference(search.plan)
        if not search.plan.launches:
            raise CannotRun("this case launches nothing, so there is nothing to time")
        search.compile_ahead()
        for tool in tools:
            tool.wait()
        self._ceilings = self._ceilings or Ceilings(self._remote, own, goal.target, recipe.project)
        method = TimingMethod(self._ceilings.sweep, False, options.max_seconds, options.time_limit)
        hasher = own_program(FINGERPRINT, own, recipe.project, goal.target, {"n": 1})
        stand = CandidateRunner(self._remote, RunnerSetup(search.plan, method, hasher))
        favoured = [c for c in search.candidates if incumbent and _is_entry(c, incumbent)]
        favoured.append(search.candidates[0])
        try:
            stand.set_up()
            search.run(stand, favoured, progress)
            winner = decide(search, stand, favoured, lambda p: self._check_cases(recipe, p))
        except KbuildError:
            stand.take_down()
            raise
        stand.take_down()
        if winner is None:
            raise _no_winner(search.candidates)
        assert winner.program and winner.final
        outcome.winner, program = winner, winner.program
        self._flag_suspects(search.plan, search.candidates)
        entry = make_winner(program.plan, goal.case, program.built, winner.final.median_us, lock)

        def with_entry(old: list[LockEntry]) -> list[LockEntry]:
            # A time that has only wandered is left as it is, so that the diff stays empty.
            same = (w for w in old if w == replace(entry, median_us=w.median_us))
            kept = next((w for w in same if abs(w.median_us / entry.median_us - 1) < 0.1), entry)
            return [*(w for w in old if not holds_slot(w, goal)), kept]

        outcome.lock_changed = update_lock(lock, with_entry)

    def _flag_suspects(self, plan: Plan, candidates: list[Candidate]) -> None:
        assert self._ceilings
        with contextlib.suppress(CannotRun):  # the card has no room for measuring its ceilings
            floor = self._ceilings.floor(plan)
            for each in candidates:
                us = each.final.median_us if each.final else each.us
                each.is_suspect = us is not None and floor.makes_suspect(us)

    def _check_cases(self, recipe: Recipe, program: Program) -> None:
        """A winner also serves untuned shapes, so it must pass `cases` and their edges."""
        plan = program.plan
        config = configure(recipe, {**plan.config.variants, **plan.config.params}, plan.config.arch)
        if (key := (program.built.entry.key, config.label)) in self._cases_passed:
            return
        cases = select_cases(recipe, recipe.cases, {}, config.choices, all_params=True)
        blank = Trial(recipe, config, build=Build(config, program.built))
        trials = [blank.with_case(case, plan.target, plan.seed) for case in cases]
        for trial in (*trials, *edge_trials(trials, ())):
            try:
                if trial.program:
                    self._remote.call(check, trial.program, self._options.time_limit)
            except RecipeError:
                if not trial.is_edge:
                    raise
            except CheckFailed as error:
                raise type(error)(f"for {describe(trial.case or {})}, {error.message}") from None
        self._cases_passed.add(key)
        if trials and all(trial.program for trial in trials):
            VerdictStore(recipe, config, program.built).note_pass(self._remote.name)


def _is_entry(candidate: Candidate, winner: LockEntry) -> bool:
    chosen: Mapping[str, object] = {**winner.params, **winner.schedule}
    return all(chosen.get(name, "auto") == value for name, value in candidate.choices.items())


def _no_winner(candidates: list[Candidate]) -> KbuildError:
    """With the most telling of the reasons."""
    order = (*MISBEHAVED, "failed", "pruned")
    first = min((c for c in candidates if c.status in order), key=lambda c: order.index(c.status))
    cause = first.error or CheckFailed(first.reason)
    subject = describe(first.choices) or "the only one"
    kind = CheckFailed if first.status in MISBEHAVED else type(cause)
    return kind(f"no candidate can win; {subject}: {cause.message}", cause.where, cause.hint)
