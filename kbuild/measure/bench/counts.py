"""`bench` on the CPU device: what a plan does, counted exactly. There is no time in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.device.emulator.abi import SITE_COUNTS
from kbuild.device.program import Program
from kbuild.measure.bench.peers import BENCH_ROUNDS
from kbuild.measure.verify.check import ROUNDS, check
from kbuild.measure.verify.data import make_inputs
from kbuild.measure.verify.trials import Trial

if TYPE_CHECKING:
    from kbuild.device.cpu import CpuDevice

# What counts as quick. They are counts, so that the same shape is chosen on every machine.
MOST_ELEMENTS = 1 << 22
MOST_FLOPS = 1 << 28
MOST_INSTRUCTIONS = 1 << 30
TOTALS = ("instructions", *SITE_COUNTS)
_WORST_LINES = 3


@dataclass(frozen=True)
class Line:
    file: Path
    line: int
    counts: Counter[str]


@dataclass(frozen=True)
class Counted:
    totals: dict[str, int]
    worst: dict[str, list[Line]]  # by what they are worst at


def count(device: CpuDevice, program: Program, time_limit: float, budget: int) -> Counted:
    """Count one call on seeded data; and verify, since a wrong kernel gets no figures."""
    with device.open(program) as session:
        for name, array in make_inputs(program.plan, 0, ROUNDS[0][0]).items():
            session.write(name, array)
        by_place = session.count(time_limit, budget)
    check(device, program, time_limit, BENCH_ROUNDS)
    totals: Counter[str] = Counter()
    lines: dict[tuple[Path, int], Counter[str]] = {}
    for place, counts in by_place.items():
        totals.update(counts)
        counts["excess_sectors"] = counts["sectors"] - counts["ideal_sectors"]
        if origin := program.built.origin(place):
            lines.setdefault(origin, Counter()).update(counts)
    worst = {}
    for key in ("excess_sectors", "bank_conflicts", "instructions"):
        ranked = sorted((-counts[key], origin) for origin, counts in lines.items() if counts[key])
        worst[key] = [Line(*origin, lines[origin]) for _, origin in ranked[:_WORST_LINES]]
    return Counted({key: totals[key] for key in TOTALS}, worst)


def halve(trial: Trial, fixed: Collection[str]) -> Trial | None:
    """The trial with half of the largest dimension that allows it, and is not `fixed`."""
    assert trial.program
    plan = trial.program.plan
    free = sorted(
        (name for name in trial.recipe.dimensions if name not in fixed),
        key=lambda name: -int(plan.values[name]),
    )
    halved = (
        trial.vary({**plan.case, name: size})
        for name in free
        for half in [int(plan.values[name]) // 2]
        for size in (half, 1 << max(half.bit_length() - 1, 0))
        if 0 < size <= half
    )
    return next((other for other in halved if other.program), None)


def quick_shapes(trial: Trial, fixed: Collection[str]) -> Iterator[Trial]:
    """Ever smaller trials that are quick."""
    while trial.program:
        plan, smaller = trial.program.plan, halve(trial, fixed)
        elements = max((buffer.size for buffer in plan.buffers.values()), default=0)
        if smaller is None or (elements <= MOST_ELEMENTS and (plan.flops or 0) <= MOST_FLOPS):
            yield trial
        if smaller is None:
            return
        trial = smaller
