"""What `inspect` looks at: a recipe as it is now, or an earlier version in the cache."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace

from kbuild.base.errors import NewerFormat, UsageError
from kbuild.build.cache.manifest import DamagedEntry
from kbuild.build.cache.store import Cache
from kbuild.build.local_memory import Origin
from kbuild.plan.artifact import Artifact
from kbuild.plan.config import Config


@dataclass(frozen=True)
class InspectedArtifact:
    config: Config
    key: str
    artifact: Artifact
    origin: Origin


def split_version(word: str) -> tuple[str, str]:
    """`NAME@VERSION` in its parts. The version is empty if there is none."""
    name, _, version = word.rpartition("@")
    return (
        (name, version)
        if name and os.sep not in version and not os.path.exists(word)
        else (word, "")
    )


def from_cache(cache: Cache, config: Config, version: str) -> InspectedArtifact:
    """The entry last used for that version, variant and architecture; with these params if any."""
    candidates, versions = [], set()
    for entry in cache.entries(config.recipe.name):
        with contextlib.suppress(DamagedEntry, NewerFormat):
            manifest = entry.manifest()
            if (manifest["variants"], manifest["inputs"]["arch"]) != (
                config.variants,
                str(config.arch),
            ):
                continue
            if "trace" in manifest["inputs"]:
                continue
            versions.add(manifest["version"])
            if manifest["version"] == version:
                then = replace(config.recipe, version=version)
                old = replace(config, recipe=then, params=manifest["params"])
                # Its templates may have changed since, so no line of theirs is shown.
                subject = InspectedArtifact(old, entry.key, entry.read(), lambda place: None)
                candidates.append(((old.params == config.params, entry.last_used()), subject))
    if not candidates:
        hint = f"it has {', '.join(sorted(versions))}" if versions else "compile that version first"
        raise UsageError(f"the cache has no version {version} of {config.label}", hint=hint)
    return max(candidates, key=lambda candidate: candidate[0])[1]
