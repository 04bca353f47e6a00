"""From a scenario to all that is known about it, and whether it meets its requirements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.build.builder import Builder
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.occupancy import occupancy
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
    target: Target | None  # where there is no GPU
    seed: int
    time_limit: float
    compares: bool  # each run alone with all together, and each prediction with what happens


@dataclass(frozen=True)
class ScenarioOutcome:
    scenario: Scenario
    target: Target
    tenants: Sequence[Workload]
    predictions: Sequence[Prediction]
    remedy: dict[int, int] | None  # carveouts with which all would share, if they do not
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
        pairs = (
            zip(self.observed.together.each, self.observed.alone, strict=True)
            if self.observed
            else ()
        )
        return [together / alone for together, alone in pairs]

    def unmet(self) -> Iterator[KbuildError]:
        """What a GPU showed counts; the prediction counts where there is nothing else."""
        seen = self.observed.shared if self.observed else [None] * len(self.predictions)
        where = self.scenario.must_share
        for each, shared in zip(self.predictions, seen, strict=True):
            shares = each.verdict.shares if shared is None else shared
            pair = f"{each.second.label} can start beside {each.first.label}"
            if where and each.is_in_order and shares is None:
                yield CannotRun(f"cannot tell whether {pair}: {each.verdict.reason}", where)
            elif where and each.is_in_order and not shares:
                why = (
                    each.verdict.reason
                    if each.verdict.shares is False
                    else "it did not, on this GPU"
                )
                hint = 'set carveout = "auto"' if self.remedy else ""
                yield CheckFailed(f"{pair.replace(' can ', ' cannot ', 1)}: {why}", where, hint)
        if self.scenario.max_slowdown:
            limit, place = self.scenario.max_slowdown
            if not self.observed:
                yield CannotRun("a slowdown can be checked only on a GPU", place)
            for tenant, slowdown in zip(self.tenants, self.slowdowns, strict=False):
                if slowdown > limit:
                    message = f"`{tenant.name}` takes {slowdown:.2f} times as long as alone"
                    yield CheckFailed(f"{message}, over the limit of {limit:g}", place)


def scenario_or_recipe(word: str, project: Project) -> Scenario:
    """A recipe counts as a scenario that runs it once."""
    if path := find_scenario(word, project):
        return load_scenario(path, SCHEDULES)
    recipe = one_recipe(word, project, SCHEDULES, Path(), None)
    return Scenario(recipe.name, recipe.description, (Run(recipe.name, recipe, {}, "only"),))


def _target(scenario: Scenario, remote: DeviceWorker, options: ScenarioOptions) -> Target:
    if card := (remote.info().target if remote.kind == "cuda" else options.target):
        return card
    selection = Selection((), (), arches=tuple(options.arches))
    return default_target(max(selection.arches_to_build(run.recipe)[0] for run in scenario.runs))


def study(
    scenario: Scenario, builder: Builder, remote: DeviceWorker, options: ScenarioOptions
) -> ScenarioOutcome:
    has_gpu, target = remote.kind == "cuda", _target(scenario, remote, options)
    tenants = prepare(scenario, builder, target, options.arches, options.seed, has_gpu)
    warnings = []
    free = [index for index, run in enumerate(scenario.runs) if run.carveout == AUTO]
    if free and scenario.has_several_streams:
        chosen = choose_carveouts(tenants, free, target) or {}
        tenants = with_carveouts(tenants, chosen)
        if not chosen:
            warnings.append('no carveouts are known to let these share, so "auto" changes nothing')
    predicted = predictions(tenants, target) if options.compares else []
    all_share = all(each.verdict.shares for each in predicted)
    remedy = None if all_share else choose_carveouts(tenants, range(len(tenants)), target)
    observed = None
    if has_gpu:
        check_traceable(tenants)
        warnings += _occupancy_changes(tenants, target)
        tested = predicted if options.compares else None
        observed = remote.call(observe, tenants, tested, options.time_limit)
    return ScenarioOutcome(scenario, target, tenants, predicted, remedy, observed, warnings)


def _occupancy_changes(tenants: Sequence[Workload], target: Target) -> Iterator[str]:
    for tenant in tenants:
        for plain, traced in zip(
            tenant.program.calls, (tenant.traced or tenant.program).calls, strict=True
        ):
            before, after = (occupancy(call.demand, target).blocks for call in (plain, traced))
            if before != after:
                yield (
                    f"tracing changes the occupancy of `{plain.kernel.name}` from {before} to"
                    f" {after} blocks for each SM ({plain.kernel.registers} registers to"
                    f" {traced.kernel.registers}), so its timeline may not be the untraced one's"
                )
