"""What `kbuild report` runs: compile, verify and bench, and then it reads the tuner's records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.base.results import INLINE, ErrorResult
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.compile import CompileResult, configs_to_compile
from kbuild.build.results import Build
from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.outcome import BenchOutcome
from kbuild.measure.bench.result import BenchResult, BenchSummary
from kbuild.measure.bench.run import Bench, BenchOptions
from kbuild.measure.saved import AnyResult, RunResults, read_search
from kbuild.measure.tune.records import read_summaries
from kbuild.measure.verify.result import VerifyOutcome
from kbuild.measure.verify.run import VerifyOptions, verify
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import is_asked


@dataclass(frozen=True)
class ReportResult:
    command: str  # the command whose result this is
    result: AnyResult = field(metadata=INLINE)


@dataclass(frozen=True)
class ReportSummary:
    page: Path


@dataclass(frozen=True)
class ReportOptions:
    seed: int
    time_limit: float
    max_seconds: float
    peers: bool
    sweep: int
    cache_dir: Path | None
    replay: Sequence[str]


@dataclass(frozen=True)
class CompileStage:
    errors: Sequence[KbuildError]  # of the recipes that could not be configured
    builds: Sequence[tuple[Build, CompileResult]]


class ReportRun:
    """The stages of a report. Each hands back what it finds, and keeps it for the page."""

    def __init__(
        self, selection: Selection, builder: Builder, worker: DeviceWorker, options: ReportOptions
    ) -> None:
        self._selection = selection
        self._builder = builder
        self._worker = worker
        self._options = options
        bench_options = BenchOptions(
            seed=options.seed,
            time_limit=options.time_limit,
            max_seconds=options.max_seconds,
            peers=None if options.peers else False,  # a peer that cannot run fails no report
            sweep=options.sweep,
            replay=options.replay,
        )
        self._bench = Bench(builder, worker, bench_options)
        self._bench_summary = BenchSummary()
        self.results: list[ReportResult] = []

    def compile(self) -> CompileStage:
        configs, failures = configs_to_compile(self._selection)
        builds = [(build, CompileResult.of(build)) for build in self._builder.build(configs)]
        results = [CompileResult.failure(recipe, error) for recipe, error in failures]
        results += [result for _, result in builds]
        self.results += [ReportResult("compile", result) for result in results]
        return CompileStage([error for _, error in failures], builds)

    def verify(self) -> Iterator[VerifyOutcome]:
        own = self._options
        options = VerifyOptions(own.seed, own.time_limit, replay=own.replay)
        for outcome in verify(self._selection, self._builder, [self._worker], options):
            self.results.append(ReportResult("verify", outcome.result))
            yield outcome

    def bench(self) -> Iterator[BenchOutcome]:
        for outcome in self._bench.run(self._selection):
            self.results.append(ReportResult("bench", outcome.result))
            yield outcome

    def finish_bench(self) -> tuple[Sequence[BenchResult], BenchSummary]:
        self._bench_summary = self._bench.summary()
        return self._bench.results, self._bench_summary

    def read_searches(self) -> None:
        for recipe in self._selection.recipes:
            cache = Cache.choose(self._options.cache_dir, recipe.project)
            for summary in read_summaries(cache, recipe.name):
                result = read_search(recipe.name, summary)
                if is_asked(self._selection.settings, result.config.variants):
                    self.results.append(ReportResult("tune", result))

    def for_page(self, errors: Sequence[KbuildError]) -> RunResults:
        results = [each.result for each in self.results]
        return RunResults(results, [ErrorResult.of(error) for error in errors], self._bench_summary)
