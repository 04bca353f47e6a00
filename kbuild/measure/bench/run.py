"""Benchmark every `bench` case of a selection, and compare each with a baseline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import CannotRun, KbuildError, first_line
from kbuild.base.results import status_of
from kbuild.build.builder import Builder
from kbuild.device.cpu import OverBudget
from kbuild.device.protocol import TimedOut, TimingDevice
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench import gate
from kbuild.measure.bench.baseline import Baseline, SavedBaseline
from kbuild.measure.bench.ceilings import Ceilings
from kbuild.measure.bench.contest import Contest, check_peer_names, recipe_peers
from kbuild.measure.bench.counterparts import earlier_version
from kbuild.measure.bench.counts import MOST_INSTRUCTIONS, count, halve, quick_shapes
from kbuild.measure.bench.gate import Comparison, Figures
from kbuild.measure.bench.measure import Measurement, measure
from kbuild.measure.bench.outcome import BenchOutcome
from kbuild.measure.bench.peers import Peer, RecipePeer
from kbuild.measure.bench.result import (
    BenchMachine,
    BenchResult,
    BenchSummary,
    CpuCounts,
    GpuResult,
    ceiling_rates,
)
from kbuild.measure.bench.timing import TimingMethod
from kbuild.measure.revision import GitRevision
from kbuild.measure.verify.recorder import VerdictRecorder
from kbuild.measure.verify.trials import ConfigCases, Trial, best_trial, make_trials
from kbuild.plan.config import configure
from kbuild.plan.plan import Plan
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Word

# Each of the report's smaller shapes has about a quarter of the bytes of the one before, or fewer.
_SHRINK_FACTOR = 3.9


@dataclass(frozen=True)
class BenchOptions:
    seed: int = 0
    time_limit: float = 30.0
    warm: bool = False
    max_seconds: float = 3.0
    # True requires every peer of the recipe, and False times none. None times those that can run,
    # unless there is a baseline and no peer is named.
    peers: bool | None = None
    peer_names: Sequence[str] = ()  # if there are any, only these of the recipe's peers are timed
    extra_peers: Callable[[Plan], Sequence[Peer]] = lambda plan: ()
    baseline: Baseline | None = None
    threshold: float = gate.THRESHOLD
    sweep: int = 0  # how many smaller shapes to time after each case, without its peers
    replay: Sequence[str] = ()  # options to add to the command that repeats a failure

    @property
    def times_peers(self) -> bool:
        if self.peers is None:
            return self.baseline is None or bool(self.peer_names)
        return self.peers


class Bench:
    def __init__(self, builder: Builder, worker: DeviceWorker, options: BenchOptions) -> None:
        self._builder = builder
        self._worker = worker
        self._options = options
        self._ceilings: Ceilings | None = None
        self._recorder = VerdictRecorder(worker, builder.warn)
        self.results: list[BenchResult] = []  # of the cases that have run so far

    def run(self, selection: Selection) -> Iterator[BenchOutcome]:
        self.check_options(selection)
        seed = self._options.seed
        for trial in make_trials(selection, self._builder, self._worker, "bench", seed):
            yield from map(self.record, self._run_case(trial, selection))

    def record(self, outcome: BenchOutcome) -> BenchOutcome:
        # A kernel may be only slow at this size, so running out of time is no verdict.
        if outcome.trial.is_wrong and not isinstance(outcome.trial.error, TimedOut):
            self._recorder.record([outcome.trial], is_complete=False)
        self.results.append(outcome.result)
        return outcome

    def summary(self) -> BenchSummary:
        has_times = any(result.gpu for result in self.results)
        driver = self._worker.call(_driver_version) if has_times else None
        rates = ceiling_rates(self._ceilings.rates) if self._ceilings else {}
        baseline = self._options.baseline
        return BenchSummary(
            machine=BenchMachine(self._worker.kind, self._worker.name, driver),
            ceilings=rates or None,
            against=baseline.name if baseline else None,
        )

    def baseline_error(self) -> CannotRun | None:
        """A gate that could compare none of the cases that it measured must not pass."""
        baseline = self._options.baseline
        verdicts = [result.comparison.verdict for result in self.results if result.comparison]
        if baseline and verdicts and not any(verdicts):
            return CannotRun(f"no case could be compared with {baseline.name}")
        return None

    def _run_case(self, trial: Trial, selection: Selection) -> Iterator[BenchOutcome]:
        if self._worker.kind == "cpu":
            yield self.count(trial, selection)
            return
        outcome = self.time(self.contest(trial, selection))
        yield outcome
        if outcome.measurement and trial.program:
            try:
                yield from self._smaller_shapes(trial, trial.program.plan, selection)
            except KbuildError as error:
                yield self._outcome(replace(trial, error=error))

    def count(self, trial: Trial, selection: Selection) -> BenchOutcome:
        """Count a case on the CPU device, and compare it with the baseline."""
        if trial.program is None:
            return self._outcome(trial)
        try:
            return self._count_and_compare(trial, trial.program.plan, selection)
        except KbuildError as error:
            return self._outcome(replace(trial, error=error))

    def _outcome(self, trial: Trial) -> BenchOutcome:
        """Return the outcome of `trial`, with no figures yet."""
        status = status_of(trial.error, "measured")
        result = BenchResult.of(trial, status, self._worker, self._options.replay)
        return BenchOutcome(trial, result, peers_required=bool(self._options.peers))

    def check_options(self, selection: Selection) -> None:
        """Refuse an unknown peer or a useless baseline, before any time is spent on measuring."""
        if not selection.errors:
            check_peer_names(selection.recipes, self._options.peer_names)
        baseline = self._options.baseline
        if isinstance(baseline, GitRevision):
            for recipe in selection.recipes:
                baseline.locate(recipe)
        elif baseline:
            if card := self._worker.info().target:
                cards = {card.name}
            else:
                arches = (
                    a for recipe in selection.recipes for a in selection.arches_to_build(recipe)
                )
                cards = {selection.target_for(arch).name for arch in arches}
            baseline.require_same_conditions(self._worker.kind, cards, self._options.warm)

    def _at_revision(self, revision: GitRevision, plan: Plan, selection: Selection) -> Trial:
        return earlier_version(revision.recipe(plan.config.recipe), plan, selection, self._builder)

    def _count_and_compare(self, asked: Trial, plan: Plan, selection: Selection) -> BenchOutcome:
        baseline = self._options.baseline
        shapes = list(quick_shapes(asked, selection.settings))
        before = None
        if isinstance(baseline, SavedBaseline) and (saved := baseline.find(plan, plan.case)):
            # Counts can be compared only at one shape, so count at the shape that was saved.
            sizes = {n: v for n, v in saved.case.items() if n in plan.case and type(v) is int}
            same_shape = asked.vary({**plan.case, **sizes})
            if same_shape.program:
                shapes = [same_shape]
                before = saved.figures
        outcome = self._count(asked, shapes)
        if baseline is None or outcome.result.counts is None:
            return outcome
        if isinstance(baseline, GitRevision):
            try:
                before = self._count_like(
                    self._at_revision(baseline, plan, selection), outcome.trial
                )
            except KbuildError as error:
                return outcome.compared(_broken_at(baseline, error))
        if before is None:
            return outcome.compared(_missing_from(baseline))
        return outcome.compared(
            gate.compare_counts(before, outcome.figures, self._options.threshold)
        )

    def _count_like(self, old: Trial, counted: Trial) -> Figures:
        """Count `old` at the sizes at which `counted` was."""
        assert counted.case is not None
        sizes = {name: counted.case[name] for name in counted.recipe.dimensions}
        outcome = self._count(old, [old.vary({**(old.case or {}), **sizes})])
        if outcome.trial.error:
            raise outcome.trial.error
        return outcome.figures

    def _count(self, asked: Trial, shapes: list[Trial]) -> BenchOutcome:
        """Count the first of `shapes` that stays within the instruction budget, or the last."""
        for trial in shapes:
            if trial.program is None:
                return self._outcome(trial)
            budget = 0 if trial is shapes[-1] else MOST_INSTRUCTIONS
            try:
                counted = self._worker.call(count, trial.program, self._options.time_limit, budget)
            except OverBudget:
                continue
            except KbuildError as error:
                return self._outcome(replace(trial, error=error))
            outcome = self._outcome(trial)
            result = replace(
                outcome.result,
                counts=CpuCounts.of(counted),
                bench_case=asked.case,
                resources=gate.resources(trial.program),
            )
            return replace(outcome, result=result)
        raise AssertionError("the last shape has no budget")

    def contest(self, trial: Trial, selection: Selection) -> Contest:
        """Compile the peers of a trial, and the baseline's version of it."""
        if trial.program is None:
            return Contest(trial)
        options, plan = self._options, trial.program.plan
        contest = Contest(trial, options.extra_peers(plan))
        if options.times_peers:
            peers, unprepared = recipe_peers(plan, selection, self._builder, options.peer_names)
            contest = Contest(trial, [*contest.peers, *peers], unprepared)
        if not isinstance(options.baseline, GitRevision):
            return contest
        try:
            old = self._at_revision(options.baseline, plan, selection).program
        except KbuildError as error:
            return replace(contest, earlier=error)
        assert old
        name = Word(old.plan.config.recipe.name, trial.recipe.where)
        return replace(contest, earlier=RecipePeer(options.baseline.name, old, name))

    def time(self, contest: Contest) -> BenchOutcome:
        """Time a case on the GPU, and compare it with the baseline."""
        trial = contest.trial
        if trial.program is None or trial.error:
            return self._outcome(trial)
        try:
            return self._time_and_compare(contest, trial.program.plan)
        except KbuildError as error:
            return self._outcome(replace(trial, error=error))

    def _time_and_compare(self, contest: Contest, plan: Plan) -> BenchOutcome:
        baseline = self._options.baseline
        if baseline and isinstance(contest.earlier, RecipePeer):
            return self._time_beside_revision(contest, contest.earlier, baseline)
        outcome = self._timed(contest.trial, self._measure(contest))
        if baseline is None:
            return outcome
        if isinstance(contest.earlier, KbuildError):
            return outcome.compared(_broken_at(baseline, contest.earlier))
        if isinstance(baseline, SavedBaseline) and (saved := baseline.find(plan, plan.case)):
            threshold = self._options.threshold
            return outcome.compared(gate.compare_saved(saved.figures, outcome.figures, threshold))
        return outcome.compared(_missing_from(baseline))

    def _time_beside_revision(
        self, contest: Contest, old: RecipePeer, revision: Baseline
    ) -> BenchOutcome:
        """Time the revision's kernel as one more peer, so that the two take turns."""
        measurement = self._measure(contest, [old])
        old_timing, *peers = measurement.peers
        outcome = self._timed(contest.trial, replace(measurement, peers=tuple(peers)))
        if old_timing.error:
            return outcome.compared(_broken_at(revision, old_timing.error))
        before = Figures(old_timing.timing, resources=gate.resources(old.program))
        return outcome.compared(
            gate.compare_paired(before, outcome.figures, self._options.threshold)
        )

    def _smaller_shapes(
        self, trial: Trial, plan: Plan, selection: Selection
    ) -> Iterator[BenchOutcome]:
        """Time ever smaller shapes of a case, each with the lock's choice for that shape."""
        config = plan.config
        if config.tuned_as:
            config = configure(trial.recipe, config.variants, config.arch)
        last_bytes = plan.bytes_moved
        remaining = self._options.sweep
        while remaining and (smaller := halve(trial, ())) and smaller.program:
            trial, plan = smaller, smaller.program.plan
            if _SHRINK_FACTOR * plan.bytes_moved > last_bytes:
                continue
            last_bytes = plan.bytes_moved
            remaining -= 1
            wanted = ConfigCases(trial.recipe, config, [plan.case])
            best = best_trial(selection, self._builder, wanted, plan.target, plan.seed)
            extra_peers = self._options.extra_peers(best.program.plan) if best.program else ()
            outcome = self.time(Contest(best, extra_peers))
            yield replace(outcome, result=replace(outcome.result, swept=True))

    def _ceilings_for(self, trial: Trial) -> Ceilings:
        if self._ceilings is None:
            assert trial.program
            target = trial.program.plan.target
            self._ceilings = Ceilings(self._worker, self._builder, target, trial.recipe.project)
        return self._ceilings

    def method_for(self, trial: Trial) -> TimingMethod:
        options, flush = self._options, self._ceilings_for(trial).flush
        return TimingMethod(flush, options.warm, options.max_seconds, options.time_limit)

    def _measure(self, contest: Contest, first_peers: Sequence[Peer] = ()) -> Measurement:
        trial = contest.trial
        assert trial.program
        peers, method = [*first_peers, *contest.peers], self.method_for(trial)
        measured = self._worker.call(measure, trial.program, peers, method, contest.verified_inputs)
        return replace(measured, peers=(*measured.peers, *contest.unprepared))

    def _timed(self, trial: Trial, measurement: Measurement) -> BenchOutcome:
        assert trial.program
        plan = trial.program.plan
        floor = self._ceilings_for(trial).floor(plan)
        outcome = self._outcome(trial)
        result = replace(
            outcome.result,
            gpu=GpuResult.of(plan, measurement, floor, self._options.warm),
            resources=gate.resources(trial.program),
        )
        return replace(outcome, result=result, measurement=measurement, floor=floor)


def _missing_from(baseline: Baseline) -> Comparison:
    return Comparison(None, f"{baseline.name} lacks this case")


def _broken_at(revision: Baseline, error: KbuildError) -> Comparison:
    return Comparison(None, f"at {revision.name}, {first_line(error.message)}")


def _driver_version(device: TimingDevice) -> str | None:
    return device.driver_version()
