"""A package's planners and artifacts, for each recipe, variant and architecture."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import kbuild
from kbuild.build.builder import Builder
from kbuild.build.results import Build
from kbuild.deliver.pack.modules import Modules
from kbuild.hardware.target import Arch
from kbuild.measure.verify.verdicts import Standing, VerdictStore
from kbuild.plan.config import Config
from kbuild.plan.lock.choose import (
    EntryUse,
    RuleUse,
    map_choices,
    tuned_choices,
    usable_entries,
)
from kbuild.plan.lock.entries import tuned_config
from kbuild.plan.lock.model import LockEntry
from kbuild.plan.lock.rule import Rule
from kbuild.plan.planner.artifact_planner import ArtifactPlanner
from kbuild.plan.selection import Selection
from kbuild.plan.signature import arguments_of
from kbuild.recipe.cases import describe
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Recipe
from kbuild.runtime.choice import TunedChoice
from kbuild.runtime.driver_version import dotted, first_driver, for_cubins
from kbuild.runtime.signature import Argument

FORMAT = 1


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Image:
    """An artifact in a package, with the results of verifying it."""

    recipe: Recipe
    build: Build
    verdicts: Standing

    @property
    def files(self) -> dict[str, bytes]:
        """The cubin, and also the PTX unless that is specific to one chip."""
        artifact = self.build.need().artifact
        files = {"cubin": artifact.cubin}
        if not self.build.config.arch.suffix:
            files["ptx"] = artifact.ptx_bytes
        return files

    @property
    def cubin_needs(self) -> int:
        """The CUDA version that a driver must support to run the cubin, such as 13000.

        A cubin runs on every driver of its compiler's major version.
        """
        return for_cubins(self.ptx_needs)

    @property
    def ptx_needs(self) -> int:
        """The CUDA version that a driver must support to compile the PTX, such as 12080."""
        return self.build.need().job.compiler.cuda_version


class Position(NamedTuple):
    """A position in `Contents.planners` or, if `is_rule`, in `Contents.rules`."""

    number: int
    is_rule: bool = False


class PackagedRule(NamedTuple):
    rule: Rule
    planners: Sequence[int]  # the position of each choice's planner


@dataclass(frozen=True)
class VariantForArch:
    """A variant's planners for one architecture."""

    arch: Arch
    default: int  # a position in `Contents.planners`
    tuned: Sequence[TunedChoice[Position]]


@dataclass(frozen=True)
class Variant:
    choices: Mapping[str, Value]
    arguments: tuple[Argument, ...]
    arches: Sequence[VariantForArch]  # the latest architecture first


