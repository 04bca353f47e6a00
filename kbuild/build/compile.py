"""Which configurations `kbuild compile` builds, and what it says about each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.base.record import record
from kbuild.base.results import INLINE, OPTIONAL, status_of
from kbuild.build.cache.manifest import CUBIN
from kbuild.build.results import Build
from kbuild.plan.config import Config
from kbuild.plan.config_id import ConfigId
from kbuild.plan.selection import Selection
from kbuild.recipe.model import Recipe

# The recipes that could not be configured, each with the reason.
Failures = list[tuple[Recipe, KbuildError]]


def list_configs(selection: Selection, with_tuned: bool = False) -> tuple[list[Config], Failures]:
    """Return the configurations that were asked for and, if `with_tuned`, those the lock adds."""
    configs: list[Config] = []
    failures: Failures = []
    for recipe in selection.recipes:
        try:
            arches = selection.arches_to_build(recipe)
            by_label = {config.label: config for config in selection.configs(recipe, arches)}
            if with_tuned:
                for arch in arches:
                    for config in selection.tuned_configs(recipe, arch, only_new=True):
                        by_label.setdefault(config.label, config)
            configs += by_label.values()
        except KbuildError as error:
            failures.append((recipe, error))
    return configs, failures


def configs_to_compile(selection: Selection) -> tuple[list[Config], Failures]:
    """Return this shard's part of everything that a later command may launch."""
    configs, failures = list_configs(selection, with_tuned=True)
    return selection.in_this_shard(configs), failures


@record
class KernelResources:
    name: str
    symbol: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


@record
class CompileResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    key: str | None
    cubin: Path | None
    kernels: Sequence[KernelResources]
    message: str
    warnings: Sequence[str] | None = field(default=None, metadata=OPTIONAL)
    miss: Sequence[str] | None = field(default=None, metadata=OPTIONAL)  # why it was not cached
    downloaded: bool | None = field(default=None, metadata=OPTIONAL)

    @classmethod
    def of(cls, build: Build) -> CompileResult:
        built = build.built
        kernels = built.artifact.kernels if built else ()
        return cls(
            config=ConfigId.of(build.config.recipe, build.config),
            status=status_of(build.error, "cached" if build.cached else "built"),
            key=built.entry.key if built else None,
            cubin=built.entry.path / CUBIN if built else None,
            kernels=[
                KernelResources(
                    k.name, k.symbol, k.registers, k.spill_bytes, k.stack_bytes, k.shared_bytes
                )
                for k in kernels
            ],
            message=str(build.error or ""),
            warnings=build.warnings,
            miss=build.miss,
            downloaded=build.is_downloaded,
        )

    @classmethod
    def failure(cls, recipe: Recipe, error: KbuildError) -> CompileResult:
        config = ConfigId.of(recipe)
        return cls(config, status_of(error), key=None, cubin=None, kernels=[], message=str(error))
