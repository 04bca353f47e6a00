"""`kbuild verify`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbuild.base.errors import UsageError
from kbuild.build.lock_check import check_lock
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, progress_bar
from kbuild.cli.printers.lock import print_lock_check

if TYPE_CHECKING:
    from kbuild.measure.verify.result import VerifyOutcome, VerifyResult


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
            "--edges/--no-edges",
            help="Also check sizes around the recipe's tile and block sizes, and other"
            " strides, optional buffers and scalars than its cases have.",
        ),
    ] = True,
    backward: Annotated[
        bool, typer.Option("--backward/--no-backward", help="Also check each recipe's backward.")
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
    from kbuild.cli.printers.verify import print_verification
    from kbuild.deliver.junit import write_junit
    from kbuild.measure.verify import run
    from kbuild.measure.verify.replay import replay_options

    with (
        Output(as_json) as output,
        devices.open_cluster(ray) as cluster,
        devices.open_pool(device, cluster) as pool,
    ):
        if sanitize and cluster:
            raise UsageError("--sanitize runs on this machine, so it cannot be combined with --ray")
        selection = opt.make_selection(
            output,
            recipes,
            settings,
            arch,
            target,
            all_params,
            no_lock,
            shard,
            with_backwards=backward,
        )
        if cluster:
            selection = opt.for_cluster(selection)
        kind = pool.first.kind
        devices.announce(output, device, kind, target, on_cluster=bool(cluster))
        builder = opt.make_builder(cache_dir, compiler, jobs, cluster=cluster)
        lock = check_lock(selection, builder, locked, not recipes)
        print_lock_check(output, lock)
        if not lock.may_proceed:
            return
        replay = replay_options(selection, kind, builder.compiler, target, cache_dir, sanitize)
        options = run.VerifyOptions(seed, timeout, edges, sanitize, replay, progress_bar)
        results: list[VerifyResult] = []

        def recorded(outcomes: Iterable[VerifyOutcome]) -> Iterator[VerifyOutcome]:
            for outcome in outcomes:
                results.append(outcome.result)
                output.add(outcome.result)
                yield outcome

        for workers in run.device_groups(pool, options, output.warn):
            outcomes = run.verify(selection, builder, workers, options)
            print_verification(output, recorded(outcomes), verbose)
        if junit:
            write_junit(junit, results, selection.errors)
