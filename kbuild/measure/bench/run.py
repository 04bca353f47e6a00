"""Benchmark every `bench` case of a selection."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.device.cpu import OverBudget
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench import gate
from kbuild.measure.bench.ceilings import Ceilings, Floor
from kbuild.measure.bench.counts import MOST_INSTRUCTIONS, Counted, count, halve, quick_shapes
from kbuild.measure.bench.gate import Comparison, Figures
from kbuild.measure.bench.measure import Measurement, PeerTiming, measure
from kbuild.measure.bench.others import counterpart, earlier_version
from kbuild.measure.bench.peers import Peer, RecipePeer, TorchPeer
from kbuild.measure.bench.revision import Revision
from kbuild.measure.bench.saved import Saved
from kbuild.measure.bench.timing import TimingMethod
from kbuild.measure.verify.trials import ConfigCases, Trial, best_trial, make_trials
from kbuild.plan.config import configure
from kbuild.plan.plan import Plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Case, PeerSpec, Word
from kbuild.recipe.project import one_recipe


@dataclass(frozen=True)
class BenchOptions:
    seed: int = 0
    time_limit: float = 30.0
    warm: bool = False
    max_seconds: float = 3.0
    peers: bool = True
    extra_rivals: Callable[[Plan], Sequence[Peer]] = lambda plan: ()
    baseline: Saved | Revision | None = None
    threshold: float = gate.THRESHOLD
    sweep: int = 0  # smaller shapes to time after each case, without its peers


@dataclass(frozen=True)
class BenchOutcome:
    trial: Trial  # has the error if there is no measurement
    measurement: Measurement | None = None
    floor: Floor | None = None
    counted: Counted | None = None  # in place of those two, on the CPU device
    asked: Case | None = None  # the recipe's own case, which the counted one may be smaller than
    comparison: Comparison | None = None
    is_swept: bool = False

    @property
    def figures(self) -> Figures:
        assert self.trial.program
        used = gate.resources(self.trial.program)
        if self.measurement:
            return Figures(self.measurement.timing, self.measurement.clocks, resources=used)
        return Figures(counts=self.counted.totals if self.counted else {}, resources=used)


class Bench:
    def __init__(self, builder: Builder, remote: DeviceWorker, options: BenchOptions) -> None:
        self._builder, self._remote, self._options = builder, remote, options
        self.ceilings: Ceilings | None = None

    def run(self, selection: Selection) -> Iterator[BenchOutcome]:
        self._check_baseline(selection)
        for trial in make_trials(
            selection, self._builder, self._remote, "bench", self._options.seed
        ):
            try:
                if trial.program is None:
                    yield BenchOutcome(trial)
                elif self._remote.kind == "cpu":
                    yield self._count_against(trial, trial.program.plan, selection)
                else:
                    yield self._time_against(trial, trial.program.plan, selection)
                    yield from self._sweep(trial, trial.program.plan, selection)
            except KbuildError as error:
                yield BenchOutcome(replace(trial, error=error))

    def _sweep(self, trial: Trial, plan: Plan, selection: Selection) -> Iterator[BenchOutcome]:
        """Each shape has at most a quarter of the bytes of the one before."""
        config, nbytes, left = plan.config, plan.bytes_moved, self._options.sweep
        if config.tuned_as:
            config = configure(trial.recipe, config.variants, config.arch)
        while left and (smaller := halve(trial, ())) and smaller.program:
            trial, plan = smaller, smaller.program.plan
            if 3.9 * plan.bytes_moved > nbytes:
                continue
            nbytes, left = plan.bytes_moved, left - 1
            wanted = ConfigCases(trial.recipe, config, [plan.case])
            best = best_trial(selection, self._builder, wanted, plan.target, plan.seed)
            try:
                outcome = self._measure(best, None, []) if best.program else BenchOutcome(best)
            except KbuildError as error:
                outcome = BenchOutcome(replace(best, error=error))
            yield replace(outcome, is_swept=True)

    def _check_baseline(self, selection: Selection) -> None:
        """Refuse one that is of no use before measuring, not after."""
        baseline = self._options.baseline
        if isinstance(baseline, Revision):
            for recipe in selection.recipes:
                baseline.locate(recipe)
        elif baseline:
            card = self._remote.info().target
            arches = (a for r in selection.recipes for a in selection.arches_to_build(r))
            cards = {card.name} if card else {selection.target_for(arch).name for arch in arches}
            baseline.require_place(self._remote.kind, cards, self._options.warm)

    def _earlier(self, baseline: Revision, plan: Plan, selection: Selection) -> Trial:
        return earlier_version(baseline.recipe(plan.config.recipe), plan, selection, self._builder)

    def _count_against(self, asked: Trial, plan: Plan, selection: Selection) -> BenchOutcome:
        baseline, shapes = self._options.baseline, list(quick_shapes(asked, selection.settings))
        saved = baseline.find(plan, plan.case) if isinstance(baseline, Saved) else None
        if saved:  # counts compare only at one shape
            sizes = {n: saved.counted_sizes[n] for n in plan.case if n in saved.counted_sizes}
            if (same := asked.vary({**plan.case, **sizes})).program:
                shapes = [same]
            else:
                saved = None
        outcome = self._count(asked, shapes)
        if baseline is None or outcome.counted is None:
            return outcome
        before = saved.figures if saved else None
        if isinstance(baseline, Revision):
            try:
                old = self._earlier(baseline, plan, selection)
                counted = self._count(old, [old.vary({**(old.case or {}), **_sizes(outcome)})])
                if counted.trial.error:
                    raise counted.trial.error
                before = counted.figures
            except KbuildError as error:
                return replace(outcome, comparison=_unusable(baseline, error))
        if before is None:
            return replace(outcome, comparison=Comparison(None, f"{baseline.name} lacks this case"))
        comparison = gate.compare_counts(before, outcome.figures, self._options.threshold)
        return replace(outcome, comparison=comparison)

    def _time_against(self, trial: Trial, plan: Plan, selection: Selection) -> BenchOutcome:
        baseline, threshold = self._options.baseline, self._options.threshold
        if not isinstance(baseline, Revision):
            outcome = self._measure(trial, selection, [])
            if baseline is None:
                return outcome
            comparison = Comparison(None, f"{baseline.name} lacks this case")
            if saved := baseline.find(plan, plan.case):
                comparison = gate.compare_saved(saved.figures, outcome.figures, threshold)
            return replace(outcome, comparison=comparison)
        try:
            old = self._earlier(baseline, plan, selection).program
        except KbuildError as error:
            outcome = self._measure(trial, selection, [])
            return replace(outcome, comparison=_unusable(baseline, error))
        assert old
        name = Word(old.plan.config.recipe.name, trial.recipe.where)
        outcome = self._measure(trial, selection, [RecipePeer(baseline.name, old, name)])
        assert outcome.measurement
        then, *peers = outcome.measurement.peers
        outcome = replace(outcome, measurement=replace(outcome.measurement, peers=tuple(peers)))
        if then.error:
            return replace(outcome, comparison=_unusable(baseline, then.error))
        before = Figures(then.timing, resources=gate.resources(old))
        return replace(outcome, comparison=gate.compare_paired(before, outcome.figures, threshold))

    def _count(self, asked: Trial, shapes: list[Trial]) -> BenchOutcome:
        for trial in shapes:
            if trial.program is None:
                return BenchOutcome(trial)
            budget = 0 if trial is shapes[-1] else MOST_INSTRUCTIONS
            try:
                counted = self._remote.call(count, trial.program, self._options.time_limit, budget)
                return BenchOutcome(trial, counted=counted, asked=asked.case)
            except OverBudget:
                continue
            except KbuildError as error:
                return BenchOutcome(replace(trial, error=error))
        raise AssertionError("the last shape has no budget")

    def _measure(
        self, trial: Trial, selection: Selection | None, first: list[Peer]
    ) -> BenchOutcome:
        """Without a selection, the recipe's peers are left out."""
        program = trial.program
        assert program
        options, plan = self._options, program.plan
        if self.ceilings is None:
            self.ceilings = Ceilings(self._remote, self._builder, plan.target, trial.recipe.project)
        rivals, unready = [*first, *options.extra_rivals(plan)], []
        for peer in trial.recipe.peers if options.peers else ():
            try:
                rivals += self._rivals(peer, plan, selection) if selection else []
            except KbuildError as error:
                unready.append(PeerTiming(peer.name, error=error))
        method = TimingMethod(
            self.ceilings.sweep, options.warm, options.max_seconds, options.time_limit
        )
        measurement = self._remote.call(measure, program, rivals, method)
        measurement = replace(measurement, peers=(*measurement.peers, *unready))
        return BenchOutcome(trial, measurement, self.ceilings.floor(plan))

    def _rivals(self, peer: PeerSpec, plan: Plan, selection: Selection) -> list[Peer]:
        if peer.kind == "torch":
            return [
                TorchPeer(f"{peer.name} eager", peer.code, False),
                TorchPeer(f"{peer.name} compiled", peer.code, True),
            ]
        own = plan.config.recipe
        recipe = one_recipe(
            peer.code.text, own.project, SCHEDULES, own.path.parent, peer.code.where
        )
        unset = Selection((), (), locks=selection.locks)
        theirs = counterpart(recipe, plan, {}, unset, self._builder, peer.code.where).program
        assert theirs
        return [RecipePeer(peer.name, theirs, peer.code)]


def _sizes(outcome: BenchOutcome) -> Case:
    case = outcome.trial.case or {}
    return {name: case[name] for name in outcome.trial.recipe.dimensions}


def _unusable(baseline: Revision, error: KbuildError) -> Comparison:
    return Comparison(None, f"at {baseline.name}, {error.message.splitlines()[0]}")
