"""`kbuild occupancy`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from kbuild.base.errors import KbuildError
from kbuild.build.results import Build
from kbuild.cli import options as opt
from kbuild.cli.output import Report, size_text, status_of, table
from kbuild.hardware.occupancy import advise, waves
from kbuild.hardware.occupancy import occupancy as occupancy_of
from kbuild.hardware.target import Target
from kbuild.plan.plan import Plan
from kbuild.recipe.cases import describe

if TYPE_CHECKING:
    from kbuild.device.program import Call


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
    with Report(as_json) as report:
        selection = opt.make_selection(report, recipes, settings, arch, target, no_lock=no_lock)
        plans: list[Plan] = []
        for recipe in selection.recipes:
            try:
                plans += selection.first_plans(recipe, seed=0)
            except KbuildError as error:
                report.fail(error)
                report.add(
                    recipe, None, status_of(error, "", "failed"), kernels=[], message=str(error)
                )
        builds = opt.make_builder(cache_dir, compiler, jobs).build([plan.config for plan in plans])
        for plan, build in zip(plans, builds, strict=True):
            _report_plan(report, plan, build)


def _report_plan(report: Report, plan: Plan, build: Build) -> None:
    """A launch that cannot be made, or is over budget, is shown too: that is when to look."""
    from kbuild.device.program import join

    error, kernels = build.error, []
    report.say(f"{plan.config.label} on {plan.target.name}: {describe(plan.case)}")
    if not plan.launches:
        report.say("  no launches: there is nothing to do")
    try:
        if build.built:
            program = join(plan, build.built)
            kernels = [_show(report, call, plan.target) for call in program.calls]
            program.check()
    except KbuildError as refusal:
        error = error or refusal
    if error:
        report.fail(error)
    report.add(
        plan.config.recipe,
        plan.config,
        status_of(error, "ok", "failed"),
        target=plan.target.name,
        case=plan.case,
        kernels=kernels,
        message=str(error or ""),
    )


def _show(report: Report, call: Call, target: Target) -> dict[str, Any]:
    demand, grid, cluster = call.demand, math.prod(call.step.grid), math.prod(call.cluster)
    found = occupancy_of(demand, target)
    tail, advice = waves(found, grid, cluster), advise(found, grid)
    report.say(
        f"  {call.kernel.name}: {grid} block(s) of {demand.threads} threads,"
        f" {demand.registers} registers, {size_text(demand.shared_bytes)} of shared memory"
    )
    asked = "by default" if demand.carveout is None else f"at {demand.carveout}%"
    limits = (f"{name} {n}" + " (binds)" * (n == found.blocks) for name, n in found.limits.items())
    rows = [
        ("each SM", f"{found.blocks} block(s), {found.warps} warps, {found.share:.0%} occupancy"),
        ("limits", ", ".join(limits)),
        ("carveout", f"the {found.step >> 10} KB step {asked}"),
        (
            "waves",
            f"{'at least ' * (cluster > 2)}{tail.count:.2f}; the last has"
            f" {tail.last_blocks} block(s), with {min(tail.idle, 0.99):.0%} of the slots"
            f" and {tail.idle_sms} SM(s) idle",
        ),
        *(("would help", str(each)) for each in advice),
    ]
    report.say(table(rows, "    "))
    return {
        "name": call.kernel.name,
        "blocks_per_sm": found.blocks,
        "limited_by": found.limited_by,
        "warps_per_sm": found.warps,
        "occupancy": found.share,
        "limits": found.limits,
        **vars(demand),
        "carveout_step_bytes": found.step,
        "grid_blocks": grid,
        "waves": tail.count,
        "last_wave_blocks": tail.last_blocks,
        "idle_tail": tail.idle,
        "advice": list(map(vars, advice)),
    }
