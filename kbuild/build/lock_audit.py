"""Make an entry or a rule from what was timed, and find those that have become outdated."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, RecipeError, first_line
from kbuild.base.record import record
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.build.render.memo import key_for
from kbuild.build.results import Build, CompiledConfig
from kbuild.build.toolchain.job import CompileJob
from kbuild.hardware.target import Target
from kbuild.plan.config import Config, code_of
from kbuild.plan.lock.entries import file_of, tuned_config, why_unusable
from kbuild.plan.lock.model import Digests, LockEntry, LockRule, PlaceInRule, RuleChoice
from kbuild.recipe.cases import show
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Recipe

if TYPE_CHECKING:
    from kbuild.plan.plan import Plan


def _launches_digest(config: Config, case: Case, card: Target) -> str:
    # A cached `compile` finds these digests in the cache, and does not import the planner.
    from kbuild.plan.digest import plan_digest
    from kbuild.plan.planner.evaluate import make_plan

    return plan_digest(make_plan(config, case, card))


def _choice_digest(config: Config, place: PlaceInRule, case: Case, card: Target) -> str:
    """Return a digest of a choice's launches at its case, and of what its formulas read there.

    So a rule is outdated when a let that it uses comes to mean something else.
    """
    from kbuild.plan.lock.rule import Choice

    choice = Choice(config, place)
    # The case was timed with the rule's first variant, and another variant may refuse it.
    parts = ["refused"]
    with contextlib.suppress(RecipeError):
        parts = [_launches_digest(config, case, card)]
        variables = choice.variables(case, card)
        for name in sorted({name for expr in place.expressions for name in expr.names}):
            parts.append(f"{name}={show(variables.get(name, ''))}")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _compiler_label(job: CompileJob) -> str:
    compiler = job.compiler
    version = next(iter(compiler.versions.values())).partition(";")[0].removeprefix("V")
    return f"{compiler.name} {version}"


def _source_digest(job: CompileJob) -> str:
    """Return a digest of the user's source, headers, flags and launch bounds."""
    parts = (sorted(job.tree.files.values()), job.flags.spelled(), job.kernels, job.bounds)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def numbers_of(plan: Plan, case: Case) -> dict[str, Value]:
    """Return what the lock keeps of a case: its finite numbers."""
    numbers = {name: plan.values[name] for name, v in case.items() if not isinstance(v, Data)}
    return {name: v for name, v in numbers.items() if show(v) not in ("nan", "inf", "-inf")}


def _unlisted(config: Config) -> tuple[str, ...]:
    return tuple(n for n, value in config.params.items() if value not in config.recipe.params[n])


def make_entry(
    plan: Plan, case: Case, built: CompiledConfig, median_us: float, lock: Path
) -> LockEntry:
    """`case` must be as the recipe gives it, without the random scalars that `plan` drew."""
    config, recipe = plan.config, plan.config.recipe
    numbers = numbers_of(plan, case)
    return LockEntry(
        recipe=recipe.name,
        file=file_of(recipe, lock),
        card=plan.target,
        variants=config.variants,
        case=numbers,
        params=config.params,
        schedule=config.knobs,
        unlisted=_unlisted(config),
        median_us=float(f"{median_us:.4g}"),
        arch=config.arch,
        compiler=_compiler_label(built.job),
        source=_source_digest(built.job),
        launches=_launches_digest(config, numbers, plan.target),
        cubin=built.artifact.cubin_digest,
    )


@record
class TimedChoice:
    """A choice that a rule is made from."""

    builds: Sequence[Build]  # for each of the rule's variants
    place: PlaceInRule
    case: Mapping[str, Value]


def make_rule(choices: Sequence[TimedChoice], card: Target, lock: Path) -> LockRule:
    def rule_choice(choice: TimedChoice) -> RuleChoice:
        digests = tuple(
            Digests.shortened(
                _source_digest(build.need().job),
                _choice_digest(build.config, choice.place, choice.case, card),
                build.need().artifact.cubin_digest,
            )
            for build in choice.builds
        )
        config, place = choice.builds[0].config, choice.place
        unlisted = _unlisted(config)
        return RuleChoice(
            config.params, config.knobs, unlisted, place.when, place.cost, choice.case, digests
        )

    first = choices[0].builds[0]
    return LockRule(
        recipe=first.config.recipe.name,
        file=file_of(first.config.recipe, lock),
        card=card,
        variants=tuple(build.config.variants for build in choices[0].builds),
        arch=first.config.arch,
        compiler=_compiler_label(first.need().job),
        choices=tuple(map(rule_choice, choices)),
    )


