"""What `bench` says about a case, and about the whole run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.results import INLINE, OPTIONAL, Bindings, Positive, status_of
from kbuild.device.monitor import Clocks
from kbuild.measure.bench.ceilings import Floor
from kbuild.measure.bench.counts import TOTALS, Counted
from kbuild.measure.bench.gate import Comparison, Figures
from kbuild.measure.bench.measure import Measurement, PeerTiming
from kbuild.measure.bench.stats import Timing
from kbuild.measure.bench.sweep.result import SweepSummary
from kbuild.measure.verify.result import CaseResult
from kbuild.plan.plan import Plan

# The key of a ceiling ends with its unit.
GB_PER_S, TFLOP_PER_S = "_gb_per_s", "_tflop_per_s"


@dataclass(frozen=True)
class PeerResult:
    name: str
    status: str
    message: str
    median_us: Positive | None = field(default=None, metadata=OPTIONAL)
    spread: float | None = field(default=None, metadata=OPTIONAL)
    samples: int | None = field(default=None, metadata=OPTIONAL)
    speedup: float | None = field(default=None, metadata=OPTIONAL)  # its time over kbuild's

    @classmethod
    def of(cls, peer: PeerTiming, own: Timing) -> PeerResult:
        status = status_of(peer.error, "measured")
        message = peer.error.message if peer.error else ""
        if (timing := peer.timing) is None:
            return cls(peer.name, status, message)
        speedup = timing.median_us / own.median_us
        return cls(
            peer.name, status, message, timing.median_us, timing.spread, timing.samples, speedup
        )


@dataclass(frozen=True)
class GpuResult:
    """The time of a case on a GPU, and the rates that follow from it."""

    median_us: Positive
    spread: float
    samples: Positive
    gb_per_s: float
    tflop_per_s: float | None  # None if the recipe gives no `flops`
    bound: str  # which ceiling is nearer: "memory" or "arithmetic"
    ceiling_share: float
    input_sets: int
    peers: Sequence[PeerResult]
    warm: bool
    suspect: bool  # whether it is faster than the card's ceilings allow
    clocks: Clocks | None = None

    @classmethod
    def of(cls, plan: Plan, measurement: Measurement, floor: Floor, warm: bool) -> GpuResult:
        timing = measurement.timing
        return cls(
            median_us=timing.median_us,
            spread=timing.spread,
            samples=timing.samples,
            gb_per_s=plan.bytes_moved / timing.median_us / 1e3,
            tflop_per_s=plan.flops / timing.median_us / 1e6 if plan.flops else None,
            bound="memory" if floor.us == floor.memory_us else "arithmetic",
            ceiling_share=floor.us / timing.median_us,
            input_sets=measurement.sets,
            peers=[PeerResult.of(peer, timing) for peer in measurement.peers],
            warm=warm,
            # With a warm L2, a kernel may well beat the bandwidth of DRAM.
            suspect=not warm and floor.makes_suspect(timing.median_us),
            clocks=measurement.clocks,
        )

    @property
    def timing(self) -> Timing:
        return Timing(self.median_us, self.spread, int(self.samples))

    @property
    def best_peer(self) -> PeerResult | None:
        timed = [peer for peer in self.peers if peer.speedup]
        return min(timed, key=lambda peer: peer.speedup or 0, default=None)

    @property
    def throttled(self) -> Sequence[str]:
        return self.clocks.throttled if self.clocks else ()


@dataclass(frozen=True)
class LineCount:
    file: Path
    line: int
    count: int


@dataclass(frozen=True)
class CpuCounts:
    """What one call did on the CPU device."""

    instructions: int
    global_requests: int
    global_bytes: int
    sectors: int
    ideal_sectors: int
    shared_requests: int
    bank_conflicts: int
    barriers: int
    worst_lines: Mapping[str, Sequence[LineCount]]  # by what they are worst at

    @classmethod
    def of(cls, counted: Counted) -> CpuCounts:
        worst_lines = {
            kind: [LineCount(line.file, line.line, line.counts[kind]) for line in lines]
            for kind, lines in counted.worst.items()
        }
        return cls(**counted.totals, worst_lines=worst_lines)

    @property
    def totals(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in TOTALS}


@dataclass(frozen=True)
class BenchResult(CaseResult):
    gpu: GpuResult | None = field(default=None, metadata=INLINE)
    counts: CpuCounts | None = field(default=None, metadata=OPTIONAL)
    # On the CPU device `case` may have been made smaller. This is the case that was asked for.
    bench_case: Bindings | None = field(default=None, metadata=OPTIONAL)
    resources: Mapping[str, int] | None = field(default=None, metadata=OPTIONAL)
    swept: bool | None = field(default=None, metadata=OPTIONAL)  # True if `report` added the shape
    comparison: Comparison | None = field(default=None, metadata=OPTIONAL)
    sweep: int | None = field(default=None, metadata=OPTIONAL)  # its sweep's index in `sweeps`

    @property
    def asked_case(self) -> Bindings:
        return self.bench_case or self.case

    @property
    def figures(self) -> Figures:
        resources = self.resources or {}
        if self.gpu:
            return Figures(self.gpu.timing, self.gpu.clocks, resources=resources)
        return Figures(counts=self.counts.totals if self.counts else {}, resources=resources)


@dataclass(frozen=True)
class BenchMachine:
    device: str
    name: str
    driver: str | None


@dataclass(frozen=True)
class BenchSummary:
    machine: BenchMachine | None = None  # a saved file may lack it
    ceilings: Mapping[str, Positive] | None = field(default=None, metadata=OPTIONAL)
    against: str | None = field(default=None, metadata=OPTIONAL)  # the baseline's name
    sweeps: Sequence[SweepSummary] | None = field(default=None, metadata=OPTIONAL)

    @property
    def driver(self) -> str | None:
        return self.machine.driver if self.machine else None


def ceiling_rates(per_microsecond: Mapping[str, float]) -> dict[str, float]:
    """Convert bytes or operations per microsecond to GB/s or TFLOP/s."""
    rates = {}
    for name, rate in per_microsecond.items():
        if name in ("read", "copy"):
            rates[name + GB_PER_S] = rate / 1e3
        else:
            rates[name + TFLOP_PER_S] = rate / 1e6
    return rates


def tally_verdicts(results: Sequence[BenchResult]) -> str:
    """Return a line such as "3 same, 1 slower"."""
    counts = Counter(result.comparison.label for result in results if result.comparison)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
