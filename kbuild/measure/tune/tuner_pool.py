"""Run a tuner on each GPU. A search stays on one GPU, so that its times are comparable."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.build.builder import Builder
from kbuild.build.pool import CompilePool
from kbuild.device.pool import DevicePool, spread
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import DEFAULT_ARCH, default_target
from kbuild.measure.bench.internal_kernels import InternalKernels
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.measure.tune.ranges.result import RuleOutcome
from kbuild.measure.tune.ranges.run import RuleTuner
from kbuild.measure.tune.result import TuneOutcome
from kbuild.measure.tune.run import Tuner
from kbuild.measure.tune.search import Progress, TuneOptions
from kbuild.measure.tune.space import Goal
from kbuild.plan.selection import Selection

_MOST_VERIFIERS = 8  # processes on one GPU. Each takes a core, and a context's worth of its memory.


def _no_progress() -> AbstractContextManager[Progress]:
    return nullcontext(lambda done, total: None)


class TunerPool:
    def __init__(self, builder: Builder, devices: DevicePool, options: TuneOptions) -> None:
        self.builder = builder
        self._devices = devices
        self.options = options
        self._compile_pools = [CompilePool(builder.cores)]

    def open_cards(
        self, selection: Selection, warn: Callable[[str], None]
    ) -> list[list[DeviceWorker]]:
        """Open the GPUs, and return them grouped by model. The compilers start meanwhile."""
        if self._devices.first.kind != "cuda":
            hint = "--dry-run shows the space, and `kbuild compile --locked` checks a lock"
            raise CannotRun("tuning times kernels, so it needs a GPU", hint=hint)
        if selection.recipes:
            recipe = selection.recipes[0]
            kernels = InternalKernels(self.builder, recipe.project, default_target(DEFAULT_ARCH))
            # The first search compiles its candidates, and a few of kbuild's own kernels.
            compiles = math.prod(map(len, recipe.params.values())) + 2
            kernels.warm(self._compile_pools[0], compiles)
        groups = self._devices.groups(warn)
        groups[0][0].info()  # This raises if no GPU works.
        return groups

    def survey(self, goal: Goal) -> TuneOutcome:
        """Return the goal's space, pruned by planning alone. This needs no GPU."""
        tuner = Tuner(self.builder, self._devices.first, self._compile_pools[0], self.options)
        return tuner.survey(goal)

    def tune(
        self,
        goals: Sequence[Goal],
        workers: Sequence[DeviceWorker],
        show_progress: Callable[[], AbstractContextManager[Progress]],
    ) -> Iterator[TuneOutcome]:
        """Share the goals among GPUs of one model. Progress is shown only if one GPU is in use."""
        workers = workers[: max(len(goals), 1)]
        if len(workers) > 1:
            show_progress = _no_progress
            # A search ends by cancelling the compiles that wait in its pool, so each needs its own.
            self.close()
            cores = max(1, self.builder.cores // len(workers))
            self._compile_pools = [CompilePool(cores) for _ in workers]
        tuners = {
            worker: Tuner(self.builder, worker, pool, self.options)
            for worker, pool in zip(workers, self._compile_pools, strict=False)
        }

        def tune_goal(goal: Goal, worker: DeviceWorker) -> TuneOutcome:
            with show_progress() as progress:
                return tuners[worker].tune(goal, progress)

        def failed(goal: Goal, error: KbuildError) -> TuneOutcome:
            return TuneOutcome(goal, error=error)

        yield from spread(goals, workers, tune_goal, failed)
        self.builder.trim()

    def tune_rules(
        self,
        goals: Sequence[RuleGoal],
        workers: Sequence[DeviceWorker],
        show_progress: Callable[[], AbstractContextManager[Progress]],
    ) -> Iterator[RuleOutcome]:
        """Share the rules among GPUs of one model. They all compile in one pool."""
        workers = workers[: len(goals)]
        if len(self._compile_pools) > 1:
            self.close()
            self._compile_pools = [CompilePool(self.builder.cores)]
        if len(workers) > 1:
            show_progress = _no_progress
        verifiers = min(_MOST_VERIFIERS, self.builder.cores // (2 * len(workers)))
        helpers = {worker: self._devices.helpers(worker, verifiers - 1) for worker in workers}
        tuners = {
            worker: RuleTuner(self.builder, [worker, *own], self._compile_pools[0], self.options)
            for worker, own in helpers.items()
        }
        following = dict(itertools.pairwise(goals)) if len(workers) == 1 else {}

        def tune_goal(goal: RuleGoal, worker: DeviceWorker) -> RuleOutcome:
            with show_progress() as progress:
                return tuners[worker].tune(goal, following.get(goal), progress)

        yield from spread(goals, workers, tune_goal, lambda goal, e: RuleOutcome(goal, error=e))
        for helper in (each for own in helpers.values() for each in own):
            helper.retire()
        self.builder.trim()

    def close(self) -> None:
        for pool in self._compile_pools:
            pool.close()
