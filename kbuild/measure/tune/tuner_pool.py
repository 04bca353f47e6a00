"""A tuner on each GPU. A search stays on one card, so all its times are of that card."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from kbuild.base.errors import CannotRun
from kbuild.build.builder import Builder
from kbuild.build.pool import CompilePool
from kbuild.device.pool import DevicePool, spread
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import DEFAULT_ARCH, default_target
from kbuild.measure.bench.ceilings import own_config
from kbuild.measure.tune.result import TuneOutcome
from kbuild.measure.tune.run import FINGERPRINT, Tuner
from kbuild.measure.tune.search import Progress, TuneOptions
from kbuild.measure.tune.space import Goal
from kbuild.plan.selection import Selection


class TunerPool:
    def __init__(self, builder: Builder, fleet: DevicePool, options: TuneOptions) -> None:
        self.builder, self._fleet, self._options = builder, fleet, options
        self._pools = [CompilePool(builder.cores)]

    def open_cards(
        self, selection: Selection, warn: Callable[[str], None]
    ) -> list[list[DeviceWorker]]:
        """The GPUs, by model. The compilers start while they do."""
        if self._fleet.first.kind != "cuda":
            hint = "--dry-run shows the space, and `kbuild compile --locked` checks a lock"
            raise CannotRun("tuning times kernels, so it needs a GPU", hint=hint)
        for recipe in selection.recipes[:1]:
            config = own_config(FINGERPRINT, recipe.project, default_target(DEFAULT_ARCH), {})
            count = 2 + math.prod(map(len, recipe.params.values()))
            replace(self.builder, compiler=None).warm(config, self._pools[0], count)
        groups = self._fleet.groups(warn)
        groups[0][0].info()  # which raises if there is none that works
        return groups

    def survey(self, goal: Goal) -> TuneOutcome:
        return Tuner(self.builder, self._fleet.first, self._pools[0], self._options).survey(goal)

    def tune(
        self,
        goals: Sequence[Goal],
        lanes: Sequence[DeviceWorker],
        show: Callable[[], AbstractContextManager[Progress]],
    ) -> Iterator[TuneOutcome]:
        """`show` gives a search's progress bar, where only one runs at a time."""
        lanes = lanes[: max(len(goals), 1)]
        if len(lanes) > 1:  # a search drops its own waiting compiles, so each has a pool
            self.close()
            self._pools = [CompilePool(max(1, self.builder.cores // len(lanes))) for _ in lanes]
        pairs = zip(lanes, self._pools, strict=False)
        tuners = {lane: Tuner(self.builder, lane, pool, self._options) for lane, pool in pairs}

        def work(goal: Goal, lane: DeviceWorker) -> TuneOutcome:
            with show() if len(lanes) == 1 else nullcontext(lambda done, total: None) as progress:
                return tuners[lane].tune(goal, progress)

        yield from spread(goals, lanes, work, lambda goal, error: TuneOutcome(goal, error=error))
        self.builder.trim()

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
