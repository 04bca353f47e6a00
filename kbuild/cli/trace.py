"""`kbuild trace`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import CannotRun, display_path
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output, file_name, write_file
from kbuild.recipe.cases import parse_settings
from kbuild.recipe.project import find_project


def trace(
    subject: Annotated[str, typer.Argument(help="A recipe or a scenario, by name or path.")],
    settings: opt.Set = None,
    carveout: opt.Carveouts = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where to write the page and the trace.")
    ] = Path(),
    device: Annotated[
        opt.DeviceName, typer.Option(help="A trace needs a GPU.")
    ] = opt.DeviceName.auto,
    arch: opt.Arches = None,
    compiler: opt.Compiler = None,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Record each block's SM, start and end, as an HTML page and a trace for Perfetto."""
    from kbuild.cli.printers.scenario import print_runs, print_trace, trace_captions
    from kbuild.deliver.report.perfetto import trace_json
    from kbuild.deliver.report.timeline_page import page
    from kbuild.measure.colocate.result import (
        TraceFiles,
        TraceSummary,
        not_run_results,
        run_results,
    )
    from kbuild.measure.colocate.run import ScenarioOptions, run_scenario, scenario_or_recipe
    from kbuild.measure.colocate.workload import amend

    with Output(as_json) as output, devices.open_worker(device) as worker:
        scenario = scenario_or_recipe(subject, find_project(Path()))
        scenario = amend(scenario, parse_settings(settings or ()), opt.parse_carveouts(carveout))
        if worker.kind == "cpu":
            output.add(*not_run_results(scenario))
            hint = "`kbuild occupancy` and `kbuild colocate` work without one"
            raise CannotRun("a trace needs a GPU: the CPU device has no clock", hint=hint)
        options = ScenarioOptions(opt.parse_arches(arch), None, seed, timeout, compares=False)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        outcome = run_scenario(scenario, builder, worker, options)
        results, summary = run_results(outcome), TraceSummary.of(outcome)
        output.add(*results)
        output.attach(summary)
        print_runs(output, outcome, results)
        print_trace(output, outcome, summary)

        stem = file_name(scenario.name)
        html = page(outcome.timeline, trace_captions(outcome, summary))
        page_path = write_file(out / f"{stem}.html", html)
        trace_path = write_file(out / f"{stem}.trace.json", trace_json(outcome.timeline))
        output.attach(TraceFiles(page_path.absolute(), trace_path.absolute()))
        output.say(f"  wrote {display_path(page_path)} and {display_path(trace_path)}")
