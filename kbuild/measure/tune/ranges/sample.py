"""The shapes at which a rule's candidates are timed, and those that are held out of its fit."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, KbuildError, RecipeError
from kbuild.hardware.target import Target
from kbuild.plan.config import Config
from kbuild.plan.planner.evaluate import make_plan
from kbuild.recipe.cases import Settings, bindable, describe, multiply, read_settings, select_cases
from kbuild.recipe.model import Case, Recipe
from kbuild.recipe.sampling import draw_shapes, read_shape_file

DEFAULT_SAMPLES = 150
_HOLD_OUT_EVERY = 5
_MOST_REFUSALS = 200  # of drawn shapes, one after another
_RARE_SHARE = 0.05  # If fewer of the draws come up only once, they cover all that is likely.


@dataclass(frozen=True)
class ShapeOptions:
    """What the command line says about the shapes."""

    file: Path | None = None
    family: str | None = None
    samples: int | None = None


@dataclass(frozen=True)
class SampledShape:
    case: Case
    weight: int  # how often it came up
    is_held_out: bool


@dataclass(frozen=True)
class Sample:
    shapes: Sequence[SampledShape]  # Any first few are a fair sample too.
    is_exhaustive: bool  # whether these are all the shapes that matter
    left_out: Sequence[str]  # why each of a file's other shapes cannot be timed


class Sampler:
    def __init__(
        self,
        recipe: Recipe,
        settings: Settings,
        configs: Sequence[Config],
        target: Target,
        seed: int,
    ) -> None:
        """`configs` has each candidate's, for the variant that is timed."""
        self._recipe = recipe
        self._configs = configs
        self._target = target
        self._seed = seed
        self._variants = configs[0].variants
        names = [n for n in bindable(recipe) if n not in (*recipe.variants, *recipe.params)]
        self._settings = multiply(read_settings(recipe, settings, names))
        chosen = {**self._variants, **recipe.default_params}
        self._bench = select_cases(recipe, recipe.bench, {}, chosen)
        # A scalar that a shape leaves out is as in the first `bench` case.
        first = self._bench[0] if self._bench else {}
        self._scalars = {name: first[name] for name in recipe.scalars if name in first}

    def _cases(self, shape: Case) -> list[Case]:
        """Return a shape as --set changes it, with its names in the recipe's order."""
        names = [name for name in bindable(self._recipe) if name not in self._variants]
        cases = ({**self._scalars, **shape, **given} for given in self._settings)
        return [{name: case[name] for name in names if name in case} for case in cases]

    def _refusal(self, case: Case) -> KbuildError | None:
        """Return why no candidate can be timed at this case, if none can."""
        errors: list[KbuildError] = []
        for config in self._configs:
            try:
                if make_plan(config, case, self._target, self._seed).launches:
                    return None
                return CannotRun("it launches nothing")
            except RecipeError as error:
                errors.append(error)
        return errors[0]

    def draw(self, count: int, family: str | None) -> Sample:
        """Draw from the recipe's ranges. With no family, the `bench` cases are fitted too."""
        refusals = 0

        def accepts(shape: Case) -> bool:
            nonlocal refusals
            error = next(filter(None, map(self._refusal, self._cases(shape))), None)
            refusals = refusals + 1 if error else 0
            if error and refusals >= _MOST_REFUSALS:
                message = f"{refusals} drawn shapes in a row cannot be timed: {error.message}"
                hint = "give [[shapes]] a `step` or a `require`, so that they suit the recipe"
                raise RecipeError(message, error.where or self._recipe.shapes[0].where, hint)
            return error is None

        # `bench` draws from the plain seed, so no sweep times the very shapes that were fitted.
        drawn = draw_shapes(self._recipe, count, f"tune {self._seed}", family, accepts)
        counted = _counted(case for shape in drawn for case in self._cases(shape))
        is_exhaustive = sum(weight == 1 for _, weight in counted) < _RARE_SHARE * count
        seen = {describe(case) for case, _ in counted}
        bench = [] if family else [case for each in self._bench for case in self._cases(each)]
        shapes = [
            SampledShape(case, 1, is_held_out=False)
            for case, _ in _counted(bench)
            if describe(case) not in seen and not self._refusal(case)
        ]
        return Sample([*shapes, *_with_some_held_out(counted)], is_exhaustive, [])

    def read(self, path: Path, most: int) -> Sample | None:
        """Take up to `most` of a file's shapes. Return None if it has none for this variant."""
        own = {n: v for n, v in self._variants.items() if n not in self._recipe.tuning.same_for}
        lines = read_shape_file(self._recipe, path)
        lines = [line for line in lines if all(line.get(n, v) == v for n, v in own.items())]
        if not lines:
            return None
        counted = _counted(case for line in lines for case in self._cases(line))

        def random_rank(pair: tuple[Case, int]) -> float:
            """A heavier shape tends to come earlier, wherever it is in the file."""
            draw = random.Random(f"{self._seed} {describe(pair[0])}").random()
            return -math.log1p(-draw) / pair[1]

        taken: list[tuple[Case, int]] = []
        left_out: list[str] = []
        for case, weight in sorted(counted, key=random_rank):
            if len(taken) == most:
                return Sample(_with_some_held_out(taken), False, left_out)
            if error := self._refusal(case):
                left_out.append(f"{describe(case)} is left out: {error.message}")
            else:
                taken.append((case, weight))
        if not taken:
            raise RecipeError(f"none of the file's shapes can be timed; {left_out[0]}")
        return Sample(_with_some_held_out(taken), True, left_out)


def _counted(cases: Iterable[Case]) -> list[tuple[Case, int]]:
    """Return each distinct case, with how often it comes."""
    labelled = [(describe(case), case) for case in cases]
    counts = Counter(label for label, _ in labelled)
    return [(case, counts[label]) for label, case in dict(labelled).items()]


def _with_some_held_out(counted: Sequence[tuple[Case, int]]) -> list[SampledShape]:
    return [
        SampledShape(case, weight, is_held_out=number % _HOLD_OUT_EVERY == 0)
        for number, (case, weight) in enumerate(counted, 1)
    ]
