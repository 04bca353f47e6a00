"""`kbuild verify` and `kbuild bench`. NumPy is imported only once one of them runs."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kbuild.cli import options as opt
from kbuild.cli.output import Report


def _replay_options(
    device: str, compiler: opt.CompilerName | None, target: str | None, cache_dir: Path | None
) -> list[str]:
    given = {
        "--device": device,
        "--compiler": compiler and compiler.value,
        "--target": target,
        "--cache-dir": cache_dir,
    }
    return [str(word) for option, value in given.items() if value for word in (option, value)]


def _announce(report: Report, asked: opt.DeviceName, kind: str, target: str | None) -> None:
    if kind == "cpu" and asked is opt.DeviceName.auto:
        report.note("note: this machine has no NVIDIA GPU, so the PTX runs on the CPU device")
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
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="A line for every case.")
    ] = False,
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
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Check every case against the reference."""
    from kbuild.cli.junit import write_junit
    from kbuild.cli.verdicts import report_verdicts
    from kbuild.device.remote import Remote
    from kbuild.verify import run

    with Report(as_json) as report, closing(Remote(device.value)) as remote:
        selection = opt.make_selection(report, recipes, settings, arch, target, all_params)
        _announce(report, device, remote.kind, target)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        trials = run.verify(selection, builder, remote, run.Options(seed, timeout, edges, sanitize))
        replay = _replay_options(remote.kind, compiler, target, cache_dir)
        report_verdicts(report, trials, remote, seed, replay + ["--sanitize"] * sanitize, verbose)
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
            help="Insist on every peer, or time none. Default: time those that can run.",
            show_default=False,
        ),
    ] = None,
    max_time: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="Stop sampling a case after this, even if it is noisy."
        ),
    ] = 3,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Verify each `bench` case, then time it beside its peers."""
    from kbuild.bench import run
    from kbuild.cli.timings import report_timings
    from kbuild.device.remote import Remote

    with Report(as_json) as report, closing(Remote(device.value)) as remote:
        selection = opt.make_selection(report, recipes, settings, arch, target, all_params)
        _announce(report, device, remote.kind, target)
        options = run.Options(seed, timeout, warm, max_time, peers is not False)
        runner = run.Bench(opt.make_builder(cache_dir, compiler, jobs), remote, options)
        replay = _replay_options(remote.kind, compiler, target, cache_dir)
        report_timings(report, runner, selection, remote, replay, warm, insist=bool(peers))
