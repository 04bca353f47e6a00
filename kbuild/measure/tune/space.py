"""Enumerate and plan the choices that the tuner has for one variant and case."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kbuild.base.errors import KbuildError
from kbuild.hardware.target import Arch, Target
from kbuild.plan.config import configure
from kbuild.plan.digest import plan_digest
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.recipe.cases import Settings, describe, read_settings
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Recipe

MAX_POINTS = 20_000  # a larger space is sampled at this many points


@dataclass(frozen=True)
class Goal:
    """One variant of a recipe at one case on one card, and the values to try for each choice."""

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
    """One value on each axis. It has exactly one of `plan`, `error` and `duplicate_of`."""

    choices: Mapping[str, Value]
    plan: Plan | None = None
    error: KbuildError | None = None
    duplicate_of: Point | None = None  # an earlier point with the same params and launches


def make_axes(
    recipe: Recipe, settings: Settings, pinned: Mapping[str, Value]
) -> dict[str, Sequence[Value]]:
    """Return the values to try for each param and knob.

    Values from --set come first, then the one that the case pins, and then the recipe's list.
    """
    axes: dict[str, Sequence[Value]] = {**recipe.params, **recipe.knobs}
    from_settings = read_settings(recipe, settings, axes)
    for name, value in pinned.items():
        axes[name] = [value]
    for name, values in from_settings.items():
        axes[name] = list(dict.fromkeys(value for value in values if not isinstance(value, Data)))
    return axes


def coordinates(axes: Mapping[str, Sequence[Value]], seed: int) -> Iterable[tuple[int, ...]]:
    """Return each point's index on every axis. The first is the origin, which is the default."""
    sizes = [len(values) for values in axes.values()]
    if math.prod(sizes) <= MAX_POINTS:
        return itertools.product(*map(range, sizes))
    generator = random.Random(seed)
    origin = (0,) * len(sizes)
    drawn = [tuple(generator.randrange(size) for size in sizes) for _ in range(MAX_POINTS)]
    return list(dict.fromkeys([origin, *drawn]))[:MAX_POINTS]


def explore(goal: Goal, seed: int) -> list[Point]:
    """Plan each point: the default first, and then in order of how many choices differ from it."""
    points: list[Point] = []
    seen: dict[tuple[str, str], Point] = {}
    for indices in sorted(coordinates(goal.axes, seed), key=lambda each: len(each) - each.count(0)):
        choices = {
            name: values[index]
            for (name, values), index in zip(goal.axes.items(), indices, strict=True)
        }
        try:
            config = configure(goal.recipe, {**goal.variants, **choices}, goal.arch)
            plan = make_plan(config, goal.case, goal.target, seed)
        except KbuildError as error:
            points.append(Point(choices, error=error))
            continue
        key = (describe(config.params), plan_digest(plan))
        if key in seen:
            points.append(Point(choices, duplicate_of=seen[key]))
        else:
            seen[key] = Point(choices, plan)
            points.append(seen[key])
    return points
