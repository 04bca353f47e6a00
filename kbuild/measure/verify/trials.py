"""Turn a selection into the programs to run: one for each configuration and case."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, display_path
from kbuild.build.builder import Builder
from kbuild.build.results import Build
from kbuild.device.observations import BranchWay, Observations
from kbuild.device.program import Program, bind
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import Target
from kbuild.measure.verify.check import ROUNDS
from kbuild.measure.verify.neighbours import resized, scaled_down
from kbuild.measure.verify.reference_program import ReferenceBuilder
from kbuild.plan.config import Config
from kbuild.plan.lock.entries import tuned_config, why_unusable
from kbuild.plan.lock.model import LockEntry
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe, select_cases, show
from kbuild.recipe.model import Case, Data, Recipe
from kbuild.runtime.signature import GRADIENT

LOCK_CHOICE = "a choice of the lock"


@dataclass(frozen=True)
class Trial:
    """One case of one configuration, or what kept it from running."""

    recipe: Recipe
    config: Config | None = None
    case: Case | None = None
    build: Build | None = None
    program: Program | None = None
    error: KbuildError | None = None
    references: ReferenceBuilder | None = None  # for those that are recipes
    added_for: str = ""  # what this case tests, if kbuild added it
    shrunk: Trial | None = None  # a smaller case that fails too
    # For a buffer that made the kernel fault when it was misaligned, the least bytes that work.
    alignments: Mapping[str, int] = field(default_factory=dict)
    # For a dimension with which nothing grows, an unlisted size at which the kernel fails.
    fails_at: Mapping[str, int] = field(default_factory=dict)
    observed: Observations | None = None  # once it has run
    # Why some outputs were not compared, if it has run and nothing else was found. The searches go
    # on from such a trial as from a pass, and only then does this become its error.
    uncompared: CannotRun | None = None
    rounds: int = len(ROUNDS)  # how many kinds of data it is launched on
    has_wide_data: bool = True  # whether the wide data follows those
    is_redundant: bool = False  # whether it is left out of the results, as a guess that has missed

    @cached_property
    def reached_ways(self) -> set[BranchWay]:
        return self.observed.reached_ways if self.observed else set()

    @property
    def label(self) -> str:
        return self.config.label if self.config else self.recipe.name

    @property
    def is_wrong(self) -> bool:
        """Whether it ran, and failed."""
        is_failure = isinstance(self.error, CheckFailed) and not isinstance(self.error, CannotRun)
        return self.program is not None and is_failure

    @property
    def found_nothing(self) -> bool:
        """Whether it has passed every check that could be made."""
        return self.error is None or self.error is self.uncompared

    def vary(self, case: Case) -> Trial:
        """Return this trial, not yet run, with another case."""
        assert self.program
        not_run = Trial(
            self.recipe,
            self.config,
            build=self.build,
            references=self.references,
            added_for=self.added_for,
        )
        return not_run.with_case(case, self.program.plan.target, self.program.plan.seed)

    def with_case(self, case: Case, target: Target, seed: int) -> Trial:
        assert self.config and self.build and self.build.built and self.references
        try:
            plan = make_plan(self.config, _without_stray_gradients(self.recipe, case), target, seed)
            program = self.references.attach(bind(plan, self.build.built))
            return replace(self, case=plan.case, program=program, error=None)
        except KbuildError as error:
            return replace(self, case=case, program=None, error=error)

    def replay(self, options: Sequence[str]) -> str:
        """Return the command that verifies this case alone."""
        assert self.program
        plan = self.program.plan
        # What any of the recipe's cases says about a buffer must not reach this one.
        named = sorted({name for case in self.recipe.cases for name in case})
        pinned: dict[str, object] = {name: "auto" for name in named if name in self.recipe.buffers}
        layouts = plan.values.keys() & self.recipe.layout_names
        pinned.update({name: plan.values[name] for name in named if name in layouts})
        bindings = {**plan.config.choices, **pinned, **plan.case}
        words = [
            "kbuild",
            "verify",
            display_path(self.recipe.path),
            "--arch",
            str(plan.config.arch),
        ]
        for name, value in bindings.items():
            words += ["--set", f"{name}={show(value)}"]
        if self.recipe.backward:
            words.append("--no-backward")
        return shlex.join([*words, "--seed", str(plan.seed), *options])


def _without_stray_gradients(recipe: Recipe, case: Case) -> Case:
    """A backward is never asked for the gradient of a buffer that is not given, nor handed one."""
    optional = {arg.given_name for arg in recipe.args if arg.is_optional}
    absent = (GRADIENT + name for name in case if name in optional and not case[name])
    return {**case, **{name: case.get(name, False) for name in absent if name in optional}}


@dataclass(frozen=True)
class ConfigCases:
    """One configuration, and the cases to run with it."""

    recipe: Recipe
    config: Config
    cases: Sequence[Case]
    is_from_lock: bool = False
    added_for: str = ""  # what the cases test, if they are not the recipe's own


def list_cases(
    selection: Selection, card: Target | None, key: str
) -> tuple[list[ConfigCases], list[Trial]]:
    """Return the cases under each recipe's `key`, and a trial for each thing that cannot run."""
    wanted, refused = [], []
    for recipe in selection.recipes:
        listed = recipe.cases if key == "cases" else recipe.bench
        try:
            arches = selection.arches_for(recipe, card)
            found = []
            for config in selection.configs(recipe, arches, listed):
                cases = select_cases(
                    recipe, listed, selection.settings, config.choices, selection.all_params
                )
                found.append(ConfigCases(recipe, config, cases))
            selection.lock_entries(recipe)  # a lock that cannot be read is reported here, once
        except KbuildError as error:
            refused.append(Trial(recipe, error=error))
            continue
        # `bench` may leave variants out, but a variant that no case verifies must be reported.
        covered = [each for each in found if each.cases]
        seen_variants = [each.config.variants for each in covered]
        wanted += covered
        for config in (each.config for each in found):
            if config.variants not in seen_variants and (key == "cases" or not covered):
                seen_variants.append(config.variants)
                example = ", ".join(f"{name} = 1024" for name in recipe.dimensions)
                hint = f"add {key} = [{{ {example} }}], or give every dimension with --set"
                missing = CannotRun(f"`{key}` has nothing for this configuration", hint=hint)
                refused.append(Trial(recipe, config, error=missing))
    return wanted, refused


