"""`kbuild bench`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import UsageError
from kbuild.build.lock_check import check_lock
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, echo, progress_bar
from kbuild.cli.printers.lock import print_lock_check

_MAX_TIME, _SWEEP_MAX_TIME = 3, 0.1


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
            help="Fail unless every peer runs, or time no peer. By default the peers that can"
            " run are timed, except with --against or --against-ref.",
            show_default=False,
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Time only this peer: its name, `eager` or `compiled`. May be repeated.",
        ),
    ] = None,
    sweep: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            metavar="N",
            help="Time N shapes that --seed draws from the recipe's `shapes`, and sum them up.",
        ),
    ] = None,
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw only from this family of shapes.")
    ] = None,
    shapes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Sweep the shapes that this file lists.")
    ] = None,
    max_time: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Stop timing a case after this long, even if noisy."
            f" Default: {_MAX_TIME}, or {_SWEEP_MAX_TIME} in a sweep.",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the results, for a later --against.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with saved results.")
    ] = None,
    against_ref: Annotated[
        str | None,
        typer.Option(metavar="GIT_REF", help="Build this git revision too, and compare with it."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(
            min=0.01, max=1000, metavar="PERCENT", help="The smallest change that counts."
        ),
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
    """Verify each `bench` case, or each shape of a sweep, then time it beside its peers."""
    from kbuild.cli.printers.bench import print_bench_case, print_bench_summary
    from kbuild.cli.printers.sweep import print_shape, print_sweeps
    from kbuild.deliver.markdown import bench_table
    from kbuild.measure.bench.baseline import SavedBaseline, open_baseline, save_baseline
    from kbuild.measure.bench.run import Bench, BenchOptions
    from kbuild.measure.bench.sweep.checks import Processes
    from kbuild.measure.bench.sweep.run import Sweeps
    from kbuild.measure.bench.sweep.shapes import ShapeRequest
    from kbuild.measure.verify.replay import replay_options

    with (
        Output(as_json, is_quiet=markdown) as output,
        devices.open_worker(device) as worker,
        open_baseline(against, against_ref) as baseline,
    ):
        request = ShapeRequest.of(sweep, seed, family, shapes)
        if peer and peers is False:
            raise UsageError("give --peer or --no-peers, not both")
        if max_time is None:
            max_time = _SWEEP_MAX_TIME if request else _MAX_TIME
        selection = opt.make_selection(
            output, recipes, settings, arch, target, all_params, no_lock, shard
        )
        devices.announce(output, device, worker.kind, target)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        lock = check_lock(selection, builder, locked, not recipes)
        print_lock_check(output, lock)
        if not lock.may_proceed:
            return
        options = BenchOptions(
            seed=seed,
            time_limit=timeout,
            warm=warm,
            max_seconds=max_time,
            peers=peers,
            peer_names=peer or (),
            baseline=baseline,
            threshold=threshold / 100,
            replay=replay_options(selection, worker.kind, builder.compiler, target, cache_dir),
        )
        if request:
            processes = Processes(worker, lambda: devices.another_worker(worker), jobs)
            sweeps = Sweeps(builder, processes, options, request)
            for outcome in sweeps.run(selection, progress_bar, output.fail):
                output.add(outcome.result)
                print_shape(output, outcome)
            run = sweeps.bench
            print_sweeps(output, sweeps.summaries, run.results)
            summary = replace(run.summary(), sweeps=sweeps.summaries)
        else:
            run = Bench(builder, worker, options)
            for outcome in run.run(selection):
                output.add(outcome.result)
                print_bench_case(output, outcome)
            summary = run.summary()
        output.attach(summary)
        print_bench_summary(output, run.results, summary)
        if error := run.baseline_error():
            output.fail(error)
        if isinstance(baseline, SavedBaseline) and (
            warning := baseline.driver_warning(summary.driver)
        ):
            output.warn(warning)
        if save:
            failed_against = against if output.errors else None
            if refusal := save_baseline(save, output.json(), run.results, failed_against):
                output.warn(refusal)
        if markdown:
            table = bench_table(run.results, summary, output.errors)
            output.attach(table)
            if not as_json:
                echo(table.markdown)
