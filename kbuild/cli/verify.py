"""`kbuild verify`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import KbuildError, UsageError
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Report
from kbuild.cli.printers.lock import check_lock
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
    from kbuild.cli.printers.verify import report_verdicts
    from kbuild.deliver.junit import write_junit
    from kbuild.measure.verify import run

    with (
        Report(as_json) as report,
        devices.open_cluster(ray) as cluster,
        devices.open_pool(device, cluster) as fleet,
    ):
        if sanitize and cluster:
            raise UsageError("--sanitize runs on this machine, so it does not go with --ray")
        selection = opt.make_selection(
            report, recipes, settings, arch, target, all_params, no_lock, shard
        )
        selection = opt.for_cluster(selection) if cluster else selection
        devices.announce(report, device, fleet.first.kind, target, on_cluster=bool(cluster))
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
