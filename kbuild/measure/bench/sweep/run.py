"""Run sweeps: draw and compile their shapes, verify them all, and then time them one by one."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.build.builder import Builder
from kbuild.measure.bench import gate
from kbuild.measure.bench.baseline import SavedBaseline
from kbuild.measure.bench.outcome import BenchOutcome
from kbuild.measure.bench.run import Bench, BenchOptions
from kbuild.measure.bench.sweep.checks import Processes, check_contests
from kbuild.measure.bench.sweep.result import SweepSummary
from kbuild.measure.bench.sweep.shapes import ShapeRequest, SweepCases, compile_sweeps, list_sweeps
from kbuild.measure.bench.sweep.summary import summarise
from kbuild.measure.verify.run import Progress
from kbuild.measure.verify.trials import Trial
from kbuild.plan.selection import Selection


class Sweeps:
    def __init__(
        self, builder: Builder, processes: Processes, options: BenchOptions, request: ShapeRequest
    ) -> None:
        self._builder = builder
        self._processes = processes
        self._options = options
        self._request = request
        self.bench = Bench(builder, processes.main, options)  # It keeps every result.
        self.summaries: list[SweepSummary] = []  # of the sweeps that have ended

    def run(
        self, selection: Selection, progress: Progress, refuse: Callable[[KbuildError], None]
    ) -> Iterator[BenchOutcome]:
        """`refuse` is told why a recipe has no sweep. The other recipes still run."""
        self.bench.check_options(selection)
        sweeps = selection.in_this_shard(list(self._list(selection, refuse)))
        by_sweep = compile_sweeps(sweeps, selection, self._builder, self._options.seed)
        trials = [trial for each in by_sweep for trial in each]
        with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
            outcomes = self._measure(trials, selection, Path(folder), progress)
            for sweep in sweeps:
                yield from self._judge(
                    sweep, itertools.islice(outcomes, len(sweep.cases)), selection
                )

    def _list(
        self, selection: Selection, refuse: Callable[[KbuildError], None]
    ) -> Iterator[SweepCases]:
        card = self._processes.main.info().target
        baseline = self._options.baseline
        for recipe in selection.recipes:
            if isinstance(baseline, SavedBaseline):
                baseline.require_same_shapes(recipe.name, self._request.source)
            try:
                yield from list_sweeps(recipe, selection, card, self._request)
            except KbuildError as error:
                refuse(error)

    def _measure(
        self, trials: Sequence[Trial], selection: Selection, folder: Path, progress: Progress
    ) -> Iterator[BenchOutcome]:
        bench = self.bench
        if self._processes.main.kind == "cpu":
            return (bench.count(trial, selection) for trial in trials)
        contests = [bench.contest(trial, selection) for trial in trials]
        if first := next((trial for trial in trials if trial.program), None):
            method = bench.method_for(first)
            with progress("verifying") as show:
                contests = check_contests(contests, self._processes, method, folder, show)
        return map(bench.time, contests)

    def _judge(
        self, sweep: SweepCases, outcomes: Iterable[BenchOutcome], selection: Selection
    ) -> Iterator[BenchOutcome]:
        """Yield one sweep's outcomes, and then add its summary."""
        threshold = self._options.threshold
        results, comparisons = [], []
        for outcome in outcomes:
            result = replace(outcome.result, sweep=len(self.summaries))
            if comparison := result.comparison:
                comparisons.append(comparison)
                comparison = gate.as_one_of_many(comparison, len(sweep.cases), threshold)
                result = replace(result, comparison=comparison)
            results.append(result)
            yield self.bench.record(replace(outcome, result=result))
        config = sweep.config
        params = selection.chosen_by_hand(config.params)
        mean = gate.compare_mean(comparisons, threshold) if self._options.baseline else None
        self.summaries.append(summarise(config, params, self._request.source, results, mean))
