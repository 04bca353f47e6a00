"""`kbuild tune`. What it needs is imported only once it runs."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Report


def tune(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    budget: Annotated[
        str,
        typer.Option(
            metavar="COUNT|TIME", help="For each variant and shape: such as 200, 90s, 5m, or all."
        ),
    ] = "128",
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again what the cache has a record of.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the space, and what planning rules out.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="A line for every candidate.")
    ] = False,
    merge: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="LOCK", help="Only take in a shard's lock. Repeat it for every shard."
        ),
    ] = None,
    shard: opt.Shard = None,
    ray: opt.Ray = None,
    device: opt.Device = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    max_time: opt.MaxTime = 3,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Find the fastest verified choices for each `bench` case, and write them to kbuild.lock."""

    with (
        Report(as_json) as report,
        devices.open_cluster(ray) as cluster,
        devices.open_pool(device, cluster) as fleet,
    ):
        if fleet.first.kind == "cuda" and not dry_run and not merge:
            fleet.first.open_ahead()
        from kbuild.cli.printers.tune import report_merge, report_search
        from kbuild.measure.tune.budget import Budget
        from kbuild.measure.tune.search import TuneOptions
        from kbuild.measure.tune.tuner_pool import TunerPool

        options = TuneOptions(Budget.parse(budget), seed, timeout, max_time, fresh)
        selection = opt.make_selection(report, recipes, settings, arch, target, shard=shard)
        if merge:
            return report_merge(report, selection, merge)
        selection = opt.for_cluster(selection) if cluster else selection
        if target and not dry_run:
            report.warn("--target has no effect: the winners are for the card that times them")
        builder = opt.make_builder(cache_dir, compiler, jobs, cluster=cluster)
        with closing(TunerPool(builder, fleet, options)) as crew:
            report_search(report, crew, selection, not recipes, dry_run, verbose)
