"""The results of building a configuration."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from kbuild.base import shipped
from kbuild.base.errors import CannotRun, KbuildError, Location, RecipeError
from kbuild.base.files import read_text
from kbuild.base.pickled_once import PickledOnce
from kbuild.base.record import record
from kbuild.build.cache.store import Cache, CacheEntry
from kbuild.build.render import Source
from kbuild.build.toolchain.job import CompileJob
from kbuild.plan.artifact import Artifact, CompiledKernel
from kbuild.plan.config import Config


@record
class CompiledConfig(PickledOnce):
    """An artifact, with what it was compiled from and where it is cached.

    Only messages need the methods, so each imports its helpers when it is called.
    """

    source: Source
    job: CompileJob
    cache: Cache
    entry: CacheEntry
    artifact: Artifact

    def origin(self, place: Sequence[tuple[str, int]]) -> tuple[Path, int] | None:
        """Return the innermost line of an inlined `place` that is the user's, or else kbuild's."""
        from kbuild.build.toolchain.diagnostics import origin

        found = list(filter(None, (origin(self.source, self.job, *each) for each in place)))
        library = shipped.TEMPLATES / "kbuild"
        return min(found, key=lambda each: each[0].is_relative_to(library), default=None)

    def compiler_warnings(self) -> str:
        """Return the compilers' warnings, with the user's own paths and line numbers."""
        from kbuild.build.toolchain.diagnostics import rewrite

        return rewrite(self.artifact.log, self.source, self.job)

    def explain_local_memory(self, kernel: CompiledKernel) -> str:
        from kbuild.build.local_memory import find_causes

        try:
            return "\n".join(map(str, find_causes(self.artifact, kernel, self.origin)))
        except CannotRun as error:
            return f"its source lines cannot be shown: {error.message}"

    def locate(self, place: Sequence[tuple[str, int]]) -> Location | None:
        with contextlib.suppress(RecipeError):  # a cluster's node may not have the file
            if found := self.origin(place):
                return Location.of_line(found[0], read_text(found[0]), found[1])
        return None


@record
class Build:
    """The outcome for one configuration. One that is over budget has both `built` and `error`."""

    config: Config
    built: CompiledConfig | None = None
    error: KbuildError | None = None
    cached: bool = False
    warnings: tuple[str, ...] = ()
    miss: tuple[str, ...] = ()  # why it was not cached, if that was asked
    is_downloaded: bool = False

    def need(self) -> CompiledConfig:
        """Return what was built, or raise whatever is wrong with it."""
        if self.error:
            raise self.error
        assert self.built
        return self.built
