"""Is it slower than before? From times on a GPU, and from counts and resources without one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kbuild.device.monitor import POWER_CAP, Clocks
from kbuild.device.program import Program
from kbuild.hardware.occupancy import occupancy
from kbuild.measure.bench.stats import Timing

FASTER, SAME, SLOWER, INCONCLUSIVE = "faster", "same", "slower", "inconclusive"
THRESHOLD = 0.025
_STANDARD_ERRORS = 3
# Between two runs, times also move with where the buffers lie and how warm the card is.
_DRIFT, _THROTTLED_DRIFT = 0.005, 0.1


@dataclass(frozen=True)
class Figures:
    """What is known of one case in one version."""

    timing: Timing | None = None
    clocks: Clocks | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    resources: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    what: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.what} {self.before:,} to {self.after:,}"


@dataclass(frozen=True)
class Comparison:
    verdict: str | None  # None if there is nothing to compare with
    reason: str = ""
    ratio: float | None = None  # of the time now to the time before
    margin: float | None = None  # relative, on each side of the ratio
    before: Figures | None = None


def resources(program: Program) -> dict[str, int]:
    """The worst of each among the kernels that the plan launches."""
    calls, target = program.calls, program.plan.target
    most = {
        name: max((getattr(call.kernel, name) for call in calls), default=0)
        for name in ("registers", "spill_bytes", "stack_bytes")
    }
    return {
        **most,
        "shared_bytes": max((call.demand.shared_bytes for call in calls), default=0),
        "warps_per_sm": min((occupancy(call.demand, target).warps for call in calls), default=0),
    }


def _by_ratio(ratio: float, margin: float, threshold: float) -> str:
    """A change is past the threshold and clear of the noise. `same` rules out twice as much."""
    size, limit = abs(math.log(ratio)), math.log1p(threshold)
    if size >= limit and size > margin:
        return SLOWER if ratio > 1 else FASTER
    return SAME if size < limit and size + margin < 2 * limit else INCONCLUSIVE


def compare_paired(before: Figures, after: Figures, threshold: float) -> Comparison:
    """Of samples taken in turns. Whatever the clocks did, they did to both."""
    assert before.timing and after.timing
    pairs = zip(after.timing.series, before.timing.series, strict=True)
    ratios = Timing.of([now / then for now, then in pairs])
    ratio, margin = ratios.median_us, _STANDARD_ERRORS * ratios.noise
    verdict = _by_ratio(ratio, margin, threshold)
    reason = "the samples are too noisy: raise --max-time" * (verdict == INCONCLUSIVE)
    return Comparison(verdict, reason, ratio, margin, before)


def compare_saved(before: Figures, after: Figures, threshold: float) -> Comparison:
    """Of two runs. What their clocks could explain counts as noise."""
    assert before.timing and after.timing
    drift, reason = _DRIFT, "the samples are too noisy: raise --max-time"
    if (then := before.clocks) and (now := after.clocks):
        pairs = (now.sm_mhz, then.sm_mhz), (now.memory_mhz, then.memory_mhz)
        if (gap := max(abs(math.log(max(a, 1) / max(b, 1))) for a, b in pairs)) > _DRIFT:
            drift += gap
            reason = f"the clocks differ by {gap:.0%} between the runs: use --against-ref"
    throttled = {why for each in (before, after) if each.clocks for why in each.clocks.throttled}
    if severe := sorted(throttled - {POWER_CAP}):
        drift += _THROTTLED_DRIFT
        reason = f"the card was throttled ({', '.join(severe)}): use --against-ref"
    ratio = after.timing.median_us / before.timing.median_us
    margin = _STANDARD_ERRORS * math.hypot(before.timing.noise, after.timing.noise) + drift
    verdict = _by_ratio(ratio, margin, threshold)
    return Comparison(verdict, reason * (verdict == INCONCLUSIVE), ratio, margin, before)


def compare_counts(before: Figures, after: Figures, threshold: float) -> Comparison:
    """Waste always counts as slower. More work is slower unless something else was gained."""
    then, now = ({**each.counts, **each.resources} for each in (before, after))

    def moved(key: str, what: str, least: float) -> list[Change]:
        is_known = key in then and key in now
        is_moved = is_known and abs(now[key] - then[key]) > least
        return [Change(what, then[key], now[key])] if is_moved else []

    def share(*keys: str) -> float:
        return threshold * sum(then.get(key, 0) for key in keys)

    waste = [
        *moved("sectors", "sectors", share("sectors")),
        *moved("bank_conflicts", "bank conflicts", share("shared_requests", "bank_conflicts")),
        *moved("spill_bytes", "spill bytes", 0),
        *moved("stack_bytes", "stack bytes", 0),
    ]
    work = [
        *moved("instructions", "instructions", share("instructions")),
        *moved("global_requests", "global requests", share("global_requests")),
        *moved("barriers", "barriers", share("barriers")),
    ]
    warps = moved("warps_per_sm", "warps for each SM", 0)
    is_worse = [c.after > c.before for c in waste + work] + [c.after < c.before for c in warps]
    verdict = INCONCLUSIVE if any(is_worse) else FASTER if is_worse else SAME
    if any(change.after > change.before for change in waste) or (is_worse and all(is_worse)):
        verdict = SLOWER
    return Comparison(verdict, ", ".join(map(str, waste + work + warps)), before=before)
