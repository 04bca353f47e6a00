"""`kbuild colocate` and `kbuild trace`. NumPy is imported only once one of them runs."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import CannotRun, Location, UsageError
from kbuild.cli import options as opt
from kbuild.cli.output import Report
from kbuild.hardware.target import find_card
from kbuild.recipe.cases import parse_settings
from kbuild.recipe.model import Word
from kbuild.recipe.project import find_project

Carveouts = Annotated[
    list[str] | None,
    typer.Option(
        "--carveout",
        metavar="[RUN=]VALUE",
        help="A percentage, a size such as 64KB, auto or default; for one run, or for all.",
    ),
]


def _words(carveouts: list[str] | None) -> list[Word]:
    start = "--carveout "
    return [Word(x, Location(None, start + x, len(start), len(x))) for x in carveouts or ()]


def colocate(
    scenario: Annotated[str, typer.Argument(help="A scenario's name or path.")],
    settings: opt.Set = None,
    carveout: Carveouts = None,
    device: Annotated[
        opt.DeviceName, typer.Option(help="cpu only predicts; cuda also measures.")
    ] = opt.DeviceName.auto,
    arch: opt.Arches = None,
    target: opt.Card = None,
    compiler: opt.Compiler = None,
    seed: opt.Seed = 0,
    timeout: opt.Timeout = 30,
    cache_dir: opt.CacheDir = None,
    jobs: opt.Jobs = None,
    as_json: opt.Json = False,
) -> None:
    """Predict whether a scenario's kernels can share an SM, and on a GPU, measure it."""
    from kbuild.cli import residents
    from kbuild.device.worker import DeviceWorker
    from kbuild.measure.colocate.run import ScenarioOptions, study
    from kbuild.measure.colocate.workload import amend
    from kbuild.recipe.scenario import need_scenario

    with Report(as_json) as report, closing(DeviceWorker(device.value)) as remote:
        found = need_scenario(scenario, find_project(Path()))
        found = amend(found, parse_settings(settings or ()), _words(carveout))
        if not found.has_several_streams:
            raise UsageError(f"`{found.name}` has only one stream, so nothing runs side by side")
        if remote.kind == "cpu" and device is opt.DeviceName.auto:
            report.note("note: this machine has no NVIDIA GPU, so nothing is measured")
        if remote.kind == "cuda" and target:
            report.warn(
                "--target has no effect on a GPU: add --device cpu to predict for that card"
            )
        card = find_card(target) if target else None
        options = ScenarioOptions(opt.parse_arches(arch), card, seed, timeout, compares=True)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        residents.report_colocation(report, study(found, builder, remote, options))


def trace(
    subject: Annotated[str, typer.Argument(help="A recipe or a scenario, by name or path.")],
    settings: opt.Set = None,
    carveout: Carveouts = None,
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
    from kbuild.cli import residents
    from kbuild.device.worker import DeviceWorker
    from kbuild.measure.colocate.run import ScenarioOptions, scenario_or_recipe, study
    from kbuild.measure.colocate.workload import amend

    with Report(as_json) as report, closing(DeviceWorker(device.value)) as remote:
        found = scenario_or_recipe(subject, find_project(Path()))
        found = amend(found, parse_settings(settings or ()), _words(carveout))
        if remote.kind == "cpu":
            for run in found.runs:
                report.add(run.recipe, None, "not_run", run=run.name)
            hint = "`kbuild occupancy` and `kbuild colocate` need none"
            raise CannotRun("a trace needs a GPU: the CPU device has no clock", hint=hint)
        options = ScenarioOptions(opt.parse_arches(arch), None, seed, timeout, compares=False)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        residents.report_trace(report, study(found, builder, remote, options), out)
