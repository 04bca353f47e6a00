"""`kbuild bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Report
from kbuild.cli.printers.lock import check_lock
from kbuild.cli.verify import replay_options


def bench(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    device: opt.Device = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    all_params: opt.AllParams = False,
    warm: Annotated[
        bool, typer.Option("--warm", help="Reuse one set of inputs, so that L2 is hot.")
    ] = False,
    peers: Annotated[
        bool | None,
        typer.Option(
            "--peers/--no-peers",
            help="Insist on every peer, or time none. Default: those that can run; none in a gate.",
            show_default=False,
        ),
    ] = None,
    max_time: opt.MaxTime = 3,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the results, for --against.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with saved results.")
    ] = None,
    against_ref: Annotated[
        str | None,
        typer.Option(metavar="GIT_REF", help="Build that revision too, and compare in this run."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(min=0.01, max=1000, metavar="PERCENT", help="The least change that counts."),
    ] = 2.5,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a table for a pull request.")
    ] = False,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    locked: opt.Locked = False,
    no_lock: opt.NoLock = False,
    shard: opt.Shard = None,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Verify each `bench` case, then time it beside its peers."""
    from kbuild.cli.printers import gate as comparisons
    from kbuild.cli.printers.bench import report_timings
    from kbuild.measure.bench import run

    with (
        Report(as_json, is_quiet=markdown) as report,
        devices.open_worker(device) as remote,
        comparisons.open_baseline(against, against_ref) as baseline,
    ):
        selection = opt.make_selection(
            report, recipes, settings, arch, target, all_params, no_lock, shard
        )
        devices.announce(report, device, remote.kind, target)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        if not check_lock(report, selection, builder, locked, not recipes):
            return
        has_peers = baseline is None if peers is None else peers
        options = run.BenchOptions(
            seed, timeout, warm, max_time, has_peers, baseline=baseline, threshold=threshold / 100
        )
        runner = run.Bench(builder, remote, options)
        replay = replay_options(remote.kind, compiler, target, cache_dir, selection)
        report_timings(report, runner, selection, remote, replay, warm, insist=bool(peers))
        if baseline:
            comparisons.conclude(report, baseline)
        if save:
            comparisons.save(report, save, against)
        if markdown:
            comparisons.print_markdown(report)
