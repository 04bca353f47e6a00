"""From configurations to artifacts: decide what is missing, then compile that in parallel."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from warnings import warn

from kbuild.base.errors import CannotRun, KbuildError, display_path
from kbuild.base.record import record
from kbuild.build.cache.manifest import DamagedEntry, encode, make_key
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.build.checks import check_budget, check_calls
from kbuild.build.render import Source, render
from kbuild.build.render.memo import key_for
from kbuild.build.results import Build, CompiledConfig
from kbuild.build.toolchain import find_compiler
from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.headers import SystemHeaders, UserHeaders
from kbuild.build.toolchain.job import CompileJob, prepare
from kbuild.plan.artifact import Artifact
from kbuild.plan.config import Config
from kbuild.recipe.caches import limit_of, remote_of
from kbuild.recipe.model import RemoteCacheSettings
from kbuild.recipe.project import cuda_of

# What only a miss or a failure needs is imported where it is used, so that a hit stays quick.
if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayCluster
    from kbuild.base.worker import Worker
    from kbuild.build.cache.remote import RemoteCache
    from kbuild.build.pool import CompilePool
    from kbuild.build.toolchain.compile import CompileFailure, Part

# It is given the number of compiles, and returns a context whose value is called as each one ends.
CompileProgress = Callable[[int], AbstractContextManager[Callable[[], None]]]


@dataclass(repr=False, eq=False)
class _Lookup:
    """One configuration's compile job, and what the local cache has for it."""

    source: Source
    job: CompileJob
    inputs: dict[str, Any]
    cache: Cache
    entry: CacheEntry
    artifact: Artifact | None = None  # None on a miss
    damage: str = ""  # what was wrong with the entry, if it was there
    miss_reasons: tuple[str, ...] = ()
    remote: RemoteCache | None = None


@record
class _Obtained:
    """The outcome of downloading or compiling what the local cache lacked."""

    result: Artifact | CompileFailure | KbuildError
    is_downloaded: bool = False


def _silent(count: int) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


