"""Predict and measure a scenario, and check it against its requirements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.build.builder import Builder
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.occupancy import launch_occupancy
from kbuild.hardware.target import Arch, Target, default_target
from kbuild.measure.colocate.execute import Observed, check_traceable, observe
from kbuild.measure.colocate.predict import Prediction, choose_carveouts, predictions
from kbuild.measure.colocate.timeline import Timeline
from kbuild.measure.colocate.workload import Workload, prepare, with_carveouts
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Project
from kbuild.recipe.project import one_recipe
from kbuild.recipe.scenario import AUTO, Run, Scenario, find_scenario, load_scenario


@dataclass(frozen=True)
class ScenarioOptions:
    arches: Sequence[Arch]
    target: Target | None  # the card to plan for if there is no GPU
    seed: int
    time_limit: float
    # Whether to time each run alone too, and to test each prediction on the GPU.
    compares: bool


@dataclass(frozen=True)
class ScenarioOutcome:
    scenario: Scenario
    target: Target
    workloads: Sequence[Workload]
    predictions: Sequence[Prediction]
    # If some pair does not share an SM: for each workload's index, a carveout with which all would.
    auto_carveouts: dict[int, int] | None
    observed: Observed | None
    warnings: Sequence[str]

    @property
    def timeline(self) -> Timeline:
        assert self.observed
        return Timeline(
            self.scenario.name, self.target.name, self.target.sms, self.observed.launches
        )

    @property
    def slowdowns(self) -> list[float]:
        """Each run's time beside the others, over its time alone. It is empty without a GPU."""
        if not self.observed:
            return []
        pairs = zip(self.observed.together.each, self.observed.alone, strict=True)
        return [together / alone for together, alone in pairs]

    def unmet_requirements(self) -> list[KbuildError]:
        return [*self._sharing_errors(), *self._slowdown_errors()]

    def _sharing_errors(self) -> Iterator[KbuildError]:
        """Check `must_share` by what the GPU showed, and where it showed nothing, by prediction."""
        where = self.scenario.must_share
        if not where:
            return
        for index, prediction in enumerate(self.predictions):
            if not prediction.is_in_order:
                continue
            predicted = prediction.verdict
            shares = self.observed.shared[index] if self.observed else None
            if shares is None:
                shares = predicted.shares
            first, second = prediction.first.label, prediction.second.label
            if shares is None:
                question = f"whether {second} can start beside {first}"
                yield CannotRun(f"cannot tell {question}: {predicted.reason}", where)
            elif not shares:
                why = predicted.reason if predicted.shares is False else "it did not, on this GPU"
                hint = 'set carveout = "auto"' if self.auto_carveouts else ""
                yield CheckFailed(f"{second} cannot start beside {first}: {why}", where, hint)

    def _slowdown_errors(self) -> Iterator[KbuildError]:
        if not self.scenario.max_slowdown:
            return
        limit, where = self.scenario.max_slowdown
        if not self.observed:
            yield CannotRun("a slowdown can be checked only on a GPU", where)
            return
        for workload, slowdown in zip(self.workloads, self.slowdowns, strict=True):
            if slowdown > limit:
                message = f"`{workload.name}` takes {slowdown:.2f} times as long as alone"
                yield CheckFailed(f"{message}, over the limit of {limit:g}", where)


def scenario_or_recipe(word: str, project: Project) -> Scenario:
    """Load the scenario that `word` names. A recipe counts as a scenario that runs it once."""
    if path := find_scenario(word, project):
        return load_scenario(path, SCHEDULES)
    recipe = one_recipe(word, project, SCHEDULES, Path(), None)
    return Scenario(recipe.name, recipe.description, (Run(recipe.name, recipe, {}, "only"),))


def _target(scenario: Scenario, worker: DeviceWorker, options: ScenarioOptions) -> Target:
    card = worker.info().target if worker.kind == "cuda" else options.target
    if card:
        return card
    selection = Selection((), (), arches=tuple(options.arches))
    return default_target(max(selection.arches_to_build(run.recipe)[0] for run in scenario.runs))


def run_scenario(
    scenario: Scenario, builder: Builder, worker: DeviceWorker, options: ScenarioOptions
) -> ScenarioOutcome:
    has_gpu = worker.kind == "cuda"
    target = _target(scenario, worker, options)
    workloads = prepare(scenario, builder, target, options.arches, options.seed, has_gpu)
    warnings = []
    automatic = [index for index, run in enumerate(scenario.runs) if run.carveout == AUTO]
    if automatic and scenario.has_several_streams:
        chosen = choose_carveouts(workloads, automatic, target) or {}
        workloads = with_carveouts(workloads, chosen)
        if not chosen:
            warnings.append('no carveouts are known to let these share, so "auto" changes nothing')
    predicted = predictions(workloads, target) if options.compares else []
    all_share = all(each.verdict.shares for each in predicted)
    auto_carveouts = (
        None if all_share else choose_carveouts(workloads, range(len(workloads)), target)
    )
    observed = None
    if has_gpu:
        check_traceable(workloads)
        warnings += _occupancy_changes(workloads, target)
        tested = predicted if options.compares else None
        observed = worker.call(observe, workloads, tested, options.time_limit)
    return ScenarioOutcome(
        scenario, target, workloads, predicted, auto_carveouts, observed, warnings
    )


def _occupancy_changes(workloads: Sequence[Workload], target: Target) -> Iterator[str]:
    """Warn of each kernel whose occupancy changes with the registers that tracing adds."""
    for workload in workloads:
        for plain, traced in zip(
            workload.program.launches, (workload.traced or workload.program).launches, strict=True
        ):
            before, after = (launch_occupancy(each, target).blocks for each in (plain, traced))
            if before != after:
                yield (
                    f"tracing changes the occupancy of `{plain.function.name}` from {before} to"
                    f" {after} blocks for each SM ({plain.function.registers} registers to"
                    f" {traced.function.registers}), so an untraced run may behave differently"
                )
