"""From configurations to artifacts: decide what is missing, then compile that in parallel."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbuild import shipped
from kbuild.build.checks import check_budget, check_calls
from kbuild.cache.explain import explain_miss
from kbuild.cache.manifest import Damaged, encode, make_key
from kbuild.cache.store import Cache, Entry
from kbuild.config import Config
from kbuild.errors import CannotRun, KbuildError, Location, display_path, read_text
from kbuild.render import Source, render
from kbuild.toolchain import find_compiler
from kbuild.toolchain.artifact import Artifact, Kernel
from kbuild.toolchain.base import Compiler
from kbuild.toolchain.diagnostics import explain_failure, origin, rewrite
from kbuild.toolchain.headers import SystemHeaders
from kbuild.toolchain.job import Failure, Job, preload, prepare, run
from kbuild.worker import Worker

if TYPE_CHECKING:
    from kbuild.build.pool import Pool

_Outcome = Artifact | Failure | KbuildError
# Given the number of compiles, a context whose value is called as each one ends.
Progress = Callable[[int], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class Built:
    source: Source
    job: Job
    cache: Cache
    entry: Entry
    artifact: Artifact

    def origin(self, place: Sequence[tuple[str, int]]) -> tuple[Path, int] | None:
        """The innermost of the PTX's files and lines that is the user's; or else kbuild's own."""
        found = list(filter(None, (origin(self.source, self.job, *each) for each in place)))
        library = shipped.TEMPLATES / "kbuild"
        return min(found, key=lambda each: each[0].is_relative_to(library), default=None)

    def explain_local_memory(self, kernel: Kernel) -> str:
        from kbuild.build.local_memory import find_causes  # not needed while budgets hold

        try:
            return "\n".join(map(str, find_causes(self.artifact, kernel, self.origin)))
        except CannotRun as error:
            return f"its source lines cannot be shown: {error.message}"

    def locate(self, place: Sequence[tuple[str, int]]) -> Location | None:
        found = self.origin(place)
        return Location.of_line(found[0], read_text(found[0]), found[1]) if found else None


@dataclass(frozen=True)
class Build:
    """How one configuration fared. One that is over budget has both `built` and `error`."""

    config: Config
    built: Built | None = None
    error: KbuildError | None = None
    cached: bool = False
    warnings: tuple[str, ...] = ()
    miss: tuple[str, ...] = ()  # why it was not cached, if that was asked

    def need(self) -> Built:
        """What was built. Raises whatever is wrong with it."""
        if self.error:
            raise self.error
        assert self.built
        return self.built


@dataclass(frozen=True)
class _Lookup:
    source: Source
    job: Job
    inputs: dict[str, Any]
    cache: Cache
    entry: Entry
    artifact: Artifact | None
    damage: str
    miss: tuple[str, ...]


def _silent(count: int) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