@dataclass
class Builder:
    cache_dir: Callable[[Config], Cache]
    compiler: str | None = None  # overrides each recipe's own
    jobs: int | None = None
    explain: bool = False  # whether to work out why each miss was one
    progress: CompileProgress = _silent
    warn: Callable[[str], None] = warn
    cluster: RayCluster | None = None
    _toolchains: dict[tuple[str, int | None], tuple[Compiler, SystemHeaders] | KbuildError] = field(
        default_factory=dict
    )
    _remotes: dict[RemoteCacheSettings, RemoteCache] = field(default_factory=dict)
    _used: set[CacheEntry] = field(default_factory=set)  # by this command, so not to be trimmed
    _limits: dict[Cache, int] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cores(self) -> int:
        if self.jobs:
            return self.jobs
        if self.cluster and self.cluster.cores:
            return self.cluster.cores
        return len(os.sched_getaffinity(0))

    def build(self, configs: Sequence[Config]) -> list[Build]:
        lookups: list[_Lookup | KbuildError] = []
        headers = UserHeaders()
        for config in configs:
            try:
                lookups.append(self._look_up(config, headers))
            except KbuildError as error:
                lookups.append(error)
        missing = {x.entry: x for x in lookups if isinstance(x, _Lookup) and x.artifact is None}
        obtained = {}
        if missing:
            obtained = self._obtain_all(list(missing.values()))
            self.trim()
        return [
            Build(config, error=lookup)
            if isinstance(lookup, KbuildError)
            else _finish(lookup, obtained.get(lookup.entry))
            for config, lookup in zip(configs, lookups, strict=True)
        ]

    def trim(self) -> None:
        for cache, limit in list(self._limits.items()):
            cache.trim(limit, self._used)

    def build_one(self, config: Config) -> CompiledConfig:
        """Build one configuration, and raise whatever is wrong with it."""
        (build,) = self.build([config])
        return build.need()

    def job_for(self, config: Config) -> tuple[CompileJob, str]:
        """Return a configuration's compile job and its artifact's key. This compiles nothing."""
        lookup = self._look_up(config, UserHeaders())
        return lookup.job, lookup.entry.key

    def start(self, config: Config, pool: CompilePool) -> PendingBuild:
        """Build one configuration in the background. A spill is not traced to its lines."""
        try:
            lookup = self._look_up(config, UserHeaders())
        except KbuildError as error:
            refused = Build(config, error=error)
            return PendingBuild(lambda: True, lambda: refused)
        if lookup.artifact:
            return PendingBuild(lambda: True, lambda: _finish(lookup, None, locate_spills=False))
        future = pool.submit(partial(self._obtain, lookup, pool), key=lookup.entry)
        return PendingBuild(
            future.done, lambda: _finish(lookup, future.result(), locate_spills=False)
        )

    def warm(self, config: Config, pool: CompilePool, count: int) -> None:
        """Start `count` workers and find the compiler, ahead of the first `start`."""
        from kbuild.build.toolchain.compile import preload

        if not self.cluster:
            for _ in range(min(count, pool.size)):
                pool.submit(lambda worker: worker.call(preload))
        with suppress(KbuildError):  # the builds report it
            self._toolchain(config, self.cache_dir(config))

    def _toolchain(self, config: Config, cache: Cache) -> tuple[Compiler, SystemHeaders]:
        name = self.compiler or config.recipe.compiler
        major = cuda_of(config.recipe.project)
        if (name, major) not in self._toolchains:
            try:
                compiler = find_compiler(name, cache.memo, major)
                self._toolchains[name, major] = compiler, SystemHeaders(compiler.system_folders)
            except KbuildError as error:
                self._toolchains[name, major] = error
        toolchain = self._toolchains[name, major]
        if isinstance(toolchain, KbuildError):
            raise toolchain
        compiler, system_headers = toolchain
        if config.arch.number not in compiler.arches:
            known = ", ".join(f"sm_{number}" for number in sorted(compiler.arches) if number >= 80)
            raise CannotRun(f"this {name} does not know {config.arch}", hint=f"it knows {known}")
        return compiler, system_headers

    def _look_up(self, config: Config, headers: UserHeaders) -> _Lookup:
        recipe, cache = config.recipe, self.cache_dir(config)
        self._limits[cache] = limit_of(recipe.project)
        with self._lock:  # several GPUs' searches may share this builder
            source = render(config, cache)
            job = prepare(source, *self._toolchain(config, cache), headers)
        inputs = job.inputs()
        entry = cache.entry(recipe.name, make_key(recipe.name, recipe.version, inputs))
        lookup = _Lookup(source, job, inputs, cache, entry)
        self._used.add(entry)
        if os.path.lexists(entry.path):
            try:
                lookup.artifact = entry.read()
                entry.mark_used()
            except DamagedEntry as damage:
                if os.path.lexists(entry.path):  # If not, another process has just trimmed it.
                    lookup.damage = str(damage)
                    lookup.miss_reasons = (f"the entry was damaged: {damage}",)
        elif self.explain:
            from kbuild.build.cache.explain import explain_miss

            paths = {name: display_path(path) for name, path in job.tree.origins.items()}
            reasons = explain_miss(cache, recipe.name, recipe.version, inputs, paths)
            lookup.miss_reasons = tuple(reasons)
        if lookup.artifact is None:
            lookup.remote = self._remote(remote_of(recipe.project))
        return lookup

    def _remote(self, settings: RemoteCacheSettings | None) -> RemoteCache | None:
        if settings is None:
            return None
        from kbuild.build.cache.remote import RemoteCache

        with self._lock:
            if settings not in self._remotes:
                self._remotes[settings] = RemoteCache(settings, self.warn)
            return self._remotes[settings]

    def _obtain(self, lookup: _Lookup, pool: CompilePool, worker: Worker) -> _Obtained:
        """Download the artifact, or else compile it, and put it in the caches that lack it."""
        cache, remote, key = lookup.cache, lookup.remote, lookup.entry.key
        try:
            with cache.staging():
                pass  # find out that the cache is read-only before the work, not after
            if remote and (download := remote.fetch(key)):
                files, artifact = download
                cache.publish(lookup.entry, files)
                return _Obtained(artifact, is_downloaded=True)
            result = self._compile(lookup, pool, worker)
            if isinstance(result, Artifact):
                files = encode(lookup.source.config, lookup.inputs, result)
                cache.publish(lookup.entry, files)
                if remote:
                    remote.store(key, files)
            return _Obtained(result)
        except KbuildError as error:
            return _Obtained(error)

    def _compile(
        self, lookup: _Lookup, pool: CompilePool, worker: Worker
    ) -> Artifact | CompileFailure:
        from kbuild.build.toolchain.compile import compile_part, part_numbers, run, run_on_node

        if self.cluster and self.cluster.cores:
            result: Artifact | CompileFailure = self.cluster.run(
                run_on_node, lookup.job, lookup.cache.memo
            )
            return result

        def part_on(number: int, any_worker: Worker) -> Part:
            return any_worker.call(compile_part, lookup.job, number)

        parts = pool.share([partial(part_on, n) for n in part_numbers(lookup.job)], worker)
        return worker.call(run, lookup.job, parts)

    def _obtain_all(self, missing: list[_Lookup]) -> dict[CacheEntry, _Obtained]:
        from kbuild.build.pool import CompilePool

        with self.progress(len(missing)) as advance, closing(CompilePool(self.cores)) as pool:
            futures = {
                lookup.entry: pool.submit(partial(self._obtain, lookup, pool)) for lookup in missing
            }
            for future in futures.values():
                future.add_done_callback(lambda _: advance())
            return {entry: future.result() for entry, future in futures.items()}


