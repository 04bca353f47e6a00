"""Another recipe, or another version of this one, made ready for the same case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kbuild.base.errors import Location
from kbuild.build.builder import Builder
from kbuild.measure.verify.trials import ConfigCases, Trial, best_trial
from kbuild.plan.config import configure
from kbuild.plan.plan import Plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import read_binding
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Data, Recipe


def counterpart(
    recipe: Recipe,
    plan: Plan,
    params: Mapping[str, Value],
    selection: Selection,
    builder: Builder,
    where: Location,
) -> Trial:
    """With `plan`'s variants and case, and its own lock. Raises unless it can run."""
    variants = {n: v for n, v in plan.config.variants.items() if n in recipe.variants}
    for name, value in variants.items():
        read_binding(recipe, name, value, where)
    numbers = {n: plan.values[n] for n in (*recipe.dimensions, *recipe.scalars) if n in plan.values}
    case = {**numbers, **{n: v for n, v in plan.case.items() if isinstance(v, Data)}}
    config = configure(recipe, {**variants, **params}, selection.arch_to_run(recipe, plan.target))
    trial = best_trial(
        selection, builder, ConfigCases(recipe, config, [case]), plan.target, plan.seed
    )
    if trial.error:
        raise trial.error
    return trial


def earlier_version(recipe: Recipe, plan: Plan, selection: Selection, builder: Builder) -> Trial:
    """It takes the params that --set gives, or else those of its own `bench` and lock."""
    now = plan.config
    by_hand = {
        n: v for n, v in now.choices.items() if selection.all_params or n in selection.settings
    }

    def differences(case: Mapping[str, object]) -> int:
        return sum(case[name] != now.choices.get(name) for name in recipe.params if name in case)

    overridden = {*recipe.params, *selection.settings}
    listed = [
        case
        for case in recipe.bench
        if all(
            {**now.variants, **plan.case}.get(n) == v
            for n, v in case.items()
            if n not in overridden
        )
    ]
    pinned = min(listed, key=differences, default={})
    params = {n: v for n, v in pinned.items() if n in recipe.params and not isinstance(v, Data)}
    chip = replace(selection, arches=selection.arches or (now.arch,) * (not recipe.arch))
    return counterpart(recipe, plan, {**params, **by_hand}, chip, builder, recipe.where)
