"""`kbuild tune`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, progress_bar


def tune(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    budget: Annotated[
        str,
        typer.Option(
            metavar="COUNT|TIME",
            help="How many candidates, or how long, for each rule or entry:"
            " such as 200, 90s, 5m, or all.",
        ),
    ] = "128",
    shapes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Fit a rule to the shapes in this file."),
    ] = None,
    family: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Draw only from this family of the recipe's shapes."),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000,
            metavar="N",
            help="How many shapes to time for a rule. Default: 150.",
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again, even candidates whose times are cached.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Time nothing: show the search space, and what planning rules out."
        ),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Print a line for every candidate.")
    ] = False,
    merge: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="LOCK",
            help="Tune nothing: merge a shard's lock into the project's. Give one for each shard.",
        ),
    ] = None,
    shard: opt.Shard = None,
    ray: opt.Ray = None,
    device: opt.Device = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    max_time: opt.MaxTime = 3,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="The seed of the shapes and the input data.")
    ] = 0,
    timeout: opt.Timeout = 30,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Find the fastest verified choices for a recipe's shapes, and write them to kbuild.lock."""
    with (
        Output(as_json) as output,
        devices.open_cluster(ray) as cluster,
        devices.open_pool(device, cluster) as pool,
    ):
        if pool.first.kind == "cuda" and not dry_run and not merge:
            pool.first.open_ahead()  # the GPU opens during the imports below
        from kbuild.cli.printers.tune import print_changed_locks, print_event
        from kbuild.measure.tune.budget import Budget
        from kbuild.measure.tune.campaign import Campaign, merge_shards
        from kbuild.measure.tune.ranges.sample import ShapeOptions
        from kbuild.measure.tune.search import TuneOptions
        from kbuild.measure.tune.tuner_pool import TunerPool

        options = TuneOptions(Budget.parse(budget), seed, timeout, max_time, fresh)
        selection = opt.make_selection(output, recipes, settings, arch, target, shard=shard)
        if merge:
            print_changed_locks(output, merge_shards(selection, merge))
            return
        if cluster:
            selection = opt.for_cluster(selection)
        if target and not dry_run:
            output.warn("--target has no effect: the winners are for the card that times them")
        builder = opt.make_builder(cache_dir, compiler, jobs, cluster=cluster)
        with closing(TunerPool(builder, pool, options)) as tuners:
            source = ShapeOptions(shapes, family, samples)
            campaign = Campaign(
                tuners, selection, not recipes, source, output.warn, lambda: progress_bar("tuning")
            )
            events = campaign.survey() if dry_run else campaign.run()
            for event in events:
                print_event(output, event, verbose)
            if not dry_run:
                print_changed_locks(output, campaign.changed_locks)
