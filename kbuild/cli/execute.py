"""`kbuild verify` and `kbuild bench`. NumPy is imported only once one of them runs."""

from __future__ import annotations

from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import KbuildError, UsageError
from kbuild.cli import options as opt
from kbuild.cli.locks import check_lock
from kbuild.cli.output import Report
from kbuild.plan.lock.choose import Locks
from kbuild.plan.selection import Selection


def replay_options(
    device: str,
    compiler: opt.CompilerName | None,
    target: str | None,
    cache_dir: Path | None,
    selection: Selection,
) -> list[str]:
    given = {
        "--device": device,
        "--compiler": compiler and compiler.value,
        "--target": target,
        "--cache-dir": cache_dir,
    }
    words = [str(word) for option, value in given.items() if value for word in (option, value)]
    # A replay sets every param, which sets the lock aside. An automatic split has nothing to set.
    with suppress(KbuildError):
        if any(w.schedule for r in selection.recipes for w in Locks().winners(r)):
            words.append("--no-lock")
    return words


def announce(
    report: Report,
    asked: opt.DeviceName,
    kind: str,
    target: str | None,
    place: str = "this machine",
) -> None:
    if kind == "cpu" and asked is opt.DeviceName.auto:
        report.note(f"note: {place} has no NVIDIA GPU, so the PTX runs on the CPU device")
    if kind == "cuda" and target:
        report.warn("--target has no effect on a GPU: the plan is made for the card that runs it")


def verify(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    device: opt.Device = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    all_params: opt.AllParams = False,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    verbose: opt.Verbose = False,
    edges: Annotated[
        bool,
        typer.Option(
            "--edges/--no-edges", help="Add sizes around the recipe's tile and block values."
        ),
    ] = True,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Also run NVIDIA's compute-sanitizer.")
    ] = False,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a JUnit XML report.")
    ] = None,
    locked: opt.Locked = False,
    no_lock: opt.NoLock = False,
    shard: opt.Shard = None,
    ray: opt.Ray = None,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Check every case against the reference."""
    from kbuild.cli.verdicts import report_verdicts
    from kbuild.deliver.junit import write_junit
    from kbuild.device.pool import DevicePool
    from kbuild.measure.verify import run

    with (
        Report(as_json) as report,
        opt.open_cluster(ray) as cluster,
        closing(DevicePool(device.value, cluster)) as fleet,
    ):
        if sanitize and cluster:
            raise UsageError("--sanitize runs on this machine, so it does not go with --ray")
        selection = opt.make_selection(
            report, recipes, settings, arch, target, all_params, no_lock, shard
        )
        selection = opt.for_cluster(selection) if cluster else selection
        announce(
            report, device, fleet.first.kind, target, "the cluster" if cluster else "this machine"
        )
        builder = opt.make_builder(cache_dir, compiler, jobs, cluster=cluster)
        if not check_lock(report, selection, builder, locked, not recipes):
            return
        replay = replay_options(fleet.first.kind, compiler, target, cache_dir, selection)
        replay += ["--sanitize"] * sanitize
        for lanes in [[fleet.first]] if sanitize else fleet.groups(report.warn):
            trials = run.verify(
                selection, builder, lanes, run.VerifyOptions(seed, timeout, edges, sanitize)
            )
            report_verdicts(report, trials, lanes[0], seed, replay, verbose)
        if junit:
            write_junit(junit, report.results, selection.errors)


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
    from kbuild.cli import comparisons
    from kbuild.cli.timings import report_timings
    from kbuild.device.worker import DeviceWorker
    from kbuild.measure.bench import run

    with (
        Report(as_json, is_quiet=markdown) as report,
        closing(DeviceWorker(device.value)) as remote,
        comparisons.open_baseline(against, against_ref) as baseline,
    ):
        selection = opt.make_selection(
            report, recipes, settings, arch, target, all_params, no_lock, shard
        )
        announce(report, device, remote.kind, target)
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
