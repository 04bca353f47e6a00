"""Decides whether a kernel is slower than before: by times on a GPU, and by counts without one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.base.results import OPTIONAL
from kbuild.device.monitor import POWER_CAP, Clocks
from kbuild.device.program import Program
from kbuild.hardware.occupancy import launch_occupancy
from kbuild.measure.bench.stats import Timing

FASTER, SAME, SLOWER, INCONCLUSIVE = "faster", "same", "slower", "inconclusive"
THRESHOLD = 0.025
_STANDARD_ERRORS = 3
# Among many shapes, some move by a few percent with where their buffers lie. So one shape of a
# sweep must change by this many thresholds.
_SHAPE_THRESHOLDS = 3
# Between two runs, times also move with where the buffers lie and how warm the card is.
_DRIFT = 0.005
_THROTTLED_DRIFT = 0.1
_TOO_NOISY = "the samples are too noisy: raise --max-time"


@dataclass(frozen=True)
class Figures:
    """What was measured of one case, in one version of its recipe."""

    timing: Timing | None = None
    clocks: Clocks | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    resources: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class BaselineFigures:
    """The part of the baseline's figures that a comparison shows."""

    median_us: float | None
    counts: Mapping[str, int] | None
    resources: Mapping[str, int]

    @classmethod
    def of(cls, figures: Figures) -> BaselineFigures:
        median_us = figures.timing.median_us if figures.timing else None
        return cls(median_us, figures.counts or None, figures.resources)


@dataclass(frozen=True)
class Comparison:
    verdict: str | None  # None if there is nothing to compare with
    reason: str = ""
    ratio: float | None = None  # of the time now to the time before
    margin: float | None = None  # relative, on each side of the ratio
    before: BaselineFigures | None = None
    # The part of the margin that is not noise, and that more samples or shapes do not reduce.
    drift: float | None = field(default=None, metadata=OPTIONAL)

    @property
    def label(self) -> str:
        return self.verdict or "not compared"

    @property
    def change(self) -> str:
        """The size of the change and the reason for the verdict, where they are known."""
        size = f"{self.ratio - 1:+.1%} ± {self.margin:.1%}" if self.ratio else ""
        return "; ".join(filter(None, (size, self.reason)))

    @property
    def summary(self) -> str:
        """Text such as "slower: +4.0% ± 0.3%"."""
        return ": ".join(filter(None, (self.label, self.change)))

    @property
    def stops_the_gate(self) -> bool:
        return self.verdict in (SLOWER, INCONCLUSIVE)

    def error(self, subject: str) -> KbuildError | None:
        """Return the error that fails the run, if `subject` is slower or may be."""
        if not self.stops_the_gate:
            return None
        kind = CheckFailed if self.verdict == SLOWER else CannotRun
        return kind(f"{subject} is {self.summary}")


def resources(program: Program) -> dict[str, int]:
    """Return the worst value of each resource among the kernels that the plan launches."""
    kernels = [program.kernel_of(launch) for launch in program.launches]
    per_sm = [launch_occupancy(launch, program.plan.target) for launch in program.launches]
    most = {
        name: max((getattr(kernel, name) for kernel in kernels), default=0)
        for name in ("registers", "spill_bytes", "stack_bytes")
    }
    return {
        **most,
        "shared_bytes": max((each.resources.shared_bytes for each in per_sm), default=0),
        "warps_per_sm": min((each.warps for each in per_sm), default=0),
    }


def _compare_times(ratio: float, margin: float, threshold: float, doubt: str) -> Comparison:
    """Judge a ratio of times. `doubt` is the reason to give if that is inconclusive.

    A change must be past the threshold and larger than the noise. To count as the same, the times
    must also rule out a change of twice the threshold.
    """
    size, limit = abs(math.log(ratio)), math.log1p(threshold)
    if size >= limit and size > margin:
        verdict = SLOWER if ratio > 1 else FASTER
    elif size < limit and size + margin < 2 * limit:
        verdict = SAME
    else:
        verdict = INCONCLUSIVE
    reason = doubt if verdict == INCONCLUSIVE else ""
    return Comparison(verdict, reason, ratio, margin)


def compare_paired(before: Figures, after: Figures, threshold: float) -> Comparison:
    """Compare samples that were taken in turns, so that a change of clocks affected both alike."""
    assert before.timing and after.timing
    pairs = zip(after.timing.series, before.timing.series, strict=True)
    ratios = Timing.of([now / then for now, then in pairs])
    margin = _STANDARD_ERRORS * ratios.noise
    comparison = _compare_times(ratios.median_us, margin, threshold, _TOO_NOISY)
    return replace(comparison, before=BaselineFigures.of(before))


