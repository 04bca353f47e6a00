"""From a selection to the programs to run: one for each configuration and case."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.base.errors import CannotRun, CheckFailed, KbuildError, display_path
from kbuild.build.builder import Builder
from kbuild.build.results import Build
from kbuild.device.program import Program, bind
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import Target
from kbuild.plan.config import Config
from kbuild.plan.plan import make_plan
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe, select_cases, show
from kbuild.recipe.model import Case, Recipe


@dataclass(frozen=True)
class Trial:
    """One case of one configuration, or what kept it from running."""

    recipe: Recipe
    config: Config | None = None
    case: Case | None = None
    build: Build | None = None
    program: Program | None = None
    error: KbuildError | None = None
    is_edge: bool = False  # kbuild added it
    shrunk: Trial | None = None  # a smaller one that fails too

    @property
    def is_wrong(self) -> bool:
        """Whether it ran, and failed."""
        return self.program is not None and isinstance(self.error, CheckFailed)

    def vary(self, case: Case) -> Trial:
        """This trial, not yet run, with another case."""
        assert self.program
        return self.with_case(case, self.program.plan.target, self.program.plan.seed)

    def with_case(self, case: Case, target: Target, seed: int) -> Trial:
        assert self.config and self.build and self.build.built
        try:
            plan = make_plan(self.config, case, target, seed)
            return replace(self, case=plan.case, program=bind(plan, self.build.built), error=None)
        except KbuildError as error:
            return replace(self, case=case, program=None, error=error)

    def replay(self, options: Sequence[str]) -> str:
        """The command that verifies this case alone."""
        assert self.program
        plan = self.program.plan
        pinned = {name for case in self.recipe.cases for name in case if name in plan.buffers}
        bindings = {**plan.config.choices, **dict.fromkeys(sorted(pinned), "auto"), **plan.case}
        words = [
            "kbuild",
            "verify",
            display_path(self.recipe.path),
            "--arch",
            str(plan.config.arch),
        ]
        for name, value in bindings.items():
            words += ["--set", f"{name}={show(value)}"]
        return shlex.join([*words, "--seed", str(plan.seed), *options])


@dataclass(frozen=True)
class ConfigCases:
    """The cases of one configuration, before the lock has had its say."""

    recipe: Recipe
    config: Config
    cases: Sequence[Case]


def list_cases(
    selection: Selection, card: Target | None, key: str
) -> tuple[list[ConfigCases], list[Trial]]:
    """The cases of each recipe's `key`, which is "cases" or "bench"; and what cannot be run."""
    wanted, refused = [], []
    for recipe in selection.recipes:
        listed = recipe.cases if key == "cases" else recipe.bench
        settings, all_params = selection.settings, selection.all_params
        try:
            arches = (
                [selection.arch_to_run(recipe, card)] if card else selection.arches_to_build(recipe)
            )
            found = [
                ConfigCases(
                    recipe, c, select_cases(recipe, listed, settings, c.choices, all_params)
                )
                for c in selection.configs(recipe, arches, listed)
            ]
            selection.winners(recipe)  # a lock that cannot be read is reported here, once
        except KbuildError as error:
            refused.append(Trial(recipe, error=error))
            continue
        # `bench` may leave variants out, but a variant that no case verifies must be reported.
        covered = [entry for entry in found if entry.cases]
        done = [entry.config.variants for entry in covered]
        wanted += covered
        for config in (entry.config for entry in found):
            if config.variants not in done and (key == "cases" or not covered):
                done.append(config.variants)
                example = ", ".join(f"{name} = 1024" for name in recipe.dimensions)
                hint = f"add {key} = [{{ {example} }}], or give every dimension with --set"
                missing = CannotRun(f"`{key}` has nothing for this configuration", hint=hint)
                refused.append(Trial(recipe, config, error=missing))
    return wanted, refused


def best_trial(
    selection: Selection, builder: Builder, wanted: ConfigCases, target: Target, seed: int
) -> Trial:
    """The one case of `wanted` with the nearest winner that can launch it, or else as it is."""
    recipe, (case,) = wanted.recipe, wanted.cases
    for plan in selection.options(recipe, wanted.config, case, target, seed):
        (build,) = builder.build([plan.config])
        if (trial := _trial(recipe, build, case, target, seed)).program:
            return trial
    return _trial(recipe, builder.build([wanted.config])[0], case, target, seed)


def _trial(recipe: Recipe, build: Build, case: Case, target: Target, seed: int) -> Trial:
    trial = Trial(recipe, build.config, case, build, error=build.error)
    return trial if build.error else trial.with_case(case, target, seed)


def _tuned(
    selection: Selection, wanted: ConfigCases, target: Target, seed: int
) -> list[ConfigCases]:
    """Each artifact that the lock adds, on the cases that it allows; and each split it sets."""
    recipe, default = wanted.recipe, wanted.config
    if any(value != recipe.params[name][0] for name, value in default.params.items()):
        return []
    configs = selection.tuned_configs(recipe, default.arch)
    pairs = [(c, case) for c in configs if c.variants == default.variants for case in wanted.cases]
    for case in wanted.cases if configs else ():
        plan = next(selection.options(recipe, default, case, target, seed), None)
        pairs += [(plan.config, case)] if plan and plan.config.knobs else []
    found: dict[str, tuple[Config, dict[str, Case]]] = {}
    for config, case in (pair for pair in pairs if pair[0].label != default.label):
        with contextlib.suppress(KbuildError):
            make_plan(config, case, target, seed)
            found.setdefault(config.label, (config, {}))[1][describe(case)] = case
    return [ConfigCases(recipe, config, list(cases.values())) for config, cases in found.values()]


def make_trials(
    selection: Selection, builder: Builder, remote: DeviceWorker, key: str, seed: int
) -> Iterator[Trial]:
    """A shape that is asked for runs as the lock has it. `cases` run on all that it may choose."""
    card, no_device = None, None
    try:
        card = remote.info().target
    except KbuildError as error:
        no_device = error
    listed, refused = list_cases(selection, card, key)
    yield from selection.share(refused)
    if key == "bench":
        listed = selection.share([replace(w, cases=[case]) for w in listed for case in w.cases])
    else:
        listed = selection.share(listed)
    if no_device:
        yield from (Trial(w.recipe, w.config, c, error=no_device) for w in listed for c in w.cases)
        return

    def target_of(wanted: ConfigCases) -> Target:
        return card or selection.target_for(wanted.config.arch)

    def is_shaped(recipe: Recipe) -> bool:
        is_set = recipe.dimensions and selection.settings.keys() >= set(recipe.dimensions)
        return bool(selection.winners(recipe) and (key == "bench" or is_set))

    pending = []
    for wanted in listed:
        added = _tuned(selection, wanted, target_of(wanted), seed) if key == "cases" else []
        pending += [wanted, *([] if is_shaped(wanted.recipe) else added)]
    shaped = [w for w in listed if is_shaped(w.recipe)]
    ahead = [c for w in shaped for c in selection.tuned_configs(w.recipe, w.config.arch)]
    ahead = [c for c in ahead if any(c.variants == w.config.variants for w in shaped)]
    builds = builder.build([*(wanted.config for wanted in pending), *ahead])
    for wanted, build in zip(pending, builds, strict=False):
        recipe, target = wanted.recipe, target_of(wanted)
        for case in wanted.cases:
            if is_shaped(recipe):
                yield best_trial(selection, builder, replace(wanted, cases=[case]), target, seed)
                continue
            trial = _trial(recipe, build, case, target, seed)
            if trial.program or build.error or any(wanted is each for each in listed):
                yield trial  # the lock passes over a winner that cannot launch a case
