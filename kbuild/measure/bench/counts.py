"""`bench` on the CPU device counts instructions and memory accesses. It times nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from kbuild.device.emulator.abi import SITE_COUNTS
from kbuild.device.program import Program
from kbuild.device.protocol import CountingDevice
from kbuild.measure.bench.peers import BENCH_ROUNDS
from kbuild.measure.verify.check import check, first_inputs
from kbuild.measure.verify.trials import Trial
from kbuild.runtime.arithmetic import prev_pow2

# A shape is quick to count if it is within these limits. They are not times, so that the same
# shape is chosen on every machine.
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
    worst: dict[str, list[Line]]  # for each kind of count, the lines that have the most


def count(device: CountingDevice, program: Program, time_limit: float, budget: int) -> Counted:
    """Count one call on seeded data. Verify it too, since a wrong kernel gets no figures."""
    with device.open(program) as session:
        for name, array in first_inputs(program.plan).items():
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
    """Halve the largest dimension that is not `fixed` and that the recipe lets be halved."""
    assert trial.program
    plan = trial.program.plan
    sizes = {name: int(plan.values[name]) for name in trial.recipe.dimensions if name not in fixed}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        half = sizes[name] // 2
        if half == 0:
            continue
        for size in (half, prev_pow2(half)):
            smaller = trial.vary({**plan.case, name: size})
            if smaller.program:
                return smaller
    return None


def quick_shapes(trial: Trial, fixed: Collection[str]) -> Iterator[Trial]:
    """Halve the trial again and again, and yield each that is quick to count, or is the last."""
    while trial.program:
        plan = trial.program.plan
        smaller = halve(trial, fixed)
        elements = max((buffer.size for buffer in plan.buffers.values()), default=0)
        if smaller is None or (elements <= MOST_ELEMENTS and (plan.flops or 0) <= MOST_FLOPS):
            yield trial
        if smaller is None:
            return
        trial = smaller
