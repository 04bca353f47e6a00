"""`kbuild colocate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kbuild.base.errors import UsageError
from kbuild.cli import devices
from kbuild.cli import options as opt
from kbuild.cli.output import Output
from kbuild.hardware.target import find_card
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.cases import parse_settings
from kbuild.recipe.project import find_project


def colocate(
    scenario: Annotated[str, typer.Argument(help="A scenario's name or path.")],
    settings: opt.Set = None,
    carveout: opt.Carveouts = None,
    device: Annotated[
        opt.DeviceName, typer.Option(help="With cpu, only predict. With cuda, also measure.")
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
    from kbuild.cli.printers.scenario import print_colocation, print_runs
    from kbuild.measure.colocate.result import ColocateSummary, run_results
    from kbuild.measure.colocate.run import ScenarioOptions, run_scenario
    from kbuild.measure.colocate.workload import amend
    from kbuild.recipe.scenario import need_scenario

    with Output(as_json) as output, devices.open_worker(device) as worker:
        found = need_scenario(scenario, find_project(Path()), SCHEDULES)
        found = amend(found, parse_settings(settings or ()), opt.parse_carveouts(carveout))
        if not found.has_several_streams:
            raise UsageError(f"`{found.name}` has only one stream, so nothing runs side by side")
        if worker.kind == "cpu" and device is opt.DeviceName.auto:
            output.note("note: this machine has no NVIDIA GPU, so nothing is measured")
        if worker.kind == "cuda" and target:
            output.warn(
                "--target has no effect on a GPU: add --device cpu to predict for that card"
            )
        card = find_card(target) if target else None
        options = ScenarioOptions(opt.parse_arches(arch), card, seed, timeout, compares=True)
        builder = opt.make_builder(cache_dir, compiler, jobs)
        outcome = run_scenario(found, builder, worker, options)
        results, summary = run_results(outcome), ColocateSummary.of(outcome)
        output.add(*results)
        output.attach(summary)
        print_runs(output, outcome, results)
        print_colocation(output, outcome, summary)
        output.fail(*outcome.unmet_requirements())
