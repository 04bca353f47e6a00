"""Finding the artifacts that `kbuild inspect` was asked about."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import KbuildError, first_line
from kbuild.build.builder import Builder
from kbuild.build.compile import list_configs
from kbuild.build.inspection.result import InspectResult
from kbuild.build.inspection.subjects import InspectedArtifact, from_cache, split_version
from kbuild.build.results import Build
from kbuild.plan.config import Config
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Recipe


def group_by_version(words: Sequence[str]) -> list[tuple[list[str], str]]:
    """Return the recipes to select together, each group with its version or an empty one."""
    parts = [split_version(word) for word in words]
    if any(version for _, version in parts):
        return [([name], version) for name, version in parts]
    return [(list(words), "")]


@dataclass
class Gathered:
    artifacts: list[InspectedArtifact] = field(default_factory=list)
    failures: list[InspectResult] = field(default_factory=list)
    errors: list[KbuildError] = field(default_factory=list)  # one for each of the failures
    warnings: list[str] = field(default_factory=list)
    is_complete: bool = True  # whether every recipe could be loaded and compiled

    def add(self, selection: Selection, version: str, builder: Builder) -> None:
        """Take `version` of the selection from the cache or, if that is empty, build it."""
        if selection.errors:
            self.is_complete = False
        configs, failures = list_configs(selection)
        for recipe, error in failures:
            self._fail(recipe, None, error)
        if version:
            self.artifacts += [from_cache(builder.cache_dir(c), c, version) for c in configs]
        else:
            for build in builder.build(configs):
                self._add_build(build)

    def _add_build(self, build: Build) -> None:
        config = build.config
        self.warnings += build.warnings
        if built := build.built:
            if build.error:  # a kernel that is over its budget is the very one to look at
                self.warnings.append(f"{config.label}: {first_line(build.error.message)}")
            artifact = InspectedArtifact(config, built.entry.key, built.artifact, built.origin)
            self.artifacts.append(artifact)
        elif build.error:
            self._fail(config.recipe, config, build.error)

    def _fail(self, recipe: Recipe, config: Config | None, error: KbuildError) -> None:
        self.failures.append(InspectResult.failure(recipe, config, error))
        self.errors.append(error)
        self.is_complete = False
