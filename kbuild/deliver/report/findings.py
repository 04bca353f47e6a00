"""The results of `compile`, `verify`, `bench` and `tune`, arranged as the report shows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kbuild.base.errors import first_line
from kbuild.base.results import Bindings
from kbuild.build.compile import CompileResult
from kbuild.measure.bench.result import BenchResult, BenchSummary, GpuResult
from kbuild.measure.bench.sweep.result import RatedShape, SweepSummary
from kbuild.measure.bench.sweep.summary import rate, shape_of
from kbuild.measure.saved import AnyResult, RunResults
from kbuild.measure.tune.result import SearchSummary, TuneResult
from kbuild.measure.verify.result import VerifyResult
from kbuild.plan.artifact import RESOURCES
from kbuild.recipe.cases import describe


@dataclass(frozen=True)
class TimedCase:
    subject: str  # a recipe and its variants
    case: str
    us: float
    floor_us: float  # the least time that the card's ceilings allow
    nbytes: float
    tflop_per_s: float | None
    peers: Mapping[str, float]  # each peer's time
    is_swept: bool
    remarks: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.subject} {self.case}"

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.us if self.peers else None


@dataclass
class CardTimings:
    """The times of one card. A chart never mixes those of two cards."""

    timed: list[TimedCase] = field(default_factory=list)
    ceilings: dict[str, float] = field(default_factory=dict)
    driver: str = ""


@dataclass(frozen=True)
class TuningSpace:
    title: str
    times: list[tuple[dict[str, str], float]]  # each candidate's choices and time, fastest first
    winner: Mapping[str, str]
    default: Mapping[str, str]
    excluded: Counter[tuple[str, str]]  # the candidates with no time, by status and reason


@dataclass(frozen=True)
class SweepFindings:
    summary: SweepSummary
    device_name: str
    # Each shape that has a figure, with its time or, on the CPU device, its instructions.
    shapes: list[tuple[RatedShape, float]]


@dataclass(frozen=True)
class ReportedProblem:
    subject: str
    status: str
    message: str


@dataclass
class Findings:
    cards: dict[str, CardTimings] = field(default_factory=dict)
    counts: list[tuple[str, list[int]]] = field(default_factory=list)
    sweeps: list[SweepFindings] = field(default_factory=list)
    spaces: dict[str, TuningSpace] = field(default_factory=dict)
    # The keys are a configuration and a kernel.
    resources: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    # The keys are a configuration and a device, and the cases are counted by status.
    verdicts: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    problems: list[ReportedProblem] = field(default_factory=list)

    def add(self, run: RunResults) -> None:
        for result in run.results:
            self._add_result(result, run.bench)
        for index, sweep in enumerate(run.bench.sweeps or ()):
            own = [r for r in run.results if isinstance(r, BenchResult) and r.sweep == index]
            self.sweeps.append(_sweep_findings(sweep, own))
        for error in run.errors:
            if not any(error.message in problem.message for problem in self.problems):
                self.problems.append(ReportedProblem(error.file or "", "error", error.message))

    def _add_result(self, result: AnyResult, bench: BenchSummary) -> None:
        subject = _words(result.config.recipe, describe(result.config.variants))
        config = _words(subject, describe(result.config.params), result.config.arch)
        case = describe(_case_of(result))
        if result.status in ("fail", "failed", "not_run"):
            problem = ReportedProblem(_words(config, case), result.status, result.message or "")
            if problem not in self.problems:
                self.problems.append(problem)

        if isinstance(result, VerifyResult):
            device = result.device_name or result.device
            self.verdicts.setdefault((config, device), Counter())[result.status] += 1
        elif isinstance(result, CompileResult):
            for kernel in result.kernels:
                self.resources[config, kernel.name] = [getattr(kernel, r) for r in RESOURCES]
        elif isinstance(result, TuneResult) and result.search.winner:
            title = _words(subject, case, "on", result.search.device_name)
            self.spaces[title] = _tuning_space(title, result.search)
        elif isinstance(result, BenchResult) and result.gpu:
            name = f"{result.device_name}, warm L2" if result.gpu.warm else result.device_name
            card = self.cards.setdefault(name, CardTimings())
            card.timed.append(_timed_case(subject, result, result.gpu))
            card.ceilings.update(bench.ceilings or {})
            card.driver = bench.driver or card.driver
        elif isinstance(result, BenchResult) and result.counts:
            self.counts.append((_words(config, case), list(result.counts.totals.values())))


def _words(*words: str | None) -> str:
    return " ".join(filter(None, words))


def _case_of(result: AnyResult) -> Bindings:
    if isinstance(result, CompileResult):
        return {}
    if isinstance(result, TuneResult):
        return result.search.case
    return result.case or {}


def _timed_case(subject: str, result: BenchResult, gpu: GpuResult) -> TimedCase:
    remarks = [f"{peer.name}: {peer.status}" for peer in gpu.peers if peer.status != "measured"]
    if gpu.suspect:
        remarks.append("suspect: faster than the card's peak rates allow")
    remarks += [f"throttled: {why}" for why in gpu.throttled]
    return TimedCase(
        subject=subject,
        case=describe(shape_of(result)),
        us=gpu.median_us,
        floor_us=gpu.ceiling_share * gpu.median_us,
        nbytes=gpu.gb_per_s * gpu.median_us * 1e3,
        tflop_per_s=gpu.tflop_per_s,
        peers={peer.name: peer.median_us for peer in gpu.peers if peer.median_us},
        is_swept=bool(result.swept) or result.sweep is not None,
        remarks=tuple(remarks),
    )


def _sweep_findings(summary: SweepSummary, results: list[BenchResult]) -> SweepFindings:
    shapes: list[tuple[RatedShape, float]] = []
    for result in results:
        shape = rate(result, summary.figure)
        if isinstance(shape, RatedShape):
            counts = result.figures.counts
            shapes.append((shape, result.gpu.median_us if result.gpu else counts["instructions"]))
    return SweepFindings(summary, results[0].device_name if results else "", shapes)


def _tuning_space(title: str, search: SearchSummary) -> TuningSpace:
    def as_text(choices: Bindings) -> dict[str, str]:
        return {name: str(value) for name, value in choices.items()}

    times = []
    excluded: Counter[tuple[str, str]] = Counter()
    for candidate in search.candidates:
        if candidate.best_us:
            times.append((as_text(candidate.choices), candidate.best_us))
        elif candidate.status == "duplicate":
            excluded[candidate.status, "the same as another"] += 1
        else:
            excluded[candidate.status, first_line(candidate.reason)] += 1
    times.sort(key=lambda pair: pair[1])
    winner, default = as_text(search.winner or {}), as_text(search.candidates[0].choices)
    return TuningSpace(title, times, winner, default, excluded)
