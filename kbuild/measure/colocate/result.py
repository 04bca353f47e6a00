"""What `colocate` and `trace` say about a scenario."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE, OPTIONAL, Bindings
from kbuild.hardware.occupancy import BlockResources, launch_occupancy
from kbuild.measure.colocate.run import ScenarioOutcome
from kbuild.measure.colocate.timeline import Timeline
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.scenario import Scenario


@dataclass(frozen=True)
class ResidentKernel:
    name: str
    block: BlockResources = field(metadata=INLINE)
    blocks_per_sm: int


@dataclass(frozen=True)
class LaunchSpan:
    kernel: str
    repeat: int
    sms: Sequence[int]
    span_us: float


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """One run of a scenario. The times are None where they were not measured."""

    config: ConfigId = field(metadata=INLINE)
    status: str
    target: str | None = field(default=None, metadata=OPTIONAL)
    run: str
    case: Bindings | None = field(default=None, metadata=OPTIONAL)
    kernels: Sequence[ResidentKernel] | None = field(default=None, metadata=OPTIONAL)
    together_us: float | None = field(default=None, metadata=OPTIONAL)
    launches: Sequence[LaunchSpan] | None = field(default=None, metadata=OPTIONAL)
    alone_us: float | None = field(default=None, metadata=OPTIONAL)
    slowdown: float | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class PairMeasurement:
    shared: bool | None  # None if the test could not show it
    held: bool | None  # whether the prediction was right


@dataclass(frozen=True)
class PairResult:
    """Whether `second` can start on an SM where `first` is running."""

    first: str
    second: str
    shares: bool | None
    reason: str
    # The lowest and highest percentage of each range of carveouts with which they would share.
    first_carveouts: Sequence[tuple[int, int]]
    second_carveouts: Sequence[tuple[int, int]]
    measurement: PairMeasurement | None = field(metadata=INLINE)


@dataclass(frozen=True)
class SmUsage:
    sms_used: int
    busy_share: float  # of all the SMs' time, with any block
    shared_share: float  # of all the SMs' time, with blocks of two or more runs

    @classmethod
    def of(cls, timeline: Timeline) -> SmUsage:
        return cls(timeline.sms_used, *timeline.occupied())


@dataclass(frozen=True)
class ColocateSummary:
    pairs: Sequence[PairResult]
    auto_carveouts: Mapping[str, int] | None  # by run: those with which all would share
    total_us: float | None = field(metadata=OPTIONAL)
    usage: SmUsage | None = field(metadata=INLINE)

    @classmethod
    def of(cls, outcome: ScenarioOutcome) -> ColocateSummary:
        observed = outcome.observed
        carveouts = {
            outcome.workloads[index].name: percent
            for index, percent in (outcome.auto_carveouts or {}).items()
        }
        return cls(
            pairs=[_pair(outcome, index) for index in range(len(outcome.predictions))],
            auto_carveouts=carveouts or None,
            total_us=observed.together.total if observed else None,
            usage=SmUsage.of(outcome.timeline) if observed else None,
        )


@dataclass(frozen=True)
class TraceSummary:
    usage: SmUsage = field(metadata=INLINE)
    overhead: float  # the relative change in time that tracing causes

    @classmethod
    def of(cls, outcome: ScenarioOutcome) -> TraceSummary:
        assert outcome.observed
        overhead = outcome.observed.traced.total / outcome.observed.together.total - 1
        return cls(SmUsage.of(outcome.timeline), overhead)


@dataclass(frozen=True)
class TraceFiles:
    page: Path
    trace: Path


def run_results(outcome: ScenarioOutcome) -> list[RunResult]:
    return [_run_result(outcome, index) for index in range(len(outcome.workloads))]


def not_run_results(scenario: Scenario) -> list[RunResult]:
    return [
        RunResult(config=ConfigId.of(run.recipe), status="not_run", run=run.name)
        for run in scenario.runs
    ]


def _run_result(outcome: ScenarioOutcome, index: int) -> RunResult:
    workload, observed = outcome.workloads[index], outcome.observed
    plan = workload.program.plan
    kernels = []
    for launch in workload.program.launches:
        per_sm = launch_occupancy(launch, outcome.target)
        kernels.append(ResidentKernel(launch.function.name, per_sm.resources, per_sm.blocks))
    together_us = launches = alone_us = slowdown = None
    if observed:
        together_us = observed.together.each[index]
        launches = [
            LaunchSpan(launch.kernel, launch.repeat, launch.sms, launch.span_us)
            for launch in observed.launches
            if launch.run == workload.name
        ]
    if observed and observed.alone:
        alone_us = observed.alone[index]
        slowdown = outcome.slowdowns[index]
    return RunResult(
        config=ConfigId.of(workload.run.recipe, plan.config),
        status="measured" if observed else "predicted",
        target=outcome.target.name,
        run=workload.name,
        case=plan.case,
        kernels=kernels,
        together_us=together_us,
        launches=launches,
        alone_us=alone_us,
        slowdown=slowdown,
    )


def _pair(outcome: ScenarioOutcome, index: int) -> PairResult:
    prediction = outcome.predictions[index]
    shares = prediction.verdict.shares
    measurement = None
    if outcome.observed:
        shared = outcome.observed.shared[index]
        held = None if shared is None or shares is None else shared == shares
        measurement = PairMeasurement(shared, held)
    return PairResult(
        first=prediction.first.label,
        second=prediction.second.label,
        shares=shares,
        reason=prediction.verdict.reason,
        first_carveouts=[(span[0], span[-1]) for span in prediction.first_carveouts],
        second_carveouts=[(span[0], span[-1]) for span in prediction.second_carveouts],
        measurement=measurement,
    )
