"""`kbuild trace`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import CannotRun
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Report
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
    from kbuild.cli.printers import scenario as residents
    from kbuild.measure.colocate.run import ScenarioOptions, scenario_or_recipe, study
    from kbuild.measure.colocate.workload import amend

    with Report(as_json) as report, devices.open_worker(device) as remote:
        found = scenario_or_recipe(subject, find_project(Path()))
        found = amend(found, parse_settings(settings or ()), opt.parse_carveouts(carveout))
        if remote.kind == "cpu":
            for run in found.runs:
                report.add(run.recipe, None, "not_run", run=run.name)
            hint = "`kbuild occupancy` and `kbuild colocate` need none"
            raise CannotRun("a trace needs a GPU: the CPU device has no clock", hint=hint)
        options = ScenarioOptions(opt.parse_arches(arch), None, seed, timeout, compares=False)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        residents.report_trace(report, study(found, builder, remote, options), out)
