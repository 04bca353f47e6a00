"""Listing, checking, uploading and pruning the cache's entries, for `kbuild cache`."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.errors import CannotRun, CheckFailed, NewerFormat, UsageError
from kbuild.base.results import INLINE
from kbuild.build.cache.manifest import DamagedEntry
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.caches import remote_of
from kbuild.recipe.model import Project, RemoteCacheSettings

_SECONDS_PER_DAY = 86400


@dataclass(frozen=True)
class CacheResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    key: str
    version: str | None
    compiler: str | None
    bytes: int
    path: Path
    message: str

    @classmethod
    def of(cls, entry: CacheEntry, status: str = "ok", message: str = "") -> CacheResult:
        config = ConfigId(entry.recipe, {}, {}, None)
        version = compiler = None
        try:
            manifest = entry.manifest()
        except DamagedEntry as damage:
            message = str(damage)
            if status == "ok":
                status = "damaged"
        else:
            inputs = manifest["inputs"]
            config = ConfigId(
                entry.recipe, manifest["variants"], manifest["params"], inputs["arch"]
            )
            version, compiler = manifest["version"], inputs["compiler"]
        return cls(config, status, entry.key, version, compiler, entry.size(), entry.path, message)


def select_entries(
    cache: Cache, recipes: Sequence[str]
) -> tuple[list[CacheEntry], list[NewerFormat]]:
    """Return the entries of these recipes, or of all if none is named.

    An entry that a later kbuild wrote must not be touched. Its error is returned in its place.
    """
    wanted = {Path(recipe).name.removesuffix(".toml") for recipe in recipes}
    entries, newer = [], []
    for entry in cache.entries():
        if wanted and entry.recipe not in wanted:
            continue
        try:
            entry.manifest()
        except DamagedEntry:
            pass
        except NewerFormat as error:
            newer.append(error)
            continue
        entries.append(entry)
    return entries, newer


def verify_entry(entry: CacheEntry) -> tuple[CacheResult, CheckFailed | None]:
    damage = entry.damage()
    if not damage:
        return CacheResult.of(entry), None
    hint = "`kbuild cache prune` removes it, and `kbuild compile` rebuilds it"
    error = CheckFailed(f"{entry.path}: {damage}", hint=hint)
    return CacheResult.of(entry, "damaged", damage), error


def writable_remote(project: Project) -> RemoteCacheSettings:
    settings = remote_of(project)
    if settings is None or not settings.write:
        hint = "set `remote` in kbuild.toml, with write = true or KBUILD_REMOTE_WRITE=1"
        raise UsageError("there is no remote cache to write to", hint=hint)
    return settings


def push_entries(
    entries: Sequence[CacheEntry], settings: RemoteCacheSettings
) -> Iterator[CacheResult]:
    """Upload each intact entry that the remote cache lacks."""
    from kbuild.build.cache.remote import RemoteCache

    remote = RemoteCache(settings, lambda problem: None)
    for entry in entries:
        if entry.damage() or remote.fetch(entry.key):
            continue
        if not remote.store(entry.key, entry.files()):
            raise CannotRun(remote.problem)
        yield CacheResult.of(entry, "pushed")


def prune_entries(
    cache: Cache,
    entries: Sequence[CacheEntry],
    unused_days: float | None,
    dry_run: bool,
    is_whole_cache: bool,
) -> Iterator[CacheResult]:
    """Remove the entries that are damaged or unused for that long; with None, remove them all."""
    cutoff = math.inf if unused_days is None else time.time() - _SECONDS_PER_DAY * unused_days
    for entry in entries:
        if entry.last_used() <= cutoff or entry.damage():
            yield CacheResult.of(entry, "would_remove" if dry_run else "removed")
            if not dry_run:
                cache.remove(entry)
    if not dry_run:
        # Derived files belong to no one recipe, so only pruning the whole cache removes them.
        cache.sweep(cutoff if is_whole_cache else -math.inf)
