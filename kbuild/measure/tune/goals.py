"""List what `tune` searches for: the `bench` cases, and the lock's other outdated entries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kbuild.build.builder import Builder
from kbuild.build.lock_audit import Outdated, audit
from kbuild.hardware.target import Target
from kbuild.measure.tune.ranges.goals import own_entries
from kbuild.measure.tune.space import Goal, explore, make_axes
from kbuild.measure.verify.trials import Trial, list_cases
from kbuild.plan.lock.entries import belongs_to, lock_path, names_fit, sizes, slot
from kbuild.plan.lock.model import LockEntry, Variants
from kbuild.plan.selection import Selection, pinned_params
from kbuild.recipe.cases import describe, is_asked
from kbuild.recipe.model import Recipe


def list_goals(selection: Selection, card: Target | None) -> tuple[list[Goal], list[Trial]]:
    """Return a goal for each variant and shape, and a failed trial for what cannot be tuned."""
    goals: dict[object, Goal] = {}
    refused: list[Trial] = []
    for recipe in selection.recipes:
        tunable = {*recipe.params, *recipe.knobs}
        fixed = {name: words for name, words in selection.settings.items() if name not in tunable}
        narrowed = replace(selection, recipes=(recipe,), settings=fixed)
        listed, failures = list_cases(narrowed, card, "bench")
        refused += failures
        for group in listed:
            config = group.config
            target = card or selection.target_for(config.arch)
            for case in group.cases:
                axes = make_axes(recipe, selection.settings, pinned_params(recipe, config, case))
                shape = describe(sizes(recipe, case))
                key = (recipe.path, config.arch, describe(config.variants), shape)
                goal = Goal(recipe, config.variants, case, config.arch, target, axes)
                goals.setdefault(key, goal)
    return list(goals.values()), refused


def outdated_goals(
    selection: Selection, builder: Builder, card: Target, goals: list[Goal]
) -> tuple[list[Goal], list[LockEntry]]:
    """Look at this card's outdated lock entries that none of `goals` will replace.

    Return new goals for those that can be tuned again, and the entries that no longer fit any
    recipe and so should be removed.
    """
    renewals = []
    obsolete = []
    for recipe in selection.recipes:
        recipe_goals = [goal for goal in goals if goal.recipe is recipe]
        sets_more_than_variants = bool(selection.settings.keys() - recipe.variants.keys())
        if not recipe_goals or sets_more_than_variants:
            continue
        other_entries = [
            (recipe, entry)
            for entry in selection.lock_entries(recipe)
            if entry.card.name == card.name
            and not entry.in_rule
            and entry.lock == lock_path(recipe)
            and not any(is_entry_for(entry, goal) for goal in recipe_goals)
        ]
        for outdated in audit(other_entries, builder):
            entry = outdated.entry
            axes = make_axes(recipe, {}, {})
            goal = replace(recipe_goals[0], variants=entry.variants, case=entry.case, axes=axes)
            if _can_plan(goal):
                renewals.append(goal)
            else:
                obsolete.append(entry)
    return renewals, obsolete


def outdated_beside_rules(
    selection: Selection, builder: Builder, recipe: Recipe, card: Target, new: Sequence[Variants]
) -> tuple[list[LockEntry], list[Outdated]]:
    """Audit a recipe's part of the lock, given the variants for which a rule has been written.

    Return what should be removed: the outdated entries that those rules supersede, and all that is
    for a variant which is gone. Also return the rules that are outdated and were not tuned again.
    """

    def is_gone(variants: Variants) -> bool:
        is_listed = all(value in recipe.variants.get(name, ()) for name, value in variants.items())
        return not is_listed or variants.keys() != recipe.variants.keys()

    def is_in_question(entry: LockEntry) -> bool:
        if entry.in_rule:
            return entry.variants not in new and is_asked(selection.settings, entry.variants)
        return entry.variants in new or (bool(new) and is_gone(entry.variants))

    entries = [(recipe, e) for e in own_entries(selection, recipe, card) if is_in_question(e)]
    obsolete, left = [], []
    for outdated in audit(entries, builder):
        if outdated.entry.in_rule and not is_gone(outdated.entry.variants):
            left.append(outdated)
        else:
            obsolete.append(outdated.entry)
    return obsolete, left


def _can_plan(goal: Goal) -> bool:
    recipe = goal.recipe
    return (
        goal.variants.keys() == recipe.variants.keys()
        and all(value in recipe.variants[name] for name, value in goal.variants.items())
        and names_fit(recipe, goal.case)
        and any(point.plan for point in explore(goal, 0))
    )


def is_entry_for(entry: LockEntry, goal: Goal) -> bool:
    """Return whether the lock entry has the goal's recipe, card, variants and shape."""
    recipe = goal.recipe
    goal_slot = (goal.target.name, describe(goal.variants), describe(sizes(recipe, goal.case)))
    return belongs_to(entry, recipe, lock_path(recipe)) and slot(recipe, entry) == goal_slot
