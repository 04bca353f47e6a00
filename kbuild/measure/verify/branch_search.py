"""Search, with the CPU device's coverage, for cases that send a branch its other way."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from kbuild.build.ptx.parser import parse_ptx
from kbuild.device.observations import BranchWay
from kbuild.measure.verify.branch_hints import BranchHints, Slicer
from kbuild.measure.verify.conditions import Conditions
from kbuild.measure.verify.coverage import own_line
from kbuild.measure.verify.edges import LimitedPlanner, PlanFor, largest_buffer
from kbuild.measure.verify.forward import find_forward
from kbuild.measure.verify.neighbours import QUICK, cost, rank_for_search
from kbuild.measure.verify.python import python_texts
from kbuild.measure.verify.reference_recipe import names_recipe
from kbuild.measure.verify.size_limits import largest_listed
from kbuild.measure.verify.trials import Trial
from kbuild.measure.verify.variations import Variation, identity, resized_like
from kbuild.plan.artifact import Place
from kbuild.plan.plan import Plan, PlannedLaunch
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Recipe
from kbuild.runtime.rounding import cdiv

BRANCH = "a branch not yet taken"

# These are costs, as `neighbours.cost` gives them.
_MOST_FOR_A_GUESS = 2 * QUICK
_MOST_FOR_A_CASE = 1 << 22  # if the branch itself names the size, or a grid takes another turn
_MOST_IN_ALL = 1 << 23
_MOST_CASES = 24
_MOST_PLANS = 600
_LEAST_STEP = 8  # A smaller constant is more likely the size of an element.
_HUGE = 1 << 22  # A grid that is the same at this size and at twice that has stopped growing.


class BranchSearch:
    def __init__(self, done: Sequence[Trial], fixed: Collection[str], plan_for: PlanFor) -> None:
        """`done` are one configuration's trials. The caller adds each new one as it is run."""
        self._done = done
        self._fixed = fixed
        self._plan_for = LimitedPlanner(plan_for, _MOST_PLANS)
        program = next(trial.program for trial in done if trial.program)
        self._reached: set[BranchWay] = set()
        self._built = program.built
        self._config = program.plan.config
        self._conditions = Conditions(self._config)
        module = cache(lambda: parse_ptx(self._built.artifact.ptx))
        self._slicer = cache(lambda symbol: Slicer(module().functions[symbol]))

    def cases(self) -> Iterator[Variation]:
        """Yield a case for each branch in turn, until each is taken or has no more to try."""
        tried = {identity(trial.program.plan) for trial in self._done if trial.program}
        candidates: dict[BranchWay, Iterator[Plan]] = {}
        reached = self._reached
        counted = 0
        cases_left, cost_left = _MOST_CASES, _MOST_IN_ALL
        while cases_left and not any(trial.error for trial in self._done):
            for trial in self._done[counted:]:
                reached.update(trial.reached_ways)
            counted = len(self._done)
            for way in sorted(reached, key=lambda way: way.number):
                if _other(way) not in reached and _other(way) not in candidates:
                    candidates[_other(way)] = self._candidates(way)
            for goal in [way for way in candidates if way not in reached]:
                plans = candidates[goal] = candidates.pop(goal)  # its next turn comes last
                fresh = (each for each in plans if identity(each) not in tried)
                if plan := next((each for each in fresh if cost(each) <= cost_left), None):
                    break
            else:
                return
            tried.add(identity(plan))
            cases_left -= 1
            cost_left -= cost(plan)
            yield Variation(BRANCH, plan.case)

    def _candidates(self, taken: BranchWay) -> Iterator[Plan]:
        """Yield changes to a case that takes this way, which may make it take the other."""
        if not own_line(self._built, taken.place[:1]):
            return
        programs = [t.program for t in self._done if t.program and taken in t.reached_ways]
        program = min(programs, key=lambda program: rank_for_search(program.plan))
        base, recipe = program.plan, self._config.recipe
        hints = self._slicer(taken.function).hints(taken.place)
        pairs = zip(base.launches, program.launches, strict=True)
        launch = next((a for a, b in pairs if b.function.symbol == taken.function), None)
        # A function that is not inlined may be passed anything.
        inputs = self._inputs(launch, hints) if launch else set(recipe.dimensions)
        for name in recipe.scalars:
            if inputs == {name} and name not in (*self._fixed, *recipe.dimensions):
                cases = ({**base.case, name: v} for v in self._scalars(base, name, hints))
                yield from filter(None, map(self._plan_for, cases))
        dimensions = [n for n in recipe.dimensions if n in inputs and n not in self._fixed]
        if launch and "%nctaid" in hints.special_registers:
            for name in dimensions:
                yield from self._sized(
                    base, name, self._turns(base, launch, name), _MOST_FOR_A_CASE
                )
        equal = {number for number in hints.equal_to if isinstance(number, int)}
        named = [size + step for size in sorted(hints.bounds | equal) for step in (0, 1)]
        if self._is_one_way(taken.place):  # such as a loop over chunks, whose step is a constant
            steps = [size for size in sorted(hints.operands) if size > _LEAST_STEP]
            named += [turns * step + 1 for step in steps for turns in (2, 1)]
        for name in dimensions:
            yield from self._sized(base, name, [n for n in named if n > 2], _MOST_FOR_A_CASE)
        for name in dimensions:
            yield from self._sized(base, name, self._guesses(base, name, hints), _MOST_FOR_A_GUESS)

    def _is_one_way(self, place: Place) -> bool:
        """An unrolled loop has many branches at one place, and then some have gone both ways."""
        ways = {way for way in self._reached if way.place == place}
        return not any(_other(way) in ways for way in ways)

    def _inputs(self, launch: PlannedLaunch, hints: BranchHints) -> set[str]:
        """Return the dimensions and scalars that may move a branch of this launch's kernel."""
        spec = launch.spec
        exprs = hints.arguments(self._config.recipe, spec)
        if hints.special_registers & {"%ctaid", "%nctaid"}:
            exprs += spec.grid
        if "%ntid" in hints.special_registers:
            exprs += spec.block
        return {name for expr in exprs for name in self._conditions.inputs_of(expr.tree)}

    def _sized(self, base: Plan, name: str, sizes: Sequence[int], most: int) -> Iterator[Plan]:
        for size in sizes:
            plan = resized_like(base, name, size, self._plan_for) if size <= most else None
            if plan and cost(plan) <= most:
                yield plan

    def _turns(self, base: Plan, launch: PlannedLaunch, name: str) -> list[int]:
        """Return sizes at which a grid that has stopped growing should take another turn."""
        plans = [resized_like(base, name, size, self._plan_for) for size in (_HUGE, 2 * _HUGE)]
        launches = [e for plan in plans if plan for e in plan.launches if e.spec is launch.spec]
        if len(launches) == 2 and launches[0].grid == launches[1].grid:
            launch = launches[0]
        elif launches or any(name in self._conditions.inputs_of(e.tree) for e in launch.spec.grid):
            return []
        blocks = math.prod(launch.grid)
        threads = blocks * math.prod(launch.block)
        elements_in_each = max(1, largest_buffer(base) // max(1, int(base.values[name])))
        # The work may go to blocks, to warps, or to threads that each take a vector or several.
        sizes = [blocks, threads // 32, threads]
        sizes += [cdiv(threads * items, elements_in_each) for items in (1, 4, 16)]
        return sorted({2 * size + 3 for size in sizes if 2 * size > int(base.values[name])})

    def _guesses(self, base: Plan, name: str, hints: BranchHints) -> list[int]:
        """Return other remainders and magnitudes, up to the largest size that the recipe lists."""
        own = int(base.values[name])
        near = [size + 1 for size in sorted(hints.operands) if size > _LEAST_STEP]
        sizes = [*near, 4 * own + 3, own + 1, own + 2, own + 3, 16 * own + 5, 64 * own + 7]
        return [size for size in sizes if size <= largest_listed(self._config.recipe, name)]

    def _scalars(self, base: Plan, name: str, hints: BranchHints) -> list[Value]:
        """Return values for a scalar that the branch tests, if the reference heeds it too."""
        recipe = self._config.recipe
        own = base.values[name]
        if not _is_in_reference(find_forward(recipe) or recipe, name):
            return []
        kind = self._config.dtype(recipe.scalars[name]).kind
        if kind == "bool":
            return [not own]
        equal = sorted(number for number in hints.equal_to if math.isfinite(number))
        if kind == "float":
            return [number for number in equal if isinstance(number, float)]
        largest = max(int(own), largest_listed(recipe, name))
        values = [int(number) + (number == own) for number in equal]
        values += [n + step for n in sorted(hints.bounds) for step in (0, 1) if n + step <= largest]
        # A flag or a mode may be 0, but a kernel is seldom meant for a count of 0.
        return [value for value in values if value > 0 or (value == 0 and largest <= 2)]


def _other(way: BranchWay) -> BranchWay:
    return way._replace(is_taken=not way.is_taken)


def _is_in_reference(recipe: Recipe, name: str) -> bool:
    codes = [recipe.reference.get(arg.name) for arg in recipe.args if arg.is_output]
    if any(code is None or names_recipe(code) for code in codes):
        return True  # There is no Python that might ignore it.
    texts = [code.text for code in recipe.reference.values()]
    texts += [text.decode(errors="replace") for text in python_texts(recipe).values()]
    return any(re.search(rf"\b{re.escape(name)}\b", text) for text in texts)
