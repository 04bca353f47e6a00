"""Turn a command's options into the recipes, architectures and configurations to work on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kbuild.base.errors import CannotRun, KbuildError, UsageError, suggest
from kbuild.base.record import record
from kbuild.hardware.detect import local_arch
from kbuild.hardware.target import DEFAULT_ARCH, Arch, Target, default_target
from kbuild.plan.config import Config, configurations
from kbuild.plan.lock.entries import Locks, sizes, tuned_config, why_unusable
from kbuild.plan.lock.model import LockEntry
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe import backward
from kbuild.recipe.cases import Settings, describe, is_asked, means, select_cases, settable
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Recipe
from kbuild.recipe.project import find_project, select_recipes

if TYPE_CHECKING:
    from kbuild.plan.lock.choose import RuleUse, Use
    from kbuild.plan.lock.rule import Rule
    from kbuild.plan.plan import Plan
    from kbuild.runtime.choice import TunedChoice

T = TypeVar("T")


@record
class Selection:
    recipes: tuple[Recipe, ...]
    errors: tuple[KbuildError, ...]  # of the recipes that could not be loaded
    settings: Settings = field(default_factory=dict)
    arches: tuple[Arch, ...] = ()
    target: Target | None = None
    all_params: bool = False
    left_out: tuple[Recipe, ...] = ()  # the project's recipes that are written for another chip
    locks: Locks | None = field(default_factory=Locks)  # None with --no-lock
    shard: tuple[int, int] = (1, 1)  # its number, counted from 1, and how many there are
    _rules: dict[object, tuple[Recipe, Rule]] = field(default_factory=dict, compare=False)

    def in_this_shard(self, work: Sequence[T]) -> list[T]:
        number, count = self.shard
        return list(work[number - 1 :: count])

    def _requested_arches(self, recipe: Recipe) -> tuple[Arch, ...]:
        """Return --arch. Among several recipes, sm_90 means sm_90a for one that needs sm_90a."""
        if len(self.recipes) > 1:
            needed = {arch.number: arch for arch in _chip_specific_arches(recipe)}
            if matching := [needed[arch.number] for arch in self.arches if arch.number in needed]:
                return tuple(dict.fromkeys(matching))
        return self.arches

    def arches_to_build(self, recipe: Recipe) -> tuple[Arch, ...]:
        """Take them from --arch, else from --target, the recipe, the project or the local GPU."""
        if self.target and not self.arches:
            return (self.arch_to_run(recipe, self.target),)
        return (
            self._requested_arches(recipe)
            or recipe.arch
            or recipe.project.arch
            or (local_arch() or DEFAULT_ARCH,)
        )

    def arch_to_run(self, recipe: Recipe, card: Target) -> Arch:
        """Return the best of the requested architectures that `card` can run."""
        required = self._requested_arches(recipe) or recipe.arch
        native = [arch for arch in required or recipe.project.arch if arch.runs_on(card.arch)]
        from_ptx = [
            arch for arch in required if not arch.suffix and arch.number <= card.arch.number
        ]
        if required and not native and not from_ptx:
            message = f"{card.name} is {card.arch}, and cannot run {', '.join(map(str, required))}"
            raise CannotRun(message)
        return max(native or from_ptx, default=card.arch)

    def arches_for(self, recipe: Recipe, card: Target | None) -> tuple[Arch, ...]:
        """Return the architecture that runs on `card` or, with no card, all those to build."""
        return (self.arch_to_run(recipe, card),) if card else self.arches_to_build(recipe)

    def target_for(self, arch: Arch) -> Target:
        """Return the card that the CPU device stands in for, and that plans are made for."""
        if self.target is None:
            return default_target(arch)
        card = self.target
        if not arch.runs_on(card.arch) and (arch.suffix or arch.number > card.arch.number):
            hint = "name a card that can with --target, or another --arch"
            raise UsageError(f"{card.name} is {card.arch}, and cannot run {arch}", hint=hint)
        return card

    def configs(
        self, recipe: Recipe, arches: Sequence[Arch], cases: Sequence[Case] = ()
    ) -> list[Config]:
        return configurations(recipe, self._settings_for(recipe), arches, cases, self.all_params)

    @property
    def is_complete(self) -> bool:
        """Whether nothing has narrowed the recipes that were asked for."""
        return bool(self.recipes) and not (self.errors or self.left_out or self.settings)

    def has_manual_params(self, recipe: Recipe) -> bool:
        return self.all_params or bool(self.settings.keys() & {*recipe.params, *recipe.knobs})

    def chosen_by_hand(self, choices: Mapping[str, Value]) -> dict[str, Value]:
        """Return those of `choices` that --set or --all-params has made."""
        return {n: value for n, value in choices.items() if self.all_params or n in self.settings}

    def lock_entries(self, recipe: Recipe) -> list[LockEntry]:
        """Return the requested variants' entries, and their rules' choices.

        There are none if params are chosen by hand.
        """
        if self.locks is None or self.has_manual_params(recipe):
            return []
        entries = self.locks.entries(recipe)
        return [entry for entry in entries if is_asked(self.settings, entry.variants)]

    def tuned_configs(self, recipe: Recipe, arch: Arch, only_new: bool = False) -> list[Config]:
        """Return the configurations of the lock's entries, for every card that runs `arch`.

        `only_new` leaves out those that the default params give anyway.
        """
        configs = []
        for entry in self.lock_entries(recipe):
            if only_new and entry.params == recipe.default_params:
                continue
            if arch.runs_on(entry.card.arch) and not why_unusable(recipe, entry):
                with contextlib.suppress(KbuildError):  # the lock's audit reports it
                    configs.append(tuned_config(recipe, entry, arch, with_schedule=False))
        return configs

    def _choices_on(self, recipe: Recipe, config: Config, target: Target) -> list[TunedChoice[Use]]:
        # A cached `compile` does without these.
        from kbuild.plan.lock.choose import tuned_choices
        from kbuild.runtime.choice import for_card

        choices = tuned_choices(recipe, self.lock_entries(recipe), config.variants)
        return for_card(choices, target.card())

    def configured_rule(self, recipe: Recipe, use: RuleUse, arch: Arch) -> Rule:
        from kbuild.plan.lock.rule import Rule

        key = id(recipe), use.entries[0].owner_label, arch
        if key not in self._rules:  # It holds the recipe too, so that no other gets its id.
            self._rules[key] = recipe, Rule.of(recipe, use.entries, arch)
        return self._rules[key][1]

    def rule_for(self, recipe: Recipe, config: Config, target: Target) -> Rule | None:
        """Return the rule that this card follows for the variant of `config`, if there is one."""
        from kbuild.plan.lock.choose import RuleUse

        for choice in self._choices_on(recipe, config, target):
            if isinstance(choice.with_schedule, RuleUse):
                return self.configured_rule(recipe, choice.with_schedule, config.arch)
        return None

    def choose(
        self,
        recipe: Recipe,
        default: Config,
        case: Case,
        target: Target,
        attempt: Callable[[Config], T],
    ) -> T:
        """Return what `attempt` makes of the lock's choice for this case.

        An entry or a rule's choice for which `attempt` raises is passed over. `default` is last.
        """
        from kbuild.plan.lock.choose import EntryUse
        from kbuild.runtime.choice import nearest_first

        choices = self._choices_on(recipe, default, target)
        pinned = pinned_params(recipe, default, case) if choices else {}

        def configs_of(use: Use) -> list[Config]:
            try:
                if isinstance(use, EntryUse):
                    return [tuned_config(recipe, use.entry, default.arch, use.with_schedule)]
                rule = self.configured_rule(recipe, use, default.arch)
                return [choice.config for choice in rule.cheapest_first(case, target)]
            except KbuildError:
                return []

        for use in nearest_first(choices, sizes(recipe, case)):
            for config in configs_of(use):
                if pinned.items() <= config.params.items():
                    with contextlib.suppress(KbuildError):
                        return attempt(config)
        return attempt(default)

    def best_plan(
        self,
        recipe: Recipe,
        default: Config,
        case: Case,
        target: Target,
        seed: int,
        check: Callable[[Plan], object] | None = None,
    ) -> Plan:
        """Plan a case with the lock's choice. `check` may refuse an entry, given its artifact."""
        from kbuild.plan.planner.evaluate import make_plan  # a cached `compile` does without it

        def attempt(config: Config) -> Plan:
            plan = make_plan(config, case, target, seed)
            if check and config is not default:
                check(plan)
            return plan

        return self.choose(recipe, default, case, target, attempt)

    def first_plans(
        self, recipe: Recipe, seed: int, check: Callable[[Plan], object] | None = None
    ) -> list[Plan]:
        """Plan the first `bench` case, or else the first of `cases`, as the settings change it."""
        first = (*recipe.bench, *recipe.cases)[:1]
        set_variants = self.settings.keys() & recipe.variants.keys()
        listed = [{k: v for k, v in case.items() if k not in set_variants} for case in first]
        plans: list[Plan] = []
        shown = set()
        for config in self.configs(recipe, self.arches_to_build(recipe), first):
            asked = describe({k: v for k, v in config.choices.items() if k in self.settings})
            cases = select_cases(recipe, listed, self.settings, config.choices)
            if cases and (asked, config.arch) not in shown:
                shown.add((asked, config.arch))
                target = self.target_for(config.arch)
                for case in cases:
                    plans.append(self.best_plan(recipe, config, case, target, seed, check))
        if not plans:
            missing = [name for name in recipe.dimensions if name not in self.settings]
            hint = "pass " + " ".join(f"--set {name}=1024" for name in missing)
            raise UsageError(f"`{recipe.name}` has no case to plan", hint=hint)
        return plans

    def _settings_for(self, recipe: Recipe) -> Settings:
        """Return the settings. Among several recipes, each takes only the variants that it has."""
        settings = dict(self.settings)
        for name, values in recipe.variants.items():
            words = settings.get(name, ())
            known = [word for word in words if any(means([word], value) for value in values)]
            if known and len(self.recipes) > 1:
                settings[name] = known
        return settings


