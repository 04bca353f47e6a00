"""Another recipe, or another version of this one, made ready for the same case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kbuild.base.errors import Location
from kbuild.build.builder import Builder
from kbuild.measure.verify.reference_call import same_strides
from kbuild.measure.verify.trials import ConfigCases, Trial, best_trial
from kbuild.plan.config import configure
from kbuild.plan.plan import Plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import read_binding
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Arg, Case, Data, Recipe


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
    pairs, absent = _pair_by_position(recipe, plan)
    case.update(same_strides(recipe, plan, pairs))
    case.update({arg.given_name: False for arg in absent})
    config = configure(recipe, {**variants, **params}, selection.arch_to_run(recipe, plan.target))
    trial = best_trial(
        selection, builder, ConfigCases(recipe, config, [case]), plan.target, plan.seed
    )
    if trial.error:
        raise trial.error
    return trial


def _pair_by_position(recipe: Recipe, plan: Plan) -> tuple[dict[str, str], list[Arg]]:
    """Return `plan`'s name for each buffer of `recipe`, and the optional ones to leave out.

    A peer may use other names for the same buffers, so names count only among the optional ones.
    """
    own = plan.config.recipe
    pairs = {}
    absent = []
    for is_output in (False, True):
        theirs, ours = (
            [arg for arg in each.args if arg.shape is not None and arg.is_output == is_output]
            for each in (recipe, own)
        )
        # The optional buffers that have no match are set aside first.
        if len(theirs) != len(ours):
            ours = [arg for arg in ours if arg.name in plan.buffers]
        if len(theirs) > len(ours):
            absent += [arg for arg in theirs if arg.is_optional and arg.name not in plan.buffers]
            theirs = [arg for arg in theirs if arg not in absent]
        for arg, match in zip(theirs, ours, strict=False):
            pairs[arg.name] = match.name
            if arg.is_optional and match.name not in plan.buffers:
                absent.append(arg)
    return pairs, absent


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
