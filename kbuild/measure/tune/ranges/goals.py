"""List the rules that `tune` is asked for: one for each recipe and variant."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import KbuildError, UsageError
from kbuild.hardware.target import Arch, Target
from kbuild.measure.tune.budget import DEFAULT_COUNT
from kbuild.measure.tune.ranges.candidates import Candidate, list_candidates
from kbuild.measure.tune.ranges.sample import DEFAULT_SAMPLES, Sample, Sampler, ShapeOptions
from kbuild.measure.tune.search import TuneOptions
from kbuild.measure.verify.trials import Trial
from kbuild.plan.lock.choose import usable_entries
from kbuild.plan.lock.entries import lock_path
from kbuild.plan.lock.model import LockEntry, Variants
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe
from kbuild.recipe.model import Recipe
from kbuild.recipe.sampling import NoShapes


@dataclass(frozen=True, eq=False)
class RuleGoal:
    recipe: Recipe
    variants: Sequence[Variants]  # The first is timed, and `same_for` adds the others.
    arch: Arch
    target: Target
    candidates: Sequence[Candidate]  # the default first
    sample: Sample
    in_lock: Sequence[LockEntry]  # the choices of the rule that the lock has now


def gets_a_rule(recipe: Recipe, selection: Selection, source: ShapeOptions) -> bool:
    """Return whether the recipe is tuned over shapes. With --set of a size, it gets an entry."""
    compile_time = {*recipe.variants, *recipe.params, *recipe.knobs}
    run_time = {*recipe.number_names, *recipe.buffers, *recipe.layout_names}
    changes_the_case = bool(selection.settings.keys() & run_time - compile_time)
    if source.file or source.family:
        return True
    return bool(recipe.shapes and (source.samples or not changes_the_case))


def list_rule_goals(
    selection: Selection,
    card: Target | None,
    source: ShapeOptions,
    options: TuneOptions,
    is_whole_project: bool,
) -> tuple[list[RuleGoal], list[Trial]]:
    """Return the goals, and a failed trial for what cannot be tuned.

    In a whole project, the recipes that lack the shapes which were asked for are left alone.
    """
    goals: list[RuleGoal] = []
    refused: list[Trial] = []
    without_shapes: list[Trial] = []
    for recipe in selection.recipes:
        if not gets_a_rule(recipe, selection, source):
            continue
        try:
            own = list(_goals_of(recipe, selection, card, source, options))
            if not own:
                raise NoShapes(f"the file has no shapes for these variants of `{recipe.name}`")
            goals += own
        except NoShapes as error:
            without_shapes.append(Trial(recipe, error=error))
        except KbuildError as error:
            refused.append(Trial(recipe, error=error))
    if not is_whole_project or not (goals or refused):
        refused += without_shapes
    return goals, refused


def _goals_of(
    recipe: Recipe,
    selection: Selection,
    card: Target | None,
    source: ShapeOptions,
    options: TuneOptions,
) -> Iterator[RuleGoal]:
    if source.file and source.family:
        raise UsageError("--family picks among a recipe's [[shapes]], which --shapes replaces")
    arches = selection.arches_for(recipe, card)
    # One rule serves all the values of a `same_for` variant, whichever of them --set names.
    apart = recipe.variants.keys() - recipe.tuning.same_for
    asked = replace(selection, settings={n: v for n, v in selection.settings.items() if n in apart})
    groups: dict[tuple[Arch, str], list[Variants]] = {}
    for config in asked.configs(recipe, arches):
        key = describe({name: value for name, value in config.variants.items() if name in apart})
        groups.setdefault((config.arch, key), []).append(config.variants)

    budget, seed = options.budget, options.seed
    most = budget.count if math.isinf(budget.seconds) else DEFAULT_COUNT
    samples = source.samples or DEFAULT_SAMPLES
    for (arch, _), variants in groups.items():
        target = card or selection.target_for(arch)
        in_lock = [
            entry
            for entry in usable_entries(recipe, own_entries(selection, recipe, target), variants[0])
            if entry.in_rule
        ]
        locked = [{**entry.params, **entry.schedule} for entry in in_lock]
        candidates = list_candidates(recipe, selection.settings, variants, arch, most, seed, locked)
        configs = [candidate.configs[0] for candidate in candidates if candidate.configs]
        sampler = Sampler(recipe, selection.settings, configs, target, seed)
        if source.file:
            sample = sampler.read(source.file, samples)
        else:
            sample = sampler.draw(samples, source.family)
        if sample:
            yield RuleGoal(recipe, variants, arch, target, candidates, sample, in_lock)


def own_entries(selection: Selection, recipe: Recipe, card: Target) -> list[LockEntry]:
    """Return what the lock that `tune` writes has for this recipe and card."""
    lock = lock_path(recipe)
    return [
        entry
        for entry in (selection.locks.entries(recipe) if selection.locks else ())
        if entry.card.name == card.name and entry.lock == lock
    ]
