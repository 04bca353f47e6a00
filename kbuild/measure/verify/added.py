"""The cases that kbuild runs after a recipe's own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from kbuild.base.errors import RecipeError
from kbuild.device.protocol import TimedOut
from kbuild.measure.verify.data import DISTRIBUTIONS, source_of
from kbuild.measure.verify.edges import EDGE_SIZE, edge_cases
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.trials import Trial
from kbuild.measure.verify.variations import ABSENT, GIVEN, variations
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case


def run_added_trials(
    listed: Sequence[Trial], fixed: Collection[str], run: Callable[[Trial], Trial]
) -> Iterator[Trial]:
    """Run edge sizes, and then variations of what has passed. Names in `fixed` do not vary.

    `listed` are the trials of the recipe's own cases, which have been run.
    """
    ready = [trial for trial in listed if trial.program]
    if not ready:
        return
    done = list(listed)

    def plan_for(case: Case) -> Plan | None:
        program = ready[0].vary(case).program
        return program.plan if program else None

    def added() -> Iterator[tuple[str, Case]]:
        yield from ((EDGE_SIZE, case) for case in edge_cases(_plans(ready), fixed, plan_for))
        dimensions = ready[0].recipe.dimensions
        if not dimensions or not all(name in fixed for name in dimensions):
            passed = [trial for trial in done if not trial.error]
            yield from variations(_plans(passed), fixed, plan_for, _repeatable_inputs)

    for purpose, case in added():
        if any(isinstance(trial.error, TimedOut) for trial in done):
            return  # each of the rest could cost the whole time limit, and the verdict is known
        trial = run(replace(ready[0].vary(case), added_for=purpose))
        # Data and references may be written for the recipe's own sizes and values only. But a
        # caller may always leave out an optional buffer, so they must allow for that.
        if purpose in (ABSENT, GIVEN) or not isinstance(trial.error, RecipeError):
            done.append(trial)
            yield trial


def _repeatable_inputs(plan: Plan) -> set[str]:
    """Return the inputs that keep their meaning if one row stands for all.

    Computed data, such as a permutation, may not. Nor does a result that a backward is given.
    """
    names = {buffer.name for buffer in plan.inputs}
    for each in (plan, *forward_plans(plan)[:1]):
        for buffer in each.arguments:
            if buffer.arg.is_output or source_of(buffer, "normal") not in DISTRIBUTIONS:
                names.discard(buffer.name)
    return names


def _plans(trials: Sequence[Trial]) -> list[Plan]:
    return [trial.program.plan for trial in trials if trial.program]
