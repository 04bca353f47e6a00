"""The occupancy of each launch of a compiled plan, for `kbuild occupancy`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import KbuildError
from kbuild.base.results import INLINE, OPTIONAL, Bindings, status_of
from kbuild.build.results import Build
from kbuild.hardware.occupancy import (
    Advice,
    BlockResources,
    Occupancy,
    Waves,
    advise,
    launch_occupancy,
    waves,
)
from kbuild.plan.config_id import ConfigId
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_work
from kbuild.recipe.model import Recipe


@dataclass(frozen=True)
class KernelOccupancy:
    name: str
    blocks_per_sm: int
    limited_by: Sequence[str]
    warps_per_sm: int
    occupancy: float
    limits: Mapping[str, int]
    block: BlockResources = field(metadata=INLINE)
    carveout_step_bytes: int
    grid_blocks: int
    waves: float
    last_wave_blocks: int
    idle_tail: float
    advice: Sequence[Advice]


@dataclass(frozen=True, kw_only=True)
class OccupancyResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    target: str | None = field(default=None, metadata=OPTIONAL)
    case: Bindings | None = field(default=None, metadata=OPTIONAL)
    kernels: Sequence[KernelOccupancy] = ()
    message: str

    @classmethod
    def failure(cls, recipe: Recipe, error: KbuildError) -> OccupancyResult:
        return cls(config=ConfigId.of(recipe), status=status_of(error), message=str(error))


@dataclass(frozen=True)
class LaunchOccupancy:
    kernel: str
    grid_blocks: int
    cluster_blocks: int
    per_sm: Occupancy

    @property
    def waves(self) -> Waves:
        return waves(self.per_sm, self.grid_blocks, self.cluster_blocks)

    def result(self) -> KernelOccupancy:
        per_sm = self.per_sm
        return KernelOccupancy(
            name=self.kernel,
            blocks_per_sm=per_sm.blocks,
            limited_by=per_sm.limited_by,
            warps_per_sm=per_sm.warps,
            occupancy=per_sm.share,
            limits=per_sm.limits,
            block=per_sm.resources,
            carveout_step_bytes=per_sm.step,
            grid_blocks=self.grid_blocks,
            waves=self.waves.count,
            last_wave_blocks=self.waves.last_blocks,
            idle_tail=self.waves.idle,
            advice=advise(per_sm, self.grid_blocks),
        )


@dataclass(frozen=True)
class OccupancyOutcome:
    launches: Sequence[LaunchOccupancy]
    result: OccupancyResult
    error: KbuildError | None


def plan_occupancy(plan: Plan, build: Build) -> OccupancyOutcome:
    """Work out each launch's occupancy.

    A launch that does not fit the card or the recipe's budget is included, beside its error,
    because that is when its occupancy is of most interest.
    """
    error, launches = build.error, []
    try:
        if build.built:
            for launch in make_work(plan, build.built.artifact, checks_resources=False).launches:
                per_sm = launch_occupancy(launch, plan.target)
                sizes = math.prod(launch.grid), math.prod(launch.cluster)
                launches.append(LaunchOccupancy(launch.function.name, *sizes, per_sm))
            make_work(plan, build.built.artifact)
    except KbuildError as refusal:
        error = error or refusal
    result = OccupancyResult(
        config=ConfigId.of(plan.config.recipe, plan.config),
        status=status_of(error),
        target=plan.target.name,
        case=plan.case,
        kernels=[launch.result() for launch in launches],
        message=str(error or ""),
    )
    return OccupancyOutcome(launches, result, error)
