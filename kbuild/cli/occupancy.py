"""`kbuild occupancy`."""

from __future__ import annotations

from kbuild.base.errors import KbuildError
from kbuild.cli import options as opt
from kbuild.cli.output import Output
from kbuild.plan.plan import Plan


def occupancy(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    no_lock: opt.NoLock = False,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Show how many blocks fit on an SM, why, and what would help."""
    from kbuild.cli.printers.occupancy import print_occupancy
    from kbuild.measure.occupancy import OccupancyResult, plan_occupancy

    with Output(as_json) as output:
        selection = opt.make_selection(output, recipes, settings, arch, target, no_lock=no_lock)
        plans: list[Plan] = []
        for recipe in selection.recipes:
            try:
                plans += selection.first_plans(recipe, seed=0)
            except KbuildError as error:
                output.fail(error)
                output.add(OccupancyResult.failure(recipe, error))
        builds = opt.make_builder(cache_dir, compiler, jobs).build([plan.config for plan in plans])
        for plan, build in zip(plans, builds, strict=True):
            outcome = plan_occupancy(plan, build)
            output.add(outcome.result)
            print_occupancy(output, plan, outcome)