def compare_saved(before: Figures, after: Figures, threshold: float) -> Comparison:
    """Compare two separate runs. Any difference that their clocks could explain counts as noise."""
    assert before.timing and after.timing
    drift, doubt = _DRIFT, _TOO_NOISY
    if before.clocks and after.clocks and (gap := _clock_gap(before.clocks, after.clocks)) > _DRIFT:
        drift += gap
        doubt = f"the clocks differ by {gap:.0%} between the runs: use --against-ref"
    throttled = {why for run in (before, after) if run.clocks for why in run.clocks.throttled}
    if severe := sorted(throttled - {POWER_CAP}):
        drift += _THROTTLED_DRIFT
        doubt = f"the card was throttled ({', '.join(severe)}): use --against-ref"
    ratio = after.timing.median_us / before.timing.median_us
    margin = _STANDARD_ERRORS * math.hypot(before.timing.noise, after.timing.noise) + drift
    comparison = _compare_times(ratio, margin, threshold, doubt)
    return replace(comparison, before=BaselineFigures.of(before), drift=drift)


def as_one_of_many(comparison: Comparison, count: int, threshold: float) -> Comparison:
    """Judge a shape of a sweep again, so that `count` shapes give no more false alarms than one."""
    if comparison.ratio is None or comparison.margin is None:
        return comparison
    normal = statistics.NormalDist()
    errors = -normal.inv_cdf(normal.cdf(-_STANDARD_ERRORS) / count)  # Bonferroni's correction
    drift = comparison.drift or 0.0
    margin = (comparison.margin - drift) * errors / _STANDARD_ERRORS + drift
    doubt = comparison.reason or _TOO_NOISY
    again = _compare_times(comparison.ratio, margin, _SHAPE_THRESHOLDS * threshold, doubt)
    return replace(again, before=comparison.before, drift=comparison.drift)


def compare_mean(comparisons: Sequence[Comparison], threshold: float) -> Comparison:
    """Judge a sweep by the geometric mean of its shapes' ratios. Noise averages out, but no drift.

    Counts have no ratio, so there the worst verdict of a shape is the sweep's.
    """
    timed = [each for each in comparisons if each.ratio]
    if not timed:
        verdicts = {each.verdict for each in comparisons}
        worst = next((v for v in (SLOWER, INCONCLUSIVE, FASTER, SAME) if v in verdicts), None)
        return Comparison(worst, "" if worst else "no shape could be compared")
    ratio = statistics.geometric_mean(each.ratio for each in timed if each.ratio)
    noise = math.hypot(*((each.margin or 0) - (each.drift or 0) for each in timed)) / len(timed)
    drift = statistics.fmean(each.drift or 0 for each in timed)
    doubt = statistics.mode([each.reason for each in timed if each.reason] or [_TOO_NOISY])
    return _compare_times(ratio, noise + drift, threshold, doubt)


def _clock_gap(before: Clocks, after: Clocks) -> float:
    """Return the larger relative difference, of the SM clocks or of the memory clocks."""
    pairs = [(after.sm_mhz, before.sm_mhz), (after.memory_mhz, before.memory_mhz)]
    return max(abs(math.log(max(now, 1) / max(then, 1))) for now, then in pairs)


@dataclass(frozen=True)
class _CountChange:
    what: str
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.what} {self.before:,} to {self.after:,}"


def compare_counts(before: Figures, after: Figures, threshold: float) -> Comparison:
    """More waste is always slower. More work is slower only if nothing else improved."""
    then = {**before.counts, **before.resources}
    now = {**after.counts, **after.resources}

    def change_in(key: str, what: str, tolerance: float = 0) -> list[_CountChange]:
        if key in then and key in now and abs(now[key] - then[key]) > tolerance:
            return [_CountChange(what, then[key], now[key])]
        return []

    def threshold_of(*keys: str) -> float:
        return threshold * sum(then.get(key, 0) for key in keys)

    waste = [
        *change_in("sectors", "sectors", threshold_of("sectors")),
        *change_in(
            "bank_conflicts", "bank conflicts", threshold_of("shared_requests", "bank_conflicts")
        ),
        *change_in("spill_bytes", "spill bytes"),
        *change_in("stack_bytes", "stack bytes"),
    ]
    work = [
        *change_in("instructions", "instructions", threshold_of("instructions")),
        *change_in("global_requests", "global requests", threshold_of("global_requests")),
        *change_in("barriers", "barriers", threshold_of("barriers")),
    ]
    warps = change_in("warps_per_sm", "warps for each SM")
    is_worse = [change.after > change.before for change in waste + work]
    is_worse += [change.after < change.before for change in warps]
    if not is_worse:
        verdict = SAME
    elif all(is_worse) or any(change.after > change.before for change in waste):
        verdict = SLOWER
    elif any(is_worse):
        verdict = INCONCLUSIVE
    else:
        verdict = FASTER
    reason = ", ".join(map(str, waste + work + warps))
    return Comparison(verdict, reason, before=BaselineFigures.of(before))
