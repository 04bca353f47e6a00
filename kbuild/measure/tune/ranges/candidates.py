"""The configurations that compete for a place in a rule, and their compiles."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.base.worker import WorkerDied
from kbuild.build.builder import Builder, PendingBuild
from kbuild.build.pool import CompilePool
from kbuild.build.results import Build
from kbuild.hardware.target import Arch
from kbuild.measure.tune.space import coordinates, make_axes
from kbuild.plan.config import Config, configure
from kbuild.plan.lock.model import Variants
from kbuild.recipe.cases import Settings, describe, multiply
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Data, Recipe

_COMPILES_AHEAD_PER_CORE = 3
_POLL_SECONDS = 0.01

Choices = Mapping[str, Value]


@dataclass(eq=False)
class Candidate:
    choices: Choices
    configs: Sequence[Config] = ()  # for each of the rule's variants
    is_eligible: bool = True  # If --set rules the default out, it is timed only for comparison.
    # It may become "timed", "kept", "pruned", "failed" (to compile), "wrong", "fault" or "timeout".
    status: str = "untried"
    reason: str = ""
    error: KbuildError | None = None
    pending: dict[int, PendingBuild] = field(default_factory=dict)  # by variant
    build: Build | None = None  # of the first variant, once it has compiled
    has_passed: bool = False  # whether this run has checked it, for every variant

    @property
    def is_viable(self) -> bool:
        """Whether it has compiled, and has not been rejected."""
        return self.build is not None and self.error is None

    def reject(self, status: str, error: KbuildError) -> None:
        self.status = status
        self.reason = error.message
        self.error = error


def _listed(recipe: Recipe, settings: Settings) -> Iterator[Choices]:
    """Yield the recipe's own candidates, with each value that --set gives."""
    axes = make_axes(recipe, settings, {})
    defaults = {name: values[0] for name, values in axes.items()}
    for listed in recipe.tuning.candidates:
        for given in multiply({name: axes[name] for name in axes if name in settings}):
            yield (
                defaults | {**listed} | {n: v for n, v in given.items() if not isinstance(v, Data)}
            )


def _of_the_space(recipe: Recipe, settings: Settings, seed: int) -> Iterator[Choices]:
    """Yield the points of the space in a random order, so that any first few are a fair sample."""
    axes = make_axes(recipe, settings, {})
    first, *others = coordinates(axes, seed)
    random.Random(seed).shuffle(others)
    for indices in (first, *others):
        yield {name: axes[name][index] for name, index in zip(axes, indices, strict=True)}


def list_candidates(
    recipe: Recipe,
    settings: Settings,
    variants: Sequence[Variants],
    arch: Arch,
    most: float,
    seed: int,
    in_lock: Sequence[Choices],
) -> list[Candidate]:
    """Return the default, and then others until `most` of them can be configured.

    A sample of the space starts with the choices that are `in_lock`.
    """
    default = {name: values[0] for name, values in {**recipe.params, **recipe.knobs}.items()}
    axes = make_axes(recipe, settings, {})

    def is_allowed(choices: Choices) -> bool:
        return all(value in axes[name] for name, value in choices.items())

    proposed = [default]
    if not recipe.tuning.candidates:
        proposed += filter(is_allowed, (default | {**choices} for choices in in_lock))
    others = _listed(recipe, settings) if recipe.tuning.candidates else None
    found: dict[str, Candidate] = {}
    viable = 0
    for choices in (*proposed, *(others or _of_the_space(recipe, settings, seed))):
        if viable >= most and (viable > 1 or is_allowed(default)):
            break
        if describe(choices) in found:
            continue
        candidate = found[describe(choices)] = Candidate(choices, is_eligible=is_allowed(choices))
        try:
            candidate.configs = [configure(recipe, {**own, **choices}, arch) for own in variants]
            viable += 1
        except KbuildError as error:
            candidate.reject("pruned", error)
    return list(found.values())


class Compiles:
    """Compiles candidates on every core."""

    def __init__(self, builder: Builder, pool: CompilePool) -> None:
        self._builder = builder
        self._pool = pool

    def start(self, candidate: Candidate, variant: int) -> PendingBuild:
        if variant not in candidate.pending:
            candidate.pending[variant] = self._builder.start(candidate.configs[variant], self._pool)
        return candidate.pending[variant]

    def start_some(self, candidates: Sequence[Candidate], deadline: float) -> bool:
        """Start compiling first variants until every core is busy. Return whether all are done."""
        running = 0
        for candidate in candidates:
            if candidate.configs:
                is_supplied = running >= _COMPILES_AHEAD_PER_CORE * self._pool.size
                if not candidate.pending and (is_supplied or time.monotonic() > deadline):
                    return False
                running += not self.start(candidate, 0).is_done()
        return not running

    def finish(self, candidates: Sequence[Candidate], deadline: float) -> None:
        """Give each candidate its first variant's build, if that is done by the deadline."""
        while not self.start_some(candidates, deadline) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for candidate in candidates:
            if candidate.pending and candidate.pending[0].is_done():
                candidate.build = self.wait(candidate, 0, deadline)
            elif candidate.configs:
                candidate.reason = "the budget was spent before it had compiled"

    def wait(self, candidate: Candidate, variant: int, deadline: float) -> Build | None:
        """Return a build. Return None if time runs out, or if it fails, which rejects it."""
        pending = self.start(candidate, variant)
        while not pending.is_done():
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        build = pending.wait()
        error = build.error
        if error is None:
            return build
        if isinstance(error, CannotRun) and not isinstance(error, WorkerDied):
            raise error
        candidate.reject("pruned" if build.built else "failed", error)
        if variant:
            candidate.reason = f"for {describe(build.config.variants)}, {error.message}"
        return None