def pinned_params(recipe: Recipe, config: Config, case: Case) -> dict[str, Value]:
    """Return the params of `config` that the recipe's `bench` sets for this case."""
    pinned = {n: v for n, v in config.params.items() if v != recipe.params[n][0]}
    for listed in recipe.bench:
        if all(listed.get(name) == value for name, value in {**case, **pinned}.items()):
            pinned |= {name: config.params[name] for name in recipe.params if name in listed}
    return pinned


def _chip_specific_arches(recipe: Recipe) -> tuple[Arch, ...]:
    """Return the recipe's architectures if each runs on one chip only, as sm_90a does."""
    return recipe.arch if all(arch.suffix == "a" for arch in recipe.arch) else ()


def select(
    names: Sequence[str],
    settings: Settings,
    arches: Sequence[Arch] = (),
    target: Target | None = None,
    all_params: bool = False,
    use_lock: bool = True,
    with_backwards: bool = False,
) -> Selection:
    """`with_backwards` adds the backward of each recipe that has one."""
    found = select_recipes(names, find_project(Path()), SCHEDULES)
    found = backward.with_backwards(found, SCHEDULES, adds_missing=with_backwards)
    recipes = list({r.path: r for r in found if isinstance(r, Recipe)}.values())
    errors = tuple(error for error in found if isinstance(error, KbuildError))
    known = {name for recipe in recipes for name in settable(recipe)}
    for name, words in settings.items():
        if name not in known and not errors:
            where = words[0].where.within(-len(name) - 1, len(name))
            raise UsageError(
                f"`{name}` is not a variant, param, dimension or argument",
                where,
                suggest(name, known),
            )

    def has_the_variants(recipe: Recipe) -> bool:
        asked = [
            (settings[name], values) for name, values in recipe.variants.items() if name in settings
        ]
        return all(any(means(words, value) for value in values) for words, values in asked)

    if not names:  # `--set T=i32` on a whole project means those recipes that have it
        recipes = list(filter(has_the_variants, recipes)) or recipes
    left_out = [] if names else _written_for_other_chips(recipes, arches, target)
    return Selection(
        recipes=tuple(r for r in recipes if all(r is not other for other in left_out)),
        errors=errors,
        settings=settings,
        arches=tuple(dict.fromkeys(arches)),
        target=target,
        all_params=all_params,
        left_out=tuple(left_out),
        locks=Locks() if use_lock else None,
    )


def _written_for_other_chips(
    recipes: Sequence[Recipe], arches: Sequence[Arch], target: Target | None
) -> list[Recipe]:
    """Return the recipes that --arch or --target rules out, unless that would leave none."""
    if target and not arches:
        arches = [target.arch]
    if not arches:
        return []
    wanted = {arch.number for arch in arches}
    others = [
        recipe
        for recipe in recipes
        if _chip_specific_arches(recipe) and wanted.isdisjoint(arch.number for arch in recipe.arch)
    ]
    return others if len(others) < len(recipes) else []
