"""The cases that kbuild runs after a recipe's own. Each search proposes some, and they run here."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from kbuild.base.errors import KbuildError, RecipeError
from kbuild.device.program import Program
from kbuild.device.protocol import TimedOut
from kbuild.measure.verify.alignment import (
    MISALIGNED_POINTERS,
    is_misaligned_access,
    misaligned_cases,
    needed_alignments,
)
from kbuild.measure.verify.branch_search import BRANCH, BranchSearch
from kbuild.measure.verify.condition_search import CONDITION, LAUNCH, condition_cases
from kbuild.measure.verify.data import DISTRIBUTIONS, USUAL_DATA, source_of
from kbuild.measure.verify.edges import EDGE_SIZE, edge_cases
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.neighbours import alignments_of, cost, powers_of_two, with_alignments
from kbuild.measure.verify.reference_recipe import ReferenceUnavailable
from kbuild.measure.verify.size_limits import largest_listed, sizes_beyond_design, unlisted_sizes
from kbuild.measure.verify.trials import LOCK_CHOICE, Trial
from kbuild.measure.verify.variations import (
    ABSENT,
    GIVEN,
    MISALIGNED,
    PADDED,
    TRANSPOSED,
    ZERO,
    Variation,
    identity,
    variations,
)
from kbuild.measure.verify.wide import suits_wide_data
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case
from kbuild.runtime.work import ALIGNMENT

_GUESSES = (MISALIGNED_POINTERS, BRANCH)
_SECONDS_AFTER_A_FAILURE = 20  # The verdict is known, and a wrong result is slow to judge.
_LARGE = 1 << 18  # A found case that costs more is launched only once, and is not varied.


def run_added_trials(
    listed: Sequence[Trial], fixed: Collection[str], run: Callable[[Trial], Trial]
) -> Iterator[Trial]:
    """Search for cases and run them. Names in `fixed` do not vary.

    `listed` are the trials of the recipe's own cases, which have been run.
    """
    if any(trial.program for trial in listed):
        yield from _AddedTrials(listed, fixed, run).run_all()


class _AddedTrials:
    def __init__(
        self, listed: Sequence[Trial], fixed: Collection[str], run: Callable[[Trial], Trial]
    ) -> None:
        self._first = next(trial for trial in listed if trial.program)
        self._fixed = fixed
        self._run = run
        self._listed = listed
        self._done = list(listed)
        self._planned: dict[str, Plan | None] = {}
        self._seen = set(map(identity, _plans(listed)))
        self._reached = {part for trial in listed for part in _reached_by(trial)}

    def run_all(self) -> Iterator[Trial]:
        deadline = math.inf
        for purpose, case in self._proposals():
            if any(trial.is_wrong for trial in self._done):
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
            if time.monotonic() > deadline:
                return
            if any(isinstance(trial.error, TimedOut) for trial in self._done):
                return  # each of the rest could cost the whole time limit, and the verdict is known
            if trial := self._attempt(purpose, case):
                reached = _reached_by(trial)
                if purpose in _GUESSES and not trial.error and reached <= self._reached:
                    trial = replace(trial, is_redundant=True)
                self._reached |= reached
                self._done.append(trial)
                yield trial

    def _proposals(self) -> Iterator[Variation]:
        """Yield cases one by one. Each search starts from what has been run before it."""
        fixed, done = self._fixed, self._done
        if self._first.added_for == LOCK_CHOICE and self._first.config and self._first.config.knobs:
            return  # Its artifact is searched with the default schedule.
        for case in edge_cases(_plans(done), fixed, self._plan_for):
            yield Variation(EDGE_SIZE, case)
        dimensions = self._first.recipe.dimensions
        if dimensions and all(name in fixed for name in dimensions):
            return
        yield from self._layouts(_passed(done), is_thorough=True)
        before = len(done)
        kernels = {launch.kernel for plan in _plans(done) for launch in plan.launches}
        yield from condition_cases(_plans(done), fixed, self._plan_for)
        with_new_kernels = [
            plan
            for plan in _passed(done[before:])
            if cost(plan) <= _LARGE and any(e.kernel not in kernels for e in plan.launches)
        ]
        yield from self._layouts(with_new_kernels, is_thorough=False)
        yield from BranchSearch(done, fixed, self._plan_for).cases()

    def _layouts(self, plans: Sequence[Plan], is_thorough: bool) -> Iterator[Variation]:
        yield from variations(plans, self._fixed, self._plan_for, _repeatable_inputs, is_thorough)
        yield from misaligned_cases(plans, self._fixed, self._plan_for, is_thorough)

    def _plan_for(self, case: Case) -> Plan | None:
        """Plan a case only once, since the searches come back to the same ones."""
        key = repr(case)  # which tells 1 from 1.0, as equality does not
        if key not in self._planned:
            program = self._first.vary(case).program
            self._planned[key] = program.plan if program else None
        return self._planned[key]

    def _attempt(self, purpose: str, case: Case) -> Trial | None:
        """Run a case, and return its trial unless that says nothing about the kernel."""
        plan = self._plan_for(case)
        if plan:  # Callers will be refused the alignments at which the kernel is known to fault.
            needed = needed_alignments(self._done)
            own = alignments_of(plan)
            raised = {name: needed[name] for name in own if own[name] < needed.get(name, 0)}
            plan = self._plan_for(with_alignments(plan, raised)) if raised else plan
        if plan is None or identity(plan) in self._seen:
            return None
        self._seen.add(identity(plan))
        # The smaller cases have tried the other data, and most guesses reach nothing new.
        is_guess = purpose in _GUESSES
        is_large = (is_guess or purpose in (LAUNCH, CONDITION)) and cost(plan) > _LARGE
        trial = self._run_case(purpose, plan.case, only_once=is_large or is_guess)
        is_a_hit = is_guess and not trial.error and _reached_by(trial) - self._reached
        if is_a_hit and not is_large:
            trial = self._run_case(purpose, plan.case)
        if is_misaligned_access(trial):
            trial = self._with_working_alignments(trial, plan)
        # Data and references may be written for the recipe's own sizes and values only. But a
        # caller may always leave out an optional buffer, so they must allow for that.
        if isinstance(trial.error, RecipeError) and purpose not in (ABSENT, GIVEN):
            return None
        why = trial.error or trial.uncompared
        if isinstance(why, ReferenceUnavailable) and self._may_drop(purpose):
            return Trial(trial.recipe, trial.config, case, uncompared=why, is_redundant=True)
        if trial.error and trial.program and trial.is_wrong:
            if purpose == EDGE_SIZE and (sizes := sizes_beyond_design(trial.program)):
                # With no program, it is neither a pass nor a failure.
                return Trial(trial.recipe, trial.config, is_redundant=True, fails_at=sizes)
            if purpose in (BRANCH, EDGE_SIZE) and not any(each.error for each in self._done):
                _hint_at_limit(trial.error, trial.program)
        return trial

    def _may_drop(self, purpose: str) -> bool:
        """A reference kernel may be meant for fewer sizes. If it takes none, the rest still run."""
        has_compared = any(not (trial.error or trial.uncompared) for trial in self._listed)
        return has_compared and purpose not in (ABSENT, GIVEN)

    def _run_case(self, purpose: str, case: Case, only_once: bool = False) -> Trial:
        # Other sizes and strides of the same code would learn nothing more from other values.
        has_wide_data = purpose not in (EDGE_SIZE, PADDED, MISALIGNED, ZERO, TRANSPOSED)
        trial = self._first.vary(case)
        if purpose == EDGE_SIZE and trial.program:
            has_wide_data = self._is_most_ragged(trial.program.plan)
        trial = replace(trial, added_for=purpose, has_wide_data=has_wide_data)
        return self._run(replace(trial, rounds=1) if only_once else trial)

    def _is_most_ragged(self, plan: Plan) -> bool:
        """Return whether one of a case's sizes is less round than any that has had the wide data.

        A tile's padding, such as 0 for a maximum, may be wrong only for such data.
        """
        earlier = _plans([trial for trial in self._done if trial.has_wide_data])
        earlier = list(filter(suits_wide_data, earlier))
        return any(
            _roundness(plan, name) < min((_roundness(e, name) for e in earlier), default=math.inf)
            for name in plan.config.recipe.dimensions
        )

    def _with_working_alignments(self, faulted: Trial, plan: Plan) -> Trial:
        """Find the least alignments at which a case does not fault, and return its trial with them.

        They are tried from the greatest down, because a fault on a GPU costs a new process.
        """
        wanted = alignments_of(plan)
        working = dict.fromkeys(wanted, ALIGNMENT)
        best = self._run_case(faulted.added_for, with_alignments(plan, working)) if wanted else None
        if best is None or best.error:
            return faulted  # no pointer is to blame
        needed = {}
        for name, least in wanted.items():
            for alignment in reversed(powers_of_two(least, ALIGNMENT)):
                case = with_alignments(plan, {**working, name: alignment})
                trial = self._run_case(faulted.added_for, case)
                if is_misaligned_access(trial):
                    needed[name] = working[name]
                    break
                if trial.is_wrong:
                    return trial
                if not trial.error:
                    best, working[name] = trial, alignment
        return replace(best, alignments=needed) if needed else faulted


def _roundness(plan: Plan, dimension: str) -> float:
    """Return the largest power of two that divides a size. One under 3 has too few values."""
    size = int(plan.values[dimension])
    return size & -size if size > 2 else math.inf


def _reached_by(trial: Trial) -> set[object]:
    """Return the launches that a trial made, the ways that it took, and its findings."""
    launches = trial.program.plan.launches if trial.program else ()
    reached: set[object] = {(launch.kernel, launch.spec) for launch in launches}
    if observed := trial.observed:
        reached |= {*trial.reached_ways, *observed.used_waivers}
        reached.update((warning.kind, warning.where) for warning in observed.warnings)
    return reached


def _hint_at_limit(error: KbuildError, program: Program) -> None:
    """A kernel may fail at a larger size than any listed only because it has a limit."""
    for name in unlisted_sizes(program):
        largest = largest_listed(program.plan.config.recipe, name)
        error.hint = error.hint or (
            f"the recipe lists no `{name}` over {largest}; if the kernel has a limit,"
            f' state it, as in require = ["{name} <= {largest}"]'
        )


def _repeatable_inputs(plan: Plan) -> set[str]:
    """Return the inputs that keep their meaning if one row stands for all.

    Computed data, such as a permutation, may not. Nor does a result that a backward is given.
    """
    names = {buffer.name for buffer in plan.inputs}
    for each in (plan, *forward_plans(plan)[:1]):
        for buffer in each.arguments:
            if buffer.arg.is_output or source_of(buffer, USUAL_DATA) not in DISTRIBUTIONS:
                names.discard(buffer.name)
    return names


def _plans(trials: Sequence[Trial]) -> list[Plan]:
    return [trial.program.plan for trial in trials if trial.program]


def _passed(trials: Sequence[Trial]) -> list[Plan]:
    return _plans([trial for trial in trials if not trial.error])
