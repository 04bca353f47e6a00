"""From configurations to artifacts: decide what is missing, then compile that in parallel."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from warnings import warn

from kbuild.base.errors import CannotRun, KbuildError, display_path
from kbuild.base.worker import Worker
from kbuild.build.cache.explain import explain_miss
from kbuild.build.cache.manifest import DamagedEntry, encode, make_key
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.build.checks import check_budget, check_calls
from kbuild.build.render import Source, render
from kbuild.build.results import Build, CompiledConfig
from kbuild.build.toolchain import find_compiler
from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.diagnostics import explain_failure, rewrite
from kbuild.build.toolchain.headers import SystemHeaders
from kbuild.build.toolchain.job import (
    CompileFailure,
    CompileJob,
    preload,
    prepare,
    run,
    run_on_node,
)
from kbuild.plan.artifact import Artifact
from kbuild.plan.config import Config
from kbuild.recipe.caches import limit_of, remote_of
from kbuild.recipe.model import RemoteCacheSettings

if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayCluster
    from kbuild.build.cache.remote import RemoteCache
    from kbuild.build.pool import CompilePool

_Outcome = tuple[Artifact | CompileFailure | KbuildError, bool]  # and whether it was downloaded
# Given the number of compiles, a context whose value is called as each one ends.
Progress = Callable[[int], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class _Lookup:
    source: Source
    job: CompileJob
    inputs: dict[str, Any]
    cache: Cache
    entry: CacheEntry
    artifact: Artifact | None
    damage: str
    miss: tuple[str, ...]
    remote: RemoteCache | None


def _silent(count: int) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


@dataclass
class Builder:
    cache_dir: Callable[[Config], Cache]
    compiler: str | None = None  # overrides each recipe's own
    jobs: int | None = None
    explain: bool = False
    progress: Progress = _silent
    warn: Callable[[str], None] = warn
    cluster: RayCluster | None = None
    _found: dict[str, tuple[Compiler, SystemHeaders] | KbuildError] = field(default_factory=dict)
    _remotes: dict[RemoteCacheSettings, RemoteCache] = field(default_factory=dict)
    _used: set[CacheEntry] = field(default_factory=set)  # by this command, so not to be trimmed
    _limits: dict[Cache, int] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cores(self) -> int:
        return self.jobs or (self.cluster and self.cluster.cores) or len(os.sched_getaffinity(0))

    def build(self, configs: Sequence[Config]) -> list[Build]:
        lookups: list[_Lookup | KbuildError] = []
        for config in configs:
            try:
                lookups.append(self._look_up(config))
            except KbuildError as error:
                lookups.append(error)
        missing = {x.entry: x for x in lookups if isinstance(x, _Lookup) and x.artifact is None}
        outcomes = {}
        if missing:
            outcomes = self._compile_all(list(missing.values()))
            self.trim()
        return [
            Build(config, error=found)
            if isinstance(found, KbuildError)
            else _finish(found, outcomes)
            for config, found in zip(configs, lookups, strict=True)
        ]

    def trim(self) -> None:
        for cache, limit in list(self._limits.items()):
            cache.trim(limit, self._used)

    def build_one(self, config: Config) -> CompiledConfig:
        """Build one configuration. Raises whatever is wrong with it."""
        (build,) = self.build([config])
        return build.need()

    def start(self, config: Config, pool: CompilePool) -> PendingBuild:
        """Build one configuration in the background. A spill is not traced to its lines."""
        try:
            lookup = self._look_up(config)
        except KbuildError as error:
            refused = Build(config, error=error)
            return PendingBuild(lambda: True, lambda: refused)
        if lookup.artifact:
            return PendingBuild(lambda: True, lambda: _finish(lookup, {}, is_brief=True))
        future = pool.submit(partial(self._obtain, lookup), key=lookup.entry)
        return PendingBuild(
            future.done, lambda: _finish(lookup, {lookup.entry: future.result()}, is_brief=True)
        )

    def warm(self, config: Config, pool: CompilePool, count: int) -> None:
        """Start `count` workers and find the compiler, ahead of the first `start`."""
        for _ in range(0 if self.cluster else min(count, pool.size)):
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
        self._limits[cache] = limit_of(recipe.project)
        with self._lock:  # several GPUs' searches may share this builder
            source = render(config, cache)
            job = prepare(source, *self._toolchain(config, cache))
        inputs = job.inputs()
        entry = cache.entry(recipe.name, make_key(recipe.name, recipe.version, inputs))
        artifact, damage, miss = None, "", []
        self._used.add(entry)
        if os.path.lexists(entry.path):
            try:
                artifact = entry.read()
                entry.mark_used()
            except DamagedEntry as error:
                damage = str(error) * os.path.lexists(entry.path)  # unless just trimmed
                miss = [f"the entry was damaged: {damage}"] * bool(damage)
        elif self.explain:
            shown = {name: display_path(path) for name, path in job.tree.origins.items()}
            miss = explain_miss(cache, recipe.name, recipe.version, inputs, shown)
        remote = None if artifact else self._remote(remote_of(recipe.project))
        return _Lookup(source, job, inputs, cache, entry, artifact, damage, tuple(miss), remote)

    def _remote(self, shared: RemoteCacheSettings | None) -> RemoteCache | None:
        if shared is None:
            return None
        from kbuild.build.cache.remote import RemoteCache

        with self._lock:
            if shared not in self._remotes:
                self._remotes[shared] = RemoteCache(shared, self.warn)
            return self._remotes[shared]

    def _obtain(self, lookup: _Lookup, worker: Worker) -> _Outcome:
        cache, remote, key = lookup.cache, lookup.remote, lookup.entry.key
        try:
            with cache.staging():
                pass  # find out that the cache is read-only before the work, not after
            if remote and (found := remote.fetch(key)):
                cache.publish(lookup.entry, found[0])
                return found[1], True
            outcome = self._compile(lookup, worker)
            if isinstance(outcome, Artifact):
                files = encode(lookup.source.config, lookup.inputs, outcome)
                cache.publish(lookup.entry, files)
                if remote:
                    remote.store(key, files)
            return outcome, False
        except KbuildError as error:
            return error, False

    def _compile(self, lookup: _Lookup, worker: Worker) -> Artifact | CompileFailure:
        if self.cluster and self.cluster.cores:
            outcome: Artifact | CompileFailure = self.cluster.run(
                run_on_node, lookup.job, lookup.cache.memo
            )
            return outcome
        return worker.call(run, lookup.job)

    def _compile_all(self, missing: list[_Lookup]) -> dict[CacheEntry, _Outcome]:
        from kbuild.build.pool import CompilePool  # not needed when everything is cached

        with self.progress(len(missing)) as advance, closing(CompilePool(self.cores)) as pool:
            futures = {
                lookup.entry: pool.submit(partial(self._obtain, lookup)) for lookup in missing
            }
            for future in futures.values():
                future.add_done_callback(lambda _: advance())
            return {entry: future.result() for entry, future in futures.items()}


@dataclass(frozen=True)
class PendingBuild:
    """A build that may still be compiling."""

    is_done: Callable[[], bool]
    wait: Callable[[], Build]


def _finish(lookup: _Lookup, outcomes: dict[CacheEntry, _Outcome], is_brief: bool = False) -> Build:
    outcome, is_downloaded = (lookup.artifact, False) if lookup.artifact else outcomes[lookup.entry]
    config, cached = lookup.source.config, is_downloaded or lookup.artifact is not None
    warnings = [
        f"the cache entry {lookup.entry.path} was damaged ({lookup.damage}); rebuilding"
    ] * bool(lookup.damage)
    built, error = None, None
    try:
        if isinstance(outcome, CompileFailure):
            raise explain_failure(outcome, lookup.source, lookup.job)
        if isinstance(outcome, KbuildError):
            raise outcome
        built = CompiledConfig(lookup.source, lookup.job, lookup.cache, lookup.entry, outcome)
        if outcome.log:
            warnings.append(rewrite(outcome.log, lookup.source, lookup.job))
        warnings += check_calls(config, outcome)
        if not config.is_traced:
            explain = (lambda kernel: "") if is_brief else built.explain_local_memory
            check_budget(config, outcome.kernels, explain)
    except KbuildError as refusal:
        error = refusal
    return Build(config, built, error, cached, tuple(warnings), lookup.miss, is_downloaded)