@dataclass
class Builder:
    cache_dir: Callable[[Config], Cache]
    compiler: str | None = None  # overrides each recipe's own
    jobs: int | None = None
    explain: bool = False
    progress: Progress = _silent
    _found: dict[str, tuple[Compiler, SystemHeaders] | KbuildError] = field(default_factory=dict)

    @property
    def cores(self) -> int:
        return self.jobs or len(os.sched_getaffinity(0))

    def build(self, configs: Sequence[Config]) -> list[Build]:
        lookups: list[_Lookup | KbuildError] = []
        for config in configs:
            try:
                lookups.append(self._look_up(config))
            except KbuildError as error:
                lookups.append(error)
        missing = {x.entry: x for x in lookups if isinstance(x, _Lookup) and x.artifact is None}
        outcomes = self._compile_all(list(missing.values())) if missing else {}
        return [
            Build(config, error=found)
            if isinstance(found, KbuildError)
            else _finish(found, outcomes)
            for config, found in zip(configs, lookups, strict=True)
        ]

    def build_one(self, config: Config) -> Built:
        """Build one configuration. Raises whatever is wrong with it."""
        (build,) = self.build([config])
        return build.need()

    def start(self, config: Config, pool: Pool) -> Pending:
        """Build one configuration in the background. A spill is not traced to its lines."""
        try:
            lookup = self._look_up(config)
        except KbuildError as error:
            refused = Build(config, error=error)
            return Pending(lambda: True, lambda: refused)
        if lookup.artifact:
            return Pending(lambda: True, lambda: _finish(lookup, {}, is_brief=True))
        future = pool.submit(partial(_compile, lookup), key=lookup.entry)
        return Pending(
            future.done, lambda: _finish(lookup, {lookup.entry: future.result()}, is_brief=True)
        )

    def warm(self, config: Config, pool: Pool, count: int) -> None:
        """Start `count` workers and find the compiler, ahead of the first `start`."""
        for _ in range(min(count, pool.size)):
            pool.submit(lambda worker: worker.call(preload))
        with suppress(KbuildError):  # the builds report it
            self._toolchain(config, self.cache_dir(config))

    def _toolchain(self, config: Config, cache: Cache) -> tuple[Compiler, SystemHeaders]:
        name = self.compiler or config.recipe.compiler
        if name not in self._found:
            try:
                compiler = find_compiler(name, cache.memo)
                self._found[name] = compiler, SystemHeaders(compiler.system_folders)
            except KbuildError as error:
                self._found[name] = error
        found = self._found[name]
        if isinstance(found, KbuildError):
            raise found
        if config.arch.number not in found[0].arches:
            known = ", ".join(f"sm_{number}" for number in sorted(found[0].arches) if number >= 80)
            raise CannotRun(f"this {name} does not know {config.arch}", hint=f"it knows {known}")
        return found

    def _look_up(self, config: Config) -> _Lookup:
        recipe, cache = config.recipe, self.cache_dir(config)
        source = render(config, cache)
        job = prepare(source, *self._toolchain(config, cache))
        inputs = job.inputs()
        entry = cache.entry(recipe.name, make_key(recipe.name, recipe.version, inputs))
        artifact, damage, miss = None, "", []
        if os.path.lexists(entry.path):
            try:
                artifact = entry.read()
                entry.mark_used()
            except Damaged as error:
                damage = str(error)
                miss = [f"the entry was damaged: {damage}"]
        elif self.explain:
            shown = {name: display_path(path) for name, path in job.tree.origins.items()}
            miss = explain_miss(cache, recipe.name, recipe.version, inputs, shown)
        return _Lookup(source, job, inputs, cache, entry, artifact, damage, tuple(miss))

    def _compile_all(self, missing: list[_Lookup]) -> dict[Entry, _Outcome]:
        from kbuild.build.pool import Pool  # not needed when everything is cached

        with self.progress(len(missing)) as advance, closing(Pool(self.cores)) as pool:
            futures = {lookup.entry: pool.submit(partial(_compile, lookup)) for lookup in missing}
            for future in futures.values():
                future.add_done_callback(lambda _: advance())
            return {entry: future.result() for entry, future in futures.items()}


@dataclass(frozen=True)
class Pending:
    """A build that may still be compiling."""

    is_done: Callable[[], bool]
    wait: Callable[[], Build]


def _compile(lookup: _Lookup, worker: Worker) -> _Outcome:
    config, cache = lookup.source.config, lookup.cache
    try:
        with cache.staging():
            pass  # find out that the cache is read-only before the work, not after
        outcome = worker.call(run, lookup.job)
        if isinstance(outcome, Artifact):
            cache.publish(lookup.entry, encode(config, lookup.inputs, outcome))
        return outcome
    except KbuildError as error:
        return error


def _finish(lookup: _Lookup, outcomes: dict[Entry, _Outcome], is_brief: bool = False) -> Build:
    config, cached = lookup.source.config, lookup.artifact is not None
    outcome = lookup.artifact or outcomes[lookup.entry]
    warnings = [
        f"the cache entry {lookup.entry.path} was damaged ({lookup.damage}); rebuilding"
    ] * bool(lookup.damage)
    built, error = None, None
    try:
        if isinstance(outcome, Failure):
            raise explain_failure(outcome, lookup.source, lookup.job)
        if isinstance(outcome, KbuildError):
            raise outcome
        built = Built(lookup.source, lookup.job, lookup.cache, lookup.entry, outcome)
        if outcome.log:
            warnings.append(rewrite(outcome.log, lookup.source, lookup.job))
        warnings += check_calls(config, outcome)
        if not config.is_traced:
            explain = (lambda kernel: "") if is_brief else built.explain_local_memory
            check_budget(config, outcome.kernels, explain)
    except KbuildError as refusal:
        error = refusal
    return Build(config, built, error, cached, tuple(warnings), lookup.miss)
