"""The choices open to the tuner for one variant and case, less those that planning rules out."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kbuild.base.errors import KbuildError
from kbuild.hardware.target import Arch, Target
from kbuild.plan.config import configure
from kbuild.plan.plan import Plan, make_plan
from kbuild.recipe.cases import Settings, describe, read_settings
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Recipe

MOST_POINTS = 20_000  # of a larger space, this many are drawn


@dataclass(frozen=True)
class Goal:
    """What one search is for."""

    recipe: Recipe
    variants: Mapping[str, Value]
    case: Case
    arch: Arch
    target: Target
    axes: Mapping[str, Sequence[Value]]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))


@dataclass(frozen=True)
class Point:
    choices: Mapping[str, Value]
    plan: Plan | None = None
    error: KbuildError | None = None
    twin: Point | None = None  # an earlier point with the same params and launches


def make_axes(
    recipe: Recipe, settings: Settings, pinned: Mapping[str, Value]
) -> dict[str, Sequence[Value]]:
    """Each param's and knob's values: from --set, else from the case, else the recipe's."""
    listed = {**recipe.params, **recipe.knobs}
    given = {
        name: list(dict.fromkeys(value for value in values if not isinstance(value, Data)))
        for name, values in read_settings(recipe, settings, listed).items()
    }
    return {**listed, **{name: [value] for name, value in pinned.items()}, **given}


def _rows(goal: Goal, seed: int) -> Iterable[tuple[int, ...]]:
    sizes = [len(values) for values in goal.axes.values()]
    if goal.size <= MOST_POINTS:
        return itertools.product(*map(range, sizes))
    draw = random.Random(seed)
    rows = [(0,) * len(sizes), *(tuple(map(draw.randrange, sizes)) for _ in range(MOST_POINTS))]
    return list(dict.fromkeys(rows))[:MOST_POINTS]


def explore(goal: Goal, seed: int) -> list[Point]:
    """The default first, and then by how many choices differ from it."""
    points: list[Point] = []
    seen: dict[tuple[str, str], Point] = {}
    for row in sorted(_rows(goal, seed), key=lambda row: sum(map(bool, row))):
        choices = {
            name: values[i] for (name, values), i in zip(goal.axes.items(), row, strict=True)
        }
        try:
            config = configure(goal.recipe, {**goal.variants, **choices}, goal.arch)
            plan = make_plan(config, goal.case, goal.target, seed)
        except KbuildError as error:
            points.append(Point(choices, error=error))
            continue
        point = Point(choices, plan)
        first = seen.setdefault((describe(config.params), plan.digest()), point)
        points.append(point if first is point else Point(choices, twin=first))
    return points
