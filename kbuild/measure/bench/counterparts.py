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
    numbers = {n: plan.values[n] for n in recipe.number_names if n in plan.values}
    case = {**numbers, **{n: v for n, v in plan.case.items() if isinstance(v, Data)}}
    case.update(_same_layouts(recipe, plan))
    config = configure(recipe, {**variants, **params}, selection.arch_to_run(recipe, plan.target))
    trial = best_trial(
        selection, builder, ConfigCases(recipe, config, [case]), plan.target, plan.seed
    )
    if trial.error:
        raise trial.error
    return trial


def _same_layouts(recipe: Recipe, plan: Plan) -> Case:
    """Return the bindings that give `recipe` the same strides and optional buffers as `plan`."""
    own = plan.config.recipe
    bindings: dict[str, Value] = {}
    for is_output in (False, True):
        theirs, ours = (
            [arg for arg in each.args if arg.shape is not None and arg.is_output == is_output]
            for each in (recipe, own)
        )
        # Buffers are matched by position, once the optional ones that have no match are set aside.
        if len(theirs) != len(ours):
            ours = [arg for arg in ours if arg.name in plan.buffers]
        if len(theirs) > len(ours):
            extra = [arg for arg in theirs if arg.is_optional and arg.name not in plan.buffers]
            bindings.update({arg.given_name: False for arg in extra})
            theirs = [arg for arg in theirs if arg not in extra]
        for arg, match in zip(theirs, ours, strict=False):
            buffer = plan.buffers.get(match.name)
            if buffer is None and arg.is_optional:
                bindings[arg.given_name] = False
            elif buffer and buffer.strides:
                strides = zip(arg.stride_names, match.stride_names, strict=False)
                bindings.update({new: plan.values[old] for new, old in strides if old in plan.case})
    return bindings


def earlier_version(recipe: Recipe, plan: Plan, selection: Selection, builder: Builder) -> Trial:
    """Prepare an earlier version of `plan`'s recipe for the same case.

    It takes the params that --set gives, and otherwise those of its own `bench` and lock.
    """
    config = plan.config
    params = _pinned_params(recipe, plan, selection) | selection.chosen_by_hand(config.choices)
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