def best_trial(
    selection: Selection, builder: Builder, wanted: ConfigCases, target: Target, seed: int
) -> Trial:
    """Return the one case of `wanted`, with the nearest entry of the lock that can launch it."""
    recipe = wanted.recipe
    (case,) = wanted.cases

    def attempt(config: Config) -> Trial:
        is_default = config is wanted.config
        if not is_default:
            make_plan(config, case, target, seed)  # an entry that cannot plan it is not compiled
        trial = _trial(
            recipe, builder.build([config])[0], ReferenceBuilder(builder), case, target, seed
        )
        if trial.error and not is_default:
            raise trial.error
        return trial

    return selection.choose(recipe, wanted.config, case, target, attempt)


def _trial(
    recipe: Recipe,
    build: Build,
    references: ReferenceBuilder,
    case: Case,
    target: Target,
    seed: int,
) -> Trial:
    trial = Trial(recipe, build.config, case, build, error=build.error, references=references)
    return trial if build.error else trial.with_case(case, target, seed)


def _tuned_configs(selection: Selection, wanted: ConfigCases) -> list[Config]:
    """Return the lock's configurations for the variant and the architecture of `wanted`."""
    configs = selection.tuned_configs(wanted.recipe, wanted.config.arch)
    return [config for config in configs if config.variants == wanted.config.variants]


def _chosen_configs(
    selection: Selection, wanted: ConfigCases, target: Target, seed: int
) -> Iterator[Config]:
    """Yield the lock's choice for each case, as far as planning can tell with no compiler."""
    for case in wanted.cases:
        with contextlib.suppress(KbuildError):  # the case's trial reports it
            yield selection.best_plan(wanted.recipe, wanted.config, case, target, seed).config


