"""A tuner on each GPU. A search stays on one card, so all its times are of that card."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from kbuild.bench.ceilings import own_config
from kbuild.build import Builder
from kbuild.build.pool import Pool
from kbuild.device.fleet import Fleet, spread
from kbuild.device.remote import Remote
from kbuild.errors import CannotRun
from kbuild.selection import Selection
from kbuild.target import DEFAULT_ARCH, default_target
from kbuild.tune.outcome import Outcome
from kbuild.tune.run import FINGERPRINT, Tuner
from kbuild.tune.search import Options, Progress
from kbuild.tune.space import Goal


class Crew:
    def __init__(self, builder: Builder, fleet: Fleet, options: Options) -> None:
        self.builder, self._fleet, self._options = builder, fleet, options
        self._pools = [Pool(builder.cores)]

    def open_cards(self, selection: Selection, warn: Callable[[str], None]) -> list[list[Remote]]:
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

    def survey(self, goal: Goal) -> Outcome:
        return Tuner(self.builder, self._fleet.first, self._pools[0], self._options).survey(goal)

    def tune(
        self,
        goals: Sequence[Goal],
        lanes: Sequence[Remote],
        show: Callable[[], AbstractContextManager[Progress]],
    ) -> Iterator[Outcome]:
        """`show` gives a search's progress bar, where only one runs at a time."""
        lanes = lanes[: max(len(goals), 1)]
        if len(lanes) > 1:  # a search drops its own waiting compiles, so each has a pool
            self.close()
            self._pools = [Pool(max(1, self.builder.cores // len(lanes))) for _ in lanes]
        pairs = zip(lanes, self._pools, strict=False)
        tuners = {lane: Tuner(self.builder, lane, pool, self._options) for lane, pool in pairs}

        def work(goal: Goal, lane: Remote) -> Outcome:
            with show() if len(lanes) == 1 else nullcontext(lambda done, total: None) as progress:
                return tuners[lane].tune(goal, progress)

        yield from spread(goals, lanes, work, lambda goal, error: Outcome(goal, error=error))
        self.builder.trim()

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
