"""Choose the configurations and the shapes of a sweep, and compile the lock's choice for each."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, display_path
from kbuild.build.builder import Builder
from kbuild.hardware.target import Target
from kbuild.measure.bench.sweep.result import ShapeSource
from kbuild.measure.verify.trials import ConfigCases, Trial, best_trial
from kbuild.plan.config import Config
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import Settings, describe, read_settings, select_cases
from kbuild.recipe.model import Case, Data, Recipe
from kbuild.recipe.sampling import draw_shapes, read_shape_file
from kbuild.recipe.scope import Unmet


@dataclass(frozen=True)
class ShapeRequest:
    count: int | None  # None takes all of the file's shapes
    seed: int
    family: str | None = None
    file: Path | None = None

    @classmethod
    def of(
        cls, count: int | None, seed: int, family: str | None, file: Path | None
    ) -> ShapeRequest | None:
        """Return None if the options ask for no sweep."""
        if family is not None and file:
            raise UsageError("give --family or --shapes, not both")
        if family is not None and count is None:
            raise UsageError("--family chooses the shapes of a sweep", hint="add --sweep N")
        return cls(count, seed, family, file) if count or file else None

    @property
    def source(self) -> ShapeSource:
        file = display_path(self.file) if self.file else None
        return ShapeSource(self.seed if self.count else None, self.family, file)


@dataclass(frozen=True)
class SweepCases:
    config: Config  # The lock may choose other params for a case.
    target: Target
    cases: Sequence[Case]


def list_sweeps(
    recipe: Recipe, selection: Selection, card: Target | None, request: ShapeRequest
) -> list[SweepCases]:
    """Return one sweep for each variant, or for each choice of params that --set makes."""
    arches = selection.arches_for(recipe, card)
    selection.lock_entries(recipe)  # a lock that cannot be read is reported here, once
    in_file = read_shape_file(recipe, request.file) if request.file else []
    chosen_by_hand = {*selection.settings, *(name for shape in in_file for name in shape)}
    configs = selection.configs(recipe, arches)
    benched = [each for each in configs if _bench_entry(each, chosen_by_hand) is not None]
    sweeps = []
    for config in benched or configs:
        target = card or selection.target_for(config.arch)
        if request.file:
            cases = _cases(config, in_file, selection.settings, selection)
            if request.count and request.count < len(cases):
                cases = random.Random(request.seed).sample(cases, request.count)
        else:
            cases = _drawn_cases(config, target, selection, request)
        if cases:
            sweeps.append(SweepCases(config, target, cases))
    if not sweeps:
        message = f"no shape is for the variants of `{recipe.name}` that were asked for"
        raise UsageError(message, hint="change --set, or the file of shapes")
    return sweeps


def _bench_entry(config: Config, ignored: Collection[str] = ()) -> Case | None:
    """Return the first entry of `bench` with the variants of `config`, apart from `ignored`."""
    variants = {name: value for name, value in config.variants.items() if name not in ignored}
    for case in config.recipe.bench:
        if all(case.get(name, value) == value for name, value in variants.items()):
            return case
    return None


def _cases(
    config: Config, shapes: Sequence[Case], settings: Settings, selection: Selection
) -> list[Case]:
    """Complete the shapes from `bench`, apply `settings`, and merge any that are then the same."""
    recipe = config.recipe
    entry = _bench_entry(config) or next(iter(recipe.bench), {})
    # An integer may be a size or a stride, which suits only the entry's own shape.
    others = {name for name, arg in recipe.scalars.items() if config.dtype(arg).kind != "int"}
    common = {
        name: value
        for name, value in entry.items()
        if name in others or (name not in config.choices and isinstance(value, bool | Data))
    }
    cases = [{**common, **shape} for shape in shapes]
    return select_cases(recipe, cases, settings, config.choices, selection.all_params)


def _drawn_cases(
    config: Config, target: Target, selection: Selection, request: ShapeRequest
) -> list[Case]:
    """The shapes do not depend on the lock, so two runs with one seed can be paired."""
    recipe = config.recipe
    # A size that --set gives is drawn from those values, so that a range's `require` sees it.
    names = {name for each in recipe.shapes for name in each.sizes}
    fixed = {
        name: tuple(value for value in values if isinstance(value, int))
        for name, values in read_settings(recipe, selection.settings, sorted(names)).items()
    }
    fixed = {name: values for name, values in fixed.items() if values}
    ranges = tuple(replace(each, sizes={**each.sizes, **fixed}) for each in recipe.shapes)
    others = {name: words for name, words in selection.settings.items() if name not in fixed}

    def cases_of(shape: Case) -> list[Case]:
        return _cases(config, [shape], others, selection)

    def accepts(shape: Case) -> bool:
        try:
            for case in cases_of(shape):
                make_plan(config, case, target, request.seed)
        except Unmet:
            return False
        except KbuildError:
            pass  # the recipe claims this shape, so the sweep must show the failure
        return True

    assert request.count
    narrowed = replace(recipe, shapes=ranges)
    shapes = draw_shapes(narrowed, request.count, request.seed, request.family, accepts)
    return list({describe(case): case for shape in shapes for case in cases_of(shape)}.values())


def compile_sweeps(
    sweeps: Sequence[SweepCases], selection: Selection, builder: Builder, seed: int
) -> list[list[Trial]]:
    """Return each sweep's trials. Only the configurations that the lock chooses are compiled."""
    chosen = {}
    for sweep in sweeps:
        default = sweep.config
        for case in sweep.cases:
            with contextlib.suppress(KbuildError):  # its trial reports it
                plan = selection.best_plan(default.recipe, default, case, sweep.target, seed)
                chosen[default.recipe.path, plan.config.label] = plan.config
    builder.build(list(chosen.values()))  # in one parallel batch

    def trial(sweep: SweepCases, case: Case) -> Trial:
        wanted = ConfigCases(sweep.config.recipe, sweep.config, [case])
        return best_trial(selection, builder, wanted, sweep.target, seed)

    return [[trial(sweep, case) for case in sweep.cases] for sweep in sweeps]
