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
from kbuild.recipe.model import Case, Data, Recipe


def counterpart(
    recipe: Recipe,
    plan: Plan,
    params: Mapping[str, Value],
    selection: Selection,
    builder: Builder,
    where: Location,
) -> Trial:
    """Prepare `recipe` for `plan`'s variants and case, under its own lock, or raise why not."""
    variants = {n: v for n, v in plan.config.variants.items() if n in recipe.variants}
    for name, value in variants.items():
        read_binding(recipe, name, value, where)  # raises if the recipe lacks this variant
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
    """Prepare an earlier version of `plan`'s recipe for the same case.

    It takes the params that --set gives, and otherwise those of its own `bench` and lock.
    """
    config = plan.config
    by_hand = {
        name: value
        for name, value in config.choices.items()
        if selection.all_params or name in selection.settings
    }
    params = {**_pinned_params(recipe, plan, selection), **by_hand}
    if not selection.arches and not recipe.arch:
        selection = replace(selection, arches=(config.arch,))
    return counterpart(recipe, plan, params, selection, builder, recipe.where)


def _pinned_params(recipe: Recipe, plan: Plan, selection: Selection) -> dict[str, Value]:
    """Return the params set by the entry of `recipe`'s `bench` that is most like `plan`."""
    current = {**plan.config.variants, **plan.case}
    may_differ = {*recipe.params, *selection.settings}

    def is_same_case(case: Case) -> bool:
        return all(current.get(name) == case[name] for name in case if name not in may_differ)

    def differing_params(case: Case) -> int:
        choices = plan.config.choices
        return sum(case[name] != choices.get(name) for name in recipe.params if name in case)

    nearest = min(filter(is_same_case, recipe.bench), key=differing_params, default={})
    return {
        name: value
        for name, value in nearest.items()
        if name in recipe.params and not isinstance(value, Data)
    }
