"""Make a winner from what was timed, and notice when it is no longer what would be built."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.render.memo import key_for
from kbuild.build.results import Build, CompiledConfig
from kbuild.hardware.target import Target
from kbuild.plan.config import Config, code_of
from kbuild.plan.lock.choose import file_of, misfit, tuned_config
from kbuild.plan.lock.file import LockEntry
from kbuild.recipe.cases import show
from kbuild.recipe.model import Case, Data, Recipe

if TYPE_CHECKING:
    from kbuild.plan.plan import Plan


def _launches_digest(config: Config, case: Case, card: Target) -> str:
    # A cached `compile` finds these digests remembered, and does without the planner.
    from kbuild.plan.digest import plan_digest
    from kbuild.plan.planner.evaluate import make_plan

    return plan_digest(make_plan(config, case, card))


def _compiler(built: CompiledConfig) -> str:
    compiler = built.job.compiler
    version = next(iter(compiler.versions.values())).partition(";")[0].removeprefix("V")
    return f"{compiler.name} {version}"


def _source(built: CompiledConfig) -> str:
    """A digest of what the user writes: the text, the headers beside it, the flags and bounds."""
    job = built.job
    parts = (sorted(job.tree.files.values()), job.flags.spelled(), job.kernels, job.bounds)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def make_winner(
    plan: Plan, case: Case, built: CompiledConfig, median_us: float, lock: Path
) -> LockEntry:
    """`case` is as the recipe gives it: without the scalars that were drawn for `plan`."""
    config, recipe = plan.config, plan.config.recipe
    numbers = {name: plan.values[name] for name, v in case.items() if not isinstance(v, Data)}
    numbers = {name: v for name, v in numbers.items() if show(v) not in ("nan", "inf", "-inf")}
    return LockEntry(
        recipe=recipe.name,
        file=file_of(recipe, lock),
        card=plan.target,
        variants=config.variants,
        case=numbers,
        params=config.params,
        schedule=config.knobs,
        unlisted=tuple(n for n, value in config.params.items() if value not in recipe.params[n]),
        median_us=float(f"{median_us:.4g}"),
        arch=config.arch,
        compiler=_compiler(built),
        source=_source(built),
        launches=_launches_digest(config, numbers, plan.target),
        cubin=built.artifact.cubin_digest,
    )


@dataclass(frozen=True)
class Outdated:
    winner: LockEntry
    reason: str

    def error(self) -> CheckFailed:
        message = f"the lock's entry for {self.winner.label} is outdated: {self.reason}"
        hint = f"run `kbuild tune` for {self.winner.recipe} on that card, or delete the entry"
        return CheckFailed(message, self.winner.where, hint)


def _judge(winner: LockEntry, build: Build) -> Outdated | None:
    if isinstance(build.error, CannotRun):
        raise build.error
    if build.error:
        return Outdated(winner, f"it no longer builds: {build.error.message.splitlines()[0]}")
    built = build.need()
    if built.artifact.cubin_digest == winner.cubin:
        return None
    if (
        _compiler(built).split()[0] == winner.compiler.split()[0]
        and _source(built) != winner.source
    ):
        return Outdated(winner, "its source or flags have changed since it was timed")
    compilers = f"it was timed as built by {winner.compiler}, and {_compiler(built)} here"
    return Outdated(winner, f"{compilers} gives other bytes")


def _launches(recipe: Recipe, winner: LockEntry, cache: Cache) -> str:
    """The digest of the winner's plan as the recipe has it now."""
    key = key_for(recipe, replace(winner, where=None))
    if known := cache.read_derived("planned", key):
        return known.decode()
    config = tuned_config(recipe, winner, winner.arch, with_schedule=True)
    digest = _launches_digest(config, winner.case, winner.card)
    cache.write_derived("planned", key, digest.encode())
    return digest


def audit(
    entries: Sequence[tuple[Recipe, LockEntry]], builder: Builder, ready: Sequence[Build] = ()
) -> list[Outdated]:
    """The entries whose bytes or launches are not what the recipe gives today. Needs no GPU."""
    found: list[Outdated | None] = []
    pending: list[tuple[LockEntry, Config]] = []
    builds = {build.config.code: build for build in ready}
    for recipe, winner in entries:
        try:
            if not (reason := misfit(recipe, winner)):
                own = code_of(recipe, winner.variants, winner.params, winner.arch)
                config = (
                    builds[own].config
                    if own in builds
                    else tuned_config(recipe, winner, winner.arch, with_schedule=False)
                )
                if _launches(recipe, winner, builder.cache_dir(config)) == winner.launches:
                    pending.append((winner, config))
                    continue
                reason = "its buffers or launches have changed since it was timed"
        except KbuildError as error:
            reason = error.message
        found.append(Outdated(winner, reason))
    missing = {config.code: config for _, config in pending if config.code not in builds}
    builds |= zip(missing, builder.build(list(missing.values())), strict=True)
    found += (_judge(winner, builds[config.code]) for winner, config in pending)
    return list(filter(None, found))