def _added_by_lock(
    selection: Selection, wanted: ConfigCases, target: Target, seed: int
) -> list[ConfigCases]:
    """Return the other configurations that the lock may choose, with the cases they can plan.

    They are the params of each entry, and each tuned schedule that one of the cases gets.
    """
    recipe, default = wanted.recipe, wanted.config
    has_default_params = default.params == recipe.default_params
    if not has_default_params or not selection.tuned_configs(recipe, default.arch):
        return []
    pairs = [
        (config, case) for config in _tuned_configs(selection, wanted) for case in wanted.cases
    ]
    for case in wanted.cases:
        with contextlib.suppress(KbuildError):
            chosen = selection.best_plan(recipe, default, case, target, seed).config
            if chosen.knobs:
                pairs.append((chosen, case))
    configs: dict[str, Config] = {}
    cases: dict[str, dict[str, Case]] = {}
    for config, case in pairs:
        if config.label != default.label:
            with contextlib.suppress(KbuildError):
                make_plan(config, case, target, seed)
                configs.setdefault(config.label, config)
                cases.setdefault(config.label, {})[describe(case)] = case
    added = [ConfigCases(recipe, configs[label], list(cases[label].values())) for label in configs]

    # No case may be near enough to an entry's shape to get its schedule, or fit its params.
    labels = {default.label, *configs}
    for entry in selection.lock_entries(recipe):
        if entry.variants != default.variants or why_unusable(recipe, entry):
            continue
        with contextlib.suppress(KbuildError):  # the lock's audit reports it
            config = tuned_config(recipe, entry, default.arch, with_schedule=True)
            if config.label not in labels and default.arch.runs_on(entry.card.arch):
                labels.add(config.label)
                cases_like = _like_entry(config, entry, wanted.cases, target, seed)
                added.append(ConfigCases(recipe, config, cases_like, added_for=LOCK_CHOICE))
    return added


def _like_entry(
    config: Config, entry: LockEntry, listed: Sequence[Case], target: Target, seed: int
) -> list[Case]:
    """Return a small case that launches as the entry's own shape does, and a ragged one."""

    def plan_for(case: Case) -> Plan | None:
        with contextlib.suppress(KbuildError):
            return make_plan(config, case, target, seed)
        return None

    plainest = min(listed, key=len)
    data = {name: value for name, value in plainest.items() if isinstance(value, Data)}
    small = scaled_down(make_plan(config, {**data, **entry.case}, target, seed), plan_for)
    ragged = small
    for name in config.recipe.dimensions:
        ragged = resized(ragged, name, int(small.values[name]) + 1, plan_for) or ragged
    return [small.case] if ragged is small else [small.case, ragged.case]


def make_trials(
    selection: Selection, builder: Builder, worker: DeviceWorker, key: str, seed: int
) -> Iterator[Trial]:
    """Yield a trial for each case under each recipe's `key`, which is "cases" or "bench".

    A `bench` case, or a shape that --set gives whole, runs once, with the lock's choice for it.
    The recipe's own `cases` run with the defaults, and again with all that the lock may choose.
    """
    card = None
    no_device = None
    try:
        card = worker.info().target
    except KbuildError as error:
        no_device = error
    listed, refused = list_cases(selection, card, key)
    yield from selection.in_this_shard(refused)
    if key == "bench":  # each case can go to a different shard
        listed = [replace(wanted, cases=[case]) for wanted in listed for case in wanted.cases]
    listed = selection.in_this_shard(listed)
    if no_device:
        for wanted in listed:
            for case in wanted.cases:
                yield Trial(wanted.recipe, wanted.config, case, error=no_device)
        return

    def target_of(wanted: ConfigCases) -> Target:
        return card or selection.target_for(wanted.config.arch)

    def follows_lock(recipe: Recipe) -> bool:
        is_shape_set = recipe.dimensions and selection.settings.keys() >= set(recipe.dimensions)
        return bool(selection.lock_entries(recipe) and (key == "bench" or is_shape_set))

    pending = []
    needed: list[Config] = []  # the configurations to compile, in one parallel batch
    for wanted in listed:
        pending.append(wanted)
        if follows_lock(wanted.recipe):
            needed += _chosen_configs(selection, wanted, target_of(wanted), seed)
        elif key == "cases":
            added = _added_by_lock(selection, wanted, target_of(wanted), seed)
            pending += [replace(each, is_from_lock=True) for each in added]
    needed += [wanted.config for wanted in pending if not follows_lock(wanted.recipe)]
    builds = dict(zip(needed, builder.build(needed), strict=True))
    for wanted in pending:
        target = target_of(wanted)
        references = ReferenceBuilder(builder)
        for case in wanted.cases:
            if follows_lock(wanted.recipe):
                yield best_trial(selection, builder, replace(wanted, cases=[case]), target, seed)
                continue
            build = builds[wanted.config]
            trial = _trial(wanted.recipe, build, references, case, target, seed)
            trial = replace(trial, added_for=wanted.added_for)
            # The lock passes over an entry that cannot launch a case, so that is no failure.
            if trial.program or build.error or not wanted.is_from_lock:
                yield trial