@record
class Outdated:
    entry: LockEntry
    reason: str

    def error(self) -> CheckFailed:
        entry, kind, reason = self.entry, "entry", self.reason
        if entry.in_rule:
            kind, reason = "rule", f"for choice {entry.in_rule.number}, {reason}"
        message = f"the lock's {kind} for {entry.owner_label} is outdated: {reason}"
        hint = f"run `kbuild tune` for {entry.recipe} on that card, or delete the {kind}"
        return CheckFailed(message, entry.where, hint)


def one_for_each_rule(outdated: Sequence[Outdated]) -> list[Outdated]:
    """Keep only the first outdated choice of each rule and variant."""
    first: dict[object, Outdated] = {}
    for each in outdated:
        entry = each.entry
        first.setdefault((entry.file, entry.owner_label) if entry.in_rule else id(each), each)
    return list(first.values())


def _agrees(entry: LockEntry, stored: str, current: str) -> bool:
    """Compare two digests. A rule keeps only the first digits of each."""
    return current.startswith(stored) if entry.in_rule else current == stored


def _compare_cubin(entry: LockEntry, build: Build) -> Outdated | None:
    if isinstance(build.error, CannotRun):
        raise build.error
    if build.error:
        return Outdated(entry, f"it no longer builds: {first_line(build.error.message)}")
    built = build.need()
    if _agrees(entry, entry.cubin, built.artifact.cubin_digest):
        return None
    is_same_compiler = built.job.compiler.name == entry.compiler.partition(" ")[0]
    if is_same_compiler and not _agrees(entry, entry.source, _source_digest(built.job)):
        return Outdated(entry, "its source or flags have changed since it was timed")
    compilers = f"it was timed as built by {entry.compiler}, and {_compiler_label(built.job)} here"
    return Outdated(entry, f"{compilers} gives other bytes")


def _current_launches(recipe: Recipe, entry: LockEntry, cache: Cache) -> str:
    """Return the digest of the plan that the recipe now gives for the entry's case."""
    key = key_for(recipe, replace(entry, where=None))
    if known := cache.read_derived("planned", key):
        return known.decode()
    config = tuned_config(recipe, entry, entry.arch, with_schedule=True)
    if entry.in_rule:
        digest = _choice_digest(config, entry.in_rule, entry.case, entry.card)
    else:
        digest = _launches_digest(config, entry.case, entry.card)
    cache.write_derived("planned", key, digest.encode())
    return digest


def _worth_compiling(
    unbuilt: Sequence[tuple[LockEntry, Config]], builder: Builder
) -> list[tuple[LockEntry, Config]]:
    """Return the entries, and one choice of each rule whose source or compiler has changed."""
    chosen = []
    rules = set()
    for entry, config in unbuilt:
        if entry.in_rule:
            if (entry.file, entry.owner_label) in rules:
                continue
            rules.add((entry.file, entry.owner_label))
            with contextlib.suppress(KbuildError):  # its build reports it
                job, _ = builder.job_for(config)
                is_same_source = _agrees(entry, entry.source, _source_digest(job))
                if is_same_source and _compiler_label(job) == entry.compiler:
                    continue
        chosen.append((entry, config))
    return chosen


def audit(
    entries: Sequence[tuple[Recipe, LockEntry]],
    builder: Builder,
    ready: Sequence[Build] = (),
    is_thorough: bool = True,
) -> list[Outdated]:
    """Return the entries whose cubin or launches the recipe no longer gives. It needs no GPU.

    Unless it `is_thorough`, this does not compile all of a rule's choices only to compare them.
    """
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
        if _agrees(entry, entry.launches, launches):
            to_compare.append((entry, config))
        else:
            reason = "its buffers or launches have changed since it was timed"
            if entry.in_rule and entry.in_rule.expressions:
                reason += ", or the values that its `when` and `cost` read"
            outdated.append(Outdated(entry, reason))
    unbuilt = [pair for pair in to_compare if pair[1].code not in builds]
    if not is_thorough:
        unbuilt = _worth_compiling(unbuilt, builder)
    missing = {config.code: config for _, config in unbuilt}
    builds |= zip(missing, builder.build(list(missing.values())), strict=True)
    for entry, config in to_compare:
        if config.code not in builds:
            continue
        if changed := _compare_cubin(entry, builds[config.code]):
            outdated.append(changed)
    return one_for_each_rule(outdated)
