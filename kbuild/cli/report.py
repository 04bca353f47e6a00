"""`kbuild report`. What it needs is imported only once it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import UsageError, display_path
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.compile import report_builds
from kbuild.cli.output import Report, write_file
from kbuild.cli.printers.lock import check_lock
from kbuild.cli.verify import replay_options
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import is_asked


@contextmanager
def _part(whole: Report, command: str) -> Iterator[Report]:
    """Collects one command's results, and adds them to the whole."""
    part = Report(whole.as_json)
    part.said = whole.said
    yield part
    whole.results += [{"command": command, **result} for result in part.results]
    whole.errors += part.errors
    whole.extra |= part.extra


def _add_searches(report: Report, selection: Selection, cache_dir: Path | None) -> None:
    from kbuild.measure.tune.records import read_summaries

    for recipe in selection.recipes:
        for summary in read_summaries(Cache.choose(cache_dir, recipe.project), recipe.name):
            if is_asked(selection.settings, summary["variants"]):
                report.add(recipe, None, "tuned", **summary)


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
        int, typer.Option(min=0, max=16, metavar="N", help="Smaller shapes to time for each case.")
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
    from kbuild.cli.printers.bench import report_timings
    from kbuild.cli.printers.verify import report_verdicts
    from kbuild.deliver.report.findings import Findings
    from kbuild.deliver.report.page import page
    from kbuild.device.worker import DeviceWorker
    from kbuild.measure.bench import run as bench
    from kbuild.measure.bench.saved import read_document
    from kbuild.measure.verify import run as verify

    def run(whole: Report, selection: Selection, builder: Builder, remote: DeviceWorker) -> None:
        replay = replay_options(remote.kind, compiler, target, cache_dir, selection)
        with _part(whole, "compile") as part:
            report_builds(part, selection, builder)
        with _part(whole, "verify") as part:
            trials = verify.verify(
                selection, builder, [remote], verify.VerifyOptions(seed, timeout)
            )
            report_verdicts(part, trials, remote, seed, replay, verbose=False)
        with _part(whole, "bench") as part:
            options = bench.BenchOptions(seed, timeout, False, max_time, peers, sweep=sweep)
            runner = bench.Bench(builder, remote, options)
            report_timings(part, runner, selection, remote, replay, warm=False, insist=False)
        with _part(whole, "tune") as part:
            _add_searches(part, selection, cache_dir)

    with Report(as_json) as whole, devices.open_worker(device) as remote:
        findings = Findings()
        if saved and (recipes or settings):
            raise UsageError("--from shows saved results, so it takes no recipes and no --set")
        for file in saved or ():
            findings.add(read_document(file), display_path(file))
        if not saved:
            selection = opt.make_selection(whole, recipes, settings, arch, target, no_lock=no_lock)
            devices.announce(whole, device, remote.kind, target)
            builder = opt.make_builder(cache_dir, compiler, jobs)
            if not check_lock(whole, selection, builder, locked, not recipes):
                return
            run(whole, selection, builder, remote)
            findings.add(whole.document(), "a search in the cache")
        path = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
        whole.extra["page"] = write_file(path, page(findings)).absolute()
        whole.say(f"wrote {display_path(path)}")