@record
class PendingBuild:
    """A build that may still be compiling."""

    is_done: Callable[[], bool]
    wait: Callable[[], Build]


def _finish(lookup: _Lookup, obtained: _Obtained | None, locate_spills: bool = True) -> Build:
    """Check the artifact against its recipe. `obtained` is ignored if the local cache had it."""
    if lookup.artifact:
        obtained = _Obtained(lookup.artifact)
    assert obtained
    config = lookup.source.config
    warnings = list(lookup.job.flags.set_aside)
    if lookup.damage:
        path = lookup.entry.path
        warnings.append(f"the cache entry {path} was damaged ({lookup.damage}); rebuilding")
    built, error = None, None
    try:
        artifact = _artifact_or_raise(lookup, obtained)
        built = CompiledConfig(lookup.source, lookup.job, lookup.cache, lookup.entry, artifact)
        if artifact.log:
            warnings.append(built.compiler_warnings())
        warnings += _checked_calls(lookup, artifact)
        if not config.is_traced:
            explain = built.explain_local_memory if locate_spills else lambda kernel: ""
            check_budget(config, artifact.kernels, explain)
    except KbuildError as refusal:
        error = refusal
    return Build(
        config,
        built,
        error,
        cached=obtained.is_downloaded or lookup.artifact is not None,
        warnings=tuple(warnings),
        miss=lookup.miss_reasons,
        is_downloaded=obtained.is_downloaded,
    )


def _checked_calls(lookup: _Lookup, artifact: Artifact) -> list[str]:
    """Return what `check_calls` does. It reads all the PTX, so the cache remembers a pass."""
    config, cache = lookup.source.config, lookup.cache
    key = key_for(config.recipe, config.choices, lookup.entry.key)
    if lookup.artifact and (saved := cache.read_derived("checked", key)):
        return list(json.loads(saved))
    notes = check_calls(config, artifact)
    cache.write_derived("checked", key, json.dumps(notes).encode())
    return notes


def _artifact_or_raise(lookup: _Lookup, obtained: _Obtained) -> Artifact:
    if isinstance(obtained.result, Artifact):
        return obtained.result
    if isinstance(obtained.result, KbuildError):
        raise obtained.result
    from kbuild.build.toolchain.diagnostics import explain_failure

    raise explain_failure(obtained.result, lookup.source, lookup.job)
