"""Make a lock entry from what was timed, and find the entries that have become outdated."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError
from kbuild.base.record import record
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.render.memo import key_for
from kbuild.build.results import Build, CompiledConfig
from kbuild.hardware.target import Target
from kbuild.plan.config import Config, code_of
from kbuild.plan.lock.entries import file_of, tuned_config, why_unusable
from kbuild.plan.lock.file import LockEntry
from kbuild.recipe.cases import show
from kbuild.recipe.model import Case, Data, Recipe

if TYPE_CHECKING:
    from kbuild.plan.plan import Plan


def _launches_digest(config: Config, case: Case, card: Target) -> str:
    # A cached `compile` finds these digests in the cache, and does not import the planner.
    from kbuild.plan.digest import plan_digest
    from kbuild.plan.planner.evaluate import make_plan

    return plan_digest(make_plan(config, case, card))


def _compiler_label(built: CompiledConfig) -> str:
    compiler = built.job.compiler
    version = next(iter(compiler.versions.values())).partition(";")[0].removeprefix("V")
    return f"{compiler.name} {version}"


def _source_digest(built: CompiledConfig) -> str:
    """Return a digest of the user's source, headers, flags and launch bounds."""
    job = built.job
    parts = (sorted(job.tree.files.values()), job.flags.spelled(), job.kernels, job.bounds)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def make_entry(
    plan: Plan, case: Case, built: CompiledConfig, median_us: float, lock: Path
) -> LockEntry:
    """`case` must be as the recipe gives it, without the random scalars that `plan` drew."""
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
        compiler=_compiler_label(built),
        source=_source_digest(built),
        launches=_launches_digest(config, numbers, plan.target),
        cubin=built.artifact.cubin_digest,
    )


@record
class Outdated:
    entry: LockEntry
    reason: str

    def error(self) -> CheckFailed:
        message = f"the lock's entry for {self.entry.label} is outdated: {self.reason}"
        hint = f"run `kbuild tune` for {self.entry.recipe} on that card, or delete the entry"
        return CheckFailed(message, self.entry.where, hint)


def _compare_cubin(entry: LockEntry, build: Build) -> Outdated | None:
    if isinstance(build.error, CannotRun):
        raise build.error
    if build.error:
        return Outdated(entry, f"it no longer builds: {build.error.message.splitlines()[0]}")
    built = build.need()
    if built.artifact.cubin_digest == entry.cubin:
        return None
    is_same_compiler = built.job.compiler.name == entry.compiler.split()[0]
    if is_same_compiler and _source_digest(built) != entry.source:
        return Outdated(entry, "its source or flags have changed since it was timed")
    compilers = f"it was timed as built by {entry.compiler}, and {_compiler_label(built)} here"
    return Outdated(entry, f"{compilers} gives other bytes")


def _current_launches(recipe: Recipe, entry: LockEntry, cache: Cache) -> str:
    """Return the digest of the plan that the recipe now gives for the entry's case."""
    key = key_for(recipe, replace(entry, where=None))
    if known := cache.read_derived("planned", key):
        return known.decode()
    config = tuned_config(recipe, entry, entry.arch, with_schedule=True)
    digest = _launches_digest(config, entry.case, entry.card)
    cache.write_derived("planned", key, digest.encode())
    return digest


def audit(
    entries: Sequence[tuple[Recipe, LockEntry]], builder: Builder, ready: Sequence[Build] = ()
) -> list[Outdated]:
    """Return the entries whose cubin or launches the recipe no longer gives. It needs no GPU."""
    outdated = []
    to_compare: list[tuple[LockEntry, Config]] = []
    builds = {build.config.code: build for build in ready}
    for recipe, entry in entries:
        if reason := why_unusable(recipe, entry):
            outdated.append(Outdated(entry, reason))
            continue
        try:
            if build := builds.get(code_of(recipe, entry.variants, entry.params, entry.arch)):
                config = build.config
            else:
                config = tuned_config(recipe, entry, entry.arch, with_schedule=False)
            launches = _current_launches(recipe, entry, builder.cache_dir(config))
        except KbuildError as error:
            outdated.append(Outdated(entry, error.message))
            continue
        if launches == entry.launches:
            to_compare.append((entry, config))
        else:
            reason = "its buffers or launches have changed since it was timed"
            outdated.append(Outdated(entry, reason))
    missing = {config.code: config for _, config in to_compare if config.code not in builds}
    builds |= zip(missing, builder.build(list(missing.values())), strict=True)
    for entry, config in to_compare:
        if changed := _compare_cubin(entry, builds[config.code]):
            outdated.append(changed)
    return outdated
