"""What `tune` is to search for: the `bench` cases, and whatever else is outdated in the lock."""

from __future__ import annotations

from dataclasses import replace

from kbuild.build.builder import Builder
from kbuild.build.lock_audit import audit
from kbuild.hardware.target import Target
from kbuild.measure.tune.space import Goal, explore, make_axes
from kbuild.measure.verify.trials import Trial, list_cases
from kbuild.plan.lock.choose import belongs, lock_path, sizes, slot
from kbuild.plan.lock.file import LockEntry
from kbuild.plan.selection import Selection, pinned_params
from kbuild.recipe.cases import describe


def list_goals(selection: Selection, card: Target | None) -> tuple[list[Goal], list[Trial]]:
    """One for each variant and shape; and what cannot be tuned."""
    goals: dict[object, Goal] = {}
    refused: list[Trial] = []
    for recipe in selection.recipes:
        open_ = {*recipe.params, *recipe.knobs}
        fixed = {name: words for name, words in selection.settings.items() if name not in open_}
        listed, more = list_cases(
            replace(selection, recipes=(recipe,), settings=fixed), card, "bench"
        )
        refused += more
        for wanted, case in ((each, case) for each in listed for case in each.cases):
            config = wanted.config
            axes = make_axes(recipe, selection.settings, pinned_params(recipe, config, case))
            target = card or selection.target_for(config.arch)
            key = (
                recipe.path,
                config.arch,
                describe(config.variants),
                describe(sizes(recipe, case)),
            )
            goals.setdefault(key, Goal(recipe, config.variants, case, config.arch, target, axes))
    return list(goals.values()), refused


def outdated_goals(
    selection: Selection, builder: Builder, card: Target, goals: list[Goal], is_whole_project: bool
) -> tuple[list[Goal], list[LockEntry]]:
    """Goals for this card's outdated entries that `goals` leave; and the entries past any use."""
    more, gone = [], []
    for recipe in selection.recipes:
        own = [goal for goal in goals if goal.recipe is recipe]
        if not own or selection.settings.keys() - recipe.variants.keys():
            continue
        left = [
            (recipe, winner)
            for winner in selection.winners(recipe)
            if winner.card.name == card.name and not any(holds_slot(winner, g) for g in own)
            if winner.where and winner.where.path == lock_path(recipe)
        ]
        for winner in (outdated.winner for outdated in audit(left, builder)):
            axes = make_axes(recipe, {}, {})
            goal = replace(own[0], variants=winner.variants, case=winner.case, axes=axes)
            if _can_plan(goal):
                more.append(goal)
            else:
                gone.append(winner)
    if selection.locks and is_whole_project and selection.is_complete and goals:
        gone += selection.locks.orphans(selection.recipes)
    return more, gone


def _can_plan(goal: Goal) -> bool:
    recipe, variants = goal.recipe, goal.variants
    return (
        variants.keys() == recipe.variants.keys()
        and all(value in recipe.variants[name] for name, value in variants.items())
        and set(recipe.dimensions) <= goal.case.keys() <= {*recipe.dimensions, *recipe.scalars}
        and any(point.plan for point in explore(goal, 0))
    )


def holds_slot(winner: LockEntry, goal: Goal) -> bool:
    recipe = goal.recipe
    own = (goal.target.name, describe(goal.variants), describe(sizes(recipe, goal.case)))
    return belongs(winner, recipe, lock_path(recipe)) and slot(recipe, winner) == own
