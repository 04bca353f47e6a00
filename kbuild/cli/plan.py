"""`kbuild plan`."""

from __future__ import annotations

from kbuild.base.errors import KbuildError
from kbuild.cli import options as opt
from kbuild.cli.output import Report, size_text, status_of, table
from kbuild.plan.plan import LAUNCH_SHAPE, Plan, Struct
from kbuild.plan.schedule.tile_types import Footprint, footprints
from kbuild.plan.tensor_map import BoxedView
from kbuild.recipe.cases import describe, show
from kbuild.recipe.model import Tiling


def plan(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    arch: opt.Arches = None,
    target: opt.Card = None,
    seed: opt.Seed = 0,
    no_lock: opt.NoLock = False,
    as_json: opt.Json = False,
) -> None:
    """Show every value, buffer and launch of the first `bench` case, as --set changes it."""
    with Report(as_json) as report:
        selection = opt.make_selection(report, recipes, settings, arch, target, no_lock=no_lock)
        for recipe in selection.recipes:
            try:
                for found in selection.first_plans(recipe, seed):
                    _report_plan(report, found)
            except KbuildError as error:
                report.fail(error)
                report.add(recipe, None, status_of(error, "", "failed"), message=str(error))


def _report_plan(report: Report, plan: Plan) -> None:
    config = plan.config
    tiling = config.recipe.tiling
    tiles = footprints(tiling, config.scope(plan.values)) if tiling else []
    maps = {arg.name: arg for s in plan.launches for arg in s.args if isinstance(arg, BoxedView)}
    structs = {
        arg.name: {name: getattr(member, "name", member) for name, member in arg.members.items()}
        for arg in (*(arg for step in plan.launches for arg in step.args), *plan.symbols.values())
        if isinstance(arg, Struct)
    }
    symbols = {name: getattr(arg, "name", arg) for name, arg in plan.symbols.items()}
    launches = [
        {
            "kernel": step.kernel or None,
            "args": [getattr(arg, "name", arg) for arg in step.args],
            **{key: getattr(step, key) for key in LAUNCH_SHAPE},
        }
        for step in plan.launches
    ]
    buffers = [
        {
            "name": b.name,
            "role": b.arg.role,
            "clear": b.arg.clear or None,
            "dtype": b.dtype,
            "shape": b.shape,
            "bytes": b.nbytes,
        }
        for b in plan.buffers.values()
    ]
    report.add(
        config.recipe,
        config,
        "ok",
        target=plan.target.name,
        case=plan.case,
        values=plan.values,
        buffers=buffers,
        launches=launches,
        notes=plan.notes,
        tiles=list(map(vars, tiles)),
        tensor_maps=list(map(vars, maps.values())),
        structs=structs,
        symbols=symbols,
    )

    report.say(f"{config.label} on {plan.target.name}: {describe(plan.case)}")
    if config.tuned_as:
        report.say(f"  from the lock's entry for {config.tuned_as}")
    used = {name for expr in config.recipe.lets.values() for name in expr.names}
    used |= {
        name
        for _, launch in config.launches
        for expr in launch.expressions()
        for name in expr.names
    }
    names = [
        *config.variants,
        *config.params,
        *plan.case,
        *sorted(n for n in used if n.startswith("target.")),
        *(name for name in config.recipe.lets if not name.startswith("tiling.")),
    ]
    report.say(
        "  values\n" + table([(n, show(plan.values[n])) for n in names if n in plan.values], "    ")
    )
    rows = [
        (b.name, f"{b.arg.role} {b.arg.clear}", b, size_text(b.nbytes))
        for b in plan.buffers.values()
    ]
    report.say("  buffers\n" + table(rows, "    "))
    if tiling:
        _show_tiling(report, tiling, plan, tiles)
    if maps:
        views = [
            (m.name, f"of {m.buffer}", list(m.shape), f"box {list(m.box)}", f"swizzle {m.swizzle}")
            for m in maps.values()
        ]
        report.say("  tensor maps\n" + table(views, "    "))
    if structs:
        report.say("  structs\n" + table([(n, describe(m)) for n, m in structs.items()], "    "))
    if symbols:
        report.say("  symbols\n" + table(list(symbols.items()), "    "))
    report.say("  launches" if plan.launches else "  no launches: there is nothing to do")
    for step in plan.launches:
        args = ", ".join(getattr(a, "name", "<unset>" if a is None else show(a)) for a in step.args)
        shape = f"grid {step.grid}, block {step.block}, smem {step.smem}"
        shape += f", cluster {step.cluster}" * (step.cluster != (1, 1, 1))
        shape += f", carveout {step.carveout}%" * (step.carveout is not None)
        shape += ", cooperative" * step.cooperative
        shape += f", bounds {config.bounds.get(step.kernel)}" * (step.kernel in config.bounds)
        shape += ", overlapping the launch before" * step.overlap
        report.say(f"    {step.kernel or '<the only kernel>'}({args})\n      {shape}")
    if plan.notes:
        report.say("\n    ".join(["  why", *plan.notes]))


def _show_tiling(report: Report, tiling: Tiling, plan: Plan, tiles: list[Footprint]) -> None:
    keys = ("size", "tiles", "block", "warp", "thread", "vector", "layout", "threads", "unroll")
    axes: list[tuple[object, ...]] = [("", *keys)]
    for axis in tiling.axes:
        own = {key: plan.values.get(f"tiling.{axis.name}.{key}", "") for key in keys}
        own["layout"] = own["layout"] or "loop"
        own["warp"] = own["warp"] if "warp" in axis.keys else ""
        axes.append((axis.name, *own.values()))
    report.say("  axes\n" + table(axes, "    "))
    rows = [("", "in", "for each thread", "for each block")]
    for tile in tiles:
        share = f"{size_text(tile.thread_bytes)}"
        if tile.thread_shape:
            registers = plan.values[f"tiling.{tile.name}.registers"]
            share = f"{tile.dtype}{list(tile.thread_shape)}, {registers} register(s)"
        whole = f"{tile.stages} x " * (tile.stages > 1) + f"{tile.dtype}{list(tile.shape)}"
        rows.append((tile.name, tile.space, share, f"{whole}, {size_text(tile.block_bytes)}"))
    if tiles:
        report.say("  tiles\n" + table(rows, "    "))
