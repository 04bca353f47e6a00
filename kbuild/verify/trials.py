"""From a selection to the programs to run: one for each configuration and case."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kbuild.build import Build, Builder
from kbuild.config import Config
from kbuild.device.program import Program, bind
from kbuild.device.remote import Remote
from kbuild.errors import CannotRun, CheckFailed, KbuildError, display_path
from kbuild.plan import make_plan
from kbuild.recipe.cases import select_cases, show
from kbuild.recipe.model import Case, Recipe
from kbuild.selection import Selection
from kbuild.target import Target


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


def make_trials(
    selection: Selection,
    builder: Builder,
    remote: Remote,
    key: str,
    seed: int,
) -> Iterator[Trial]:
    """The trials for each recipe's `key`, which is "cases" or "bench"."""
    card, no_device = None, None
    try:
        card = remote.info().target
    except KbuildError as error:
        no_device = error
    pending: list[tuple[Recipe, Config, list[Case]]] = []
    for recipe in selection.recipes:
        listed = recipe.cases if key == "cases" else recipe.bench
        try:
            arches = (
                [selection.arch_to_run(recipe, card)] if card else selection.arches_to_build(recipe)
            )
            found = [
                (
                    recipe,
                    config,
                    select_cases(
                        recipe, listed, selection.settings, config.choices, selection.all_params
                    ),
                )
                for config in selection.configs(recipe, arches, listed)
            ]
        except KbuildError as error:
            yield Trial(recipe, error=error)
            continue
        # `bench` may leave variants out, but a variant that no case verifies must be reported.
        covered = [entry for entry in found if entry[2]]
        done = [entry[1].variants for entry in covered]
        pending += covered
        for _, config, _ in found:
            if config.variants not in done and (key == "cases" or not covered):
                done.append(config.variants)
                example = ", ".join(f"{name} = 1024" for name in recipe.dimensions)
                hint = f"add {key} = [{{ {example} }}], or give every dimension with --set"
                yield Trial(
                    recipe,
                    config,
                    error=CannotRun(f"`{key}` has nothing for this configuration", hint=hint),
                )

    if no_device:
        yield from (
            Trial(recipe, config, case, error=no_device)
            for recipe, config, cases in pending
            for case in cases
        )
        return
    builds = builder.build([config for _, config, _ in pending])
    for (recipe, config, cases), build in zip(pending, builds, strict=True):
        trial = Trial(recipe, config, build=build, error=build.error)
        target = card or selection.target_for(config.arch)
        for case in cases:
            yield replace(trial, case=case) if build.error else trial.with_case(case, target, seed)
