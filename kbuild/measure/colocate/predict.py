"""Which of a scenario's kernels can share an SM, and the carveouts that let them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.hardware.coresidency import CoresidencyAnswer, predict, shared_sizes
from kbuild.hardware.occupancy import BlockResources, launch_occupancy, percent_for, steps
from kbuild.hardware.target import Target
from kbuild.measure.colocate.workload import Workload, with_carveouts
from kbuild.runtime.rounding import cdiv
from kbuild.runtime.work import Launch


@dataclass(frozen=True)
class LaunchId:
    """One launch of a scenario, by its position in its workload's plan."""

    workload: int
    launch: int
    label: str


@dataclass(frozen=True)
class Prediction:
    first: LaunchId  # is running when the second is launched
    second: LaunchId
    verdict: CoresidencyAnswer
    # If they do not share: the carveouts of each with which they would, the other staying as it is.
    first_carveouts: tuple[range, ...] = ()
    second_carveouts: tuple[range, ...] = ()

    @property
    def is_in_order(self) -> bool:
        return self.first.workload < self.second.workload


def _resources(launch: Launch) -> BlockResources:
    return BlockResources.of(launch.function, launch)


def _can_share(first: Launch, second: Launch, target: Target) -> CoresidencyAnswer:
    held = min(launch_occupancy(first, target).blocks, cdiv(math.prod(first.grid), target.sms))
    answer = predict(_resources(first), held, _resources(second), target)
    is_grouped = any(math.prod(each.cluster) > 1 or each.cooperative for each in (first, second))
    if answer.shares and is_grouped:
        return CoresidencyAnswer(None, "single blocks would fit, but these must start in groups")
    return answer


def _launches(workloads: Sequence[Workload]) -> dict[LaunchId, Launch]:
    return {
        LaunchId(index, position, workload.label(launch)): launch
        for index, workload in enumerate(workloads)
        for position, launch in enumerate(workload.program.launches)
    }


def _pairs(workloads: Sequence[Workload]) -> Iterator[tuple[LaunchId, LaunchId]]:
    """Yield each two launches on different streams, in both orders."""
    for one, other in itertools.combinations(_launches(workloads), 2):
        if workloads[one.workload].run.stream != workloads[other.workload].run.stream:
            yield one, other
            yield other, one


def _percent_ranges(shares: Callable[[int], bool | None]) -> tuple[range, ...]:
    groups = (list(group) for works, group in itertools.groupby(range(101), shares) if works)
    return tuple(range(percents[0], percents[-1] + 1) for percents in groups)


def predictions(workloads: Sequence[Workload], target: Target) -> list[Prediction]:
    launches = _launches(workloads)

    def prediction(first: LaunchId, second: LaunchId) -> Prediction:
        one, other = launches[first], launches[second]
        answer = _can_share(one, other, target)
        answer = replace(
            answer, reason=answer.reason.format(first=first.label, second=second.label)
        )
        if answer.shares:
            return Prediction(first, second, answer)
        return Prediction(
            first,
            second,
            answer,
            _percent_ranges(lambda p: _can_share(replace(one, carveout=p), other, target).shares),
            _percent_ranges(lambda p: _can_share(one, replace(other, carveout=p), target).shares),
        )

    return [prediction(first, second) for first, second in _pairs(workloads)]


def choose_carveouts(
    workloads: Sequence[Workload], free: Sequence[int], target: Target
) -> dict[int, int] | None:
    """Return a carveout for each of the `free` workloads with which all pairs share, if any.

    All aim at one step. Of the steps that keep the most blocks resident, that is the smallest,
    which leaves the most L1 cache.
    """
    best = None
    most_blocks = -1
    for step in steps(target):
        chosen = {index: _percent_at(workloads[index], step, target) for index in free}
        launches = _launches(with_carveouts(workloads, chosen))
        pairs = _pairs(workloads)
        if all(_can_share(launches[a], launches[b], target).shares for a, b in pairs):
            blocks = sum(launch_occupancy(launch, target).blocks for launch in launches.values())
            if blocks > most_blocks:
                best = chosen
                most_blocks = blocks
    return best


def _percent_at(workload: Workload, step: int, target: Target) -> int:
    """Return the carveout that makes the most kernels set this step. The usual one wins a tie."""

    def kernels_at_step(percent: int) -> int:
        changed = (replace(launch, carveout=percent) for launch in workload.program.launches)
        return sum(shared_sizes(_resources(launch), target).chosen == {step} for launch in changed)

    return max(range(percent_for(step, target), -1, -1), key=kernels_at_step)
