"""Which of a scenario's kernels can share an SM, and the carveouts that let them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.device.program import Call
from kbuild.hardware.coresidency import CoresidencyAnswer, predict, shared_sizes
from kbuild.hardware.occupancy import occupancy, percent_for, steps
from kbuild.hardware.target import Target
from kbuild.measure.colocate.workload import Workload, with_carveouts
from kbuild.runtime.rounding import cdiv


@dataclass(frozen=True)
class LaunchId:
    """One launch of a run's plan."""

    tenant: int
    call: int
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
        return self.first.tenant < self.second.tenant


def _verdict(first: Call, second: Call, target: Target) -> CoresidencyAnswer:
    most = occupancy(first.demand, target).blocks
    held = min(most, cdiv(math.prod(first.step.grid), target.sms))
    verdict = predict(first.demand, held, second.demand, target)
    if verdict.shares and any(
        math.prod(c.cluster) > 1 or c.step.cooperative for c in (first, second)
    ):
        return CoresidencyAnswer(None, "single blocks would fit, but these must start in groups")
    return verdict


def _pairs(tenants: Sequence[Workload]) -> Iterator[tuple[LaunchId, Call, LaunchId, Call]]:
    launches = [
        (LaunchId(i, j, t.label(call)), call)
        for i, t in enumerate(tenants)
        for j, call in enumerate(t.program.calls)
    ]
    for one, other in itertools.combinations(launches, 2):
        if tenants[one[0].tenant].run.stream != tenants[other[0].tenant].run.stream:
            yield (*one, *other)
            yield (*other, *one)


def _at(call: Call, percent: int) -> Call:
    return replace(call, step=replace(call.step, carveout=percent))


def _ranges(shares: Callable[[int], bool | None]) -> tuple[range, ...]:
    runs = (list(group) for works, group in itertools.groupby(range(101), shares) if works)
    return tuple(range(percents[0], percents[-1] + 1) for percents in runs)


def _prediction(
    first: LaunchId, one: Call, second: LaunchId, other: Call, target: Target
) -> Prediction:
    verdict = _verdict(one, other, target)
    named = replace(verdict, reason=verdict.reason.format(first=first.label, second=second.label))
    if verdict.shares:
        return Prediction(first, second, named)
    return Prediction(
        first,
        second,
        named,
        _ranges(lambda percent: _verdict(_at(one, percent), other, target).shares),
        _ranges(lambda percent: _verdict(one, _at(other, percent), target).shares),
    )


def predictions(tenants: Sequence[Workload], target: Target) -> list[Prediction]:
    """For each two launches on different streams, in each order."""
    return [_prediction(*pair, target) for pair in _pairs(tenants)]


def choose_carveouts(
    tenants: Sequence[Workload], free: Sequence[int], target: Target
) -> dict[int, int] | None:
    """A carveout for each of the `free` tenants, with which every pair shares in either order.

    They all aim at one step: the smallest, which leaves most L1, that costs none of them a block.
    """

    def resident(trial: Sequence[Workload]) -> int:
        return sum(occupancy(c.demand, target).blocks for t in trial for c in t.program.calls)

    working = []
    for step in steps(target):
        chosen = {index: _percent_at(tenants[index], step, target) for index in free}
        try_out = with_carveouts(tenants, chosen)
        if all(_verdict(one, other, target).shares for _, one, _, other in _pairs(try_out)):
            working.append((resident(try_out), chosen))
    return max(working, key=lambda found: found[0])[1] if working else None


def _percent_at(tenant: Workload, step: int, target: Target) -> int:
    """The carveout with which most of its kernels set this step; the usual one if it will do."""
    usual = percent_for(step, target)

    def hits(percent: int) -> int:
        demands = (_at(call, percent).demand for call in tenant.program.calls)
        return sum(shared_sizes(demand, target).chosen == {step} for demand in demands)

    return max(range(usual, -1, -1), key=hits)
