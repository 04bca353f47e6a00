"""`kbuild report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbuild.base.errors import UsageError, display_path
from kbuild.build.lock_check import check_lock
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, write_file
from kbuild.cli.printers.lock import print_lock_check

if TYPE_CHECKING:
    from kbuild.deliver.report.run import ReportRun


def report(
    recipes: opt.Recipes = None,
    settings: opt.Set = None,
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="An .html file, or a folder for report.html.")
    ] = Path(),
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="Show saved JSON, and run nothing. May be repeated.",
        ),
    ] = None,
    sweep: Annotated[
        int,
        typer.Option(
            min=0, max=16, metavar="N", help="How many smaller shapes to time for each case."
        ),
    ] = 4,
    peers: Annotated[bool, typer.Option("--peers/--no-peers", help="Time the peers.")] = True,
    device: opt.Device = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    max_time: opt.MaxTime = 3,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    locked: opt.Locked = False,
    no_lock: opt.NoLock = False,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Compile, verify and bench, and write what was found as one HTML page."""
    from kbuild.deliver.report.findings import Findings
    from kbuild.deliver.report.page import page
    from kbuild.deliver.report.run import ReportOptions, ReportRun, ReportSummary
    from kbuild.measure.saved import read_results
    from kbuild.measure.verify.replay import replay_options

    with Output(as_json) as output, devices.open_worker(device) as worker:
        findings = Findings()
        if saved:
            if recipes or settings:
                raise UsageError("--from shows saved results, so it takes no recipes and no --set")
            for file in saved:
                findings.add(read_results(file))
        else:
            selection = opt.make_selection(output, recipes, settings, arch, target, no_lock=no_lock)
            devices.announce(output, device, worker.kind, target)
            builder = opt.make_builder(cache_dir, compiler, jobs)
            lock = check_lock(selection, builder, locked, not recipes)
            print_lock_check(output, lock)
            if not lock.may_proceed:
                return
            replay = replay_options(selection, worker.kind, builder.compiler, target, cache_dir)
            options = ReportOptions(seed, timeout, max_time, peers, sweep, cache_dir, replay)
            run = ReportRun(selection, builder, worker, options)
            try:
                _print_stages(output, run)
            finally:
                output.add(*run.results)
            findings.add(run.for_page(output.errors))
        path = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
        write_file(path, page(findings))
        output.attach(ReportSummary(path.absolute()))
        output.say(f"wrote {display_path(path)}")


def _print_stages(output: Output, run: ReportRun) -> None:
    from kbuild.cli.printers.bench import print_bench_case, print_bench_summary
    from kbuild.cli.printers.compile import print_build
    from kbuild.cli.printers.verify import print_verification

    compiled = run.compile()
    output.fail(*compiled.errors)
    for build, result in compiled.builds:
        print_build(output, build, result)
    print_verification(output, run.verify())
    for outcome in run.bench():
        print_bench_case(output, outcome)
    results, summary = run.finish_bench()
    output.attach(summary)
    print_bench_summary(output, results, summary)
    run.read_searches()