class Contents:
    def __init__(
        self, name: str, version: str, modules: Modules, selection: Selection, builder: Builder
    ) -> None:
        self.name = name
        self.version = version
        self.license = selection.recipes[0].project.license
        self.modules = modules
        self._selection = selection
        self.images: list[Image] = []
        self.planners: list[ArtifactPlanner] = []
        self.rules: list[PackagedRule] = []
        self._planner_positions: dict[tuple[str, str], int] = {}
        recipes = sorted(selection.recipes, key=lambda recipe: recipe.name)
        self._defaults = {
            recipe.name: selection.configs(
                recipe, sorted(selection.arches_to_build(recipe), reverse=True)
            )
            for recipe in recipes
        }
        wanted = [(recipe, config) for recipe in recipes for config in self._configs(recipe)]
        builds = builder.build([config for _, config in wanted])
        for (recipe, config), build in zip(wanted, builds, strict=True):
            verdicts = VerdictStore(recipe, config, build.need()).standing()
            self.images.append(Image(recipe, build, verdicts))
        self._image_positions = {each.build.config.code: i for i, each in enumerate(self.images)}
        self.functions = [(recipe, list(self._variants(recipe))) for recipe in recipes]

    def _configs(self, recipe: Recipe) -> list[Config]:
        """Return the default configurations, and then the others that the lock can choose."""
        defaults = self._defaults[recipe.name]
        found = {config.label: config for config in defaults}
        arches = {config.arch for config in defaults}
        tuned = {arch: self._selection.tuned_configs(recipe, arch) for arch in arches}
        for default in defaults:
            for config in tuned[default.arch]:
                if config.variants == default.variants:
                    found.setdefault(config.label, config)
        return list(found.values())

    def image_of(self, config: Config) -> int:
        return self._image_positions[config.code]

    def _planner(self, config: Config) -> int:
        """Add the planner of `config` unless the package has it, and return its position."""
        key = config.recipe.name, config.label
        if key not in self._planner_positions:
            self._planner_positions[key] = len(self.planners)
            image = self.images[self.image_of(config)]
            artifact = image.build.need().artifact
            self.planners.append(ArtifactPlanner(image.verdicts.restrict(config), artifact))
        return self._planner_positions[key]

    def _variants(self, recipe: Recipe) -> Iterator[Variant]:
        groups: dict[str, list[Config]] = {}
        for config in self._defaults[recipe.name]:
            groups.setdefault(describe(config.variants), []).append(config)
        for configs in groups.values():
            variants = configs[0].variants
            entries = usable_entries(recipe, self._selection.lock_entries(recipe), variants)
            arches = [
                VariantForArch(c.arch, self._planner(c), self._tuned(recipe, c, entries))
                for c in configs
            ]
            yield Variant(variants, arguments_of(configs[0], entries), arches)

    def _tuned(
        self, recipe: Recipe, default: Config, entries: Sequence[LockEntry]
    ) -> list[TunedChoice[Position]]:
        """Return the entries and rules whose cards run the cubins of the default's architecture."""
        arch = default.arch

        def of_entry(use: EntryUse) -> Position:
            return Position(self._planner(tuned_config(recipe, use.entry, arch, use.with_schedule)))

        def of_rule(use: RuleUse) -> Position:
            rule = Rule.of(recipe, use.entries, arch)
            planners = [self._planner(choice.config) for choice in rule.choices]
            self.rules.append(PackagedRule(rule, planners))
            return Position(len(self.rules) - 1, is_rule=True)

        usable = [entry for entry in entries if arch.runs_on(entry.card.arch)]
        return map_choices(tuned_choices(recipe, usable, default.variants), of_entry, of_rule)

    def manifest(self) -> dict[str, Any]:
        artifacts = []
        for image in self.images:
            config, built = image.build.config, image.build.need()
            needs = {"cubin": image.cubin_needs, "ptx": image.ptx_needs}
            artifacts.append(
                {
                    "recipe": image.recipe.name,
                    "version": image.recipe.version,
                    "variants": config.variants,
                    "params": config.params,
                    "arch": str(config.arch),
                    "compiler": {"name": built.job.compiler.name, **built.job.compiler.versions},
                    "sha256": {kind: checksum(data) for kind, data in image.files.items()},
                    "driver": {kind: _driver(needs[kind]) for kind in image.files},
                    "verified_on": image.verdicts.verified_on,
                    **_waivers(image.recipe),
                }
            )
        manifest = {
            "format": FORMAT,
            "name": self.name,
            "version": self.version,
            "kbuild": kbuild.__version__,
            "driver": _driver(max(image.cubin_needs for image in self.images)),
            "artifacts": artifacts,
        }
        # These two go into a wheel's metadata. With them here, a change to one is other content.
        if self.license:
            manifest["license"] = self.license
        if self.modules.requires:
            manifest["requires"] = list(self.modules.requires)
        return manifest


def _waivers(recipe: Recipe) -> dict[str, object]:
    waivers = [
        {"finding": each.finding, "at": f"{each.file}:{each.line}", "reason": each.reason}
        for each in recipe.waivers
    ]
    return {"waivers": waivers} if waivers else {}


def _driver(cuda_version: int) -> dict[str, Any]:
    return {"release": first_driver(cuda_version), "cuda": dotted(cuda_version)}
