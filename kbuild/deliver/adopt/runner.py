"""Build drafts, and bind them to the numbers of a case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kbuild.build.builder import Builder
from kbuild.build.results import Build, CompiledConfig
from kbuild.deliver.adopt.compiled_types import correct_types
from kbuild.deliver.adopt.draft import Draft, Numbers
from kbuild.deliver.adopt.recipe_text import recipe_text
from kbuild.deliver.adopt.terms import parsed
from kbuild.device.program import Program, bind
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import DEFAULT_ARCH, default_target
from kbuild.plan.config import Config, configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.expr import Value
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project, Recipe

_MOST_BLOCKS = 132  # of a grid that depends only on the number of SMs, while it is measured


class DraftRunner:
    """`build` comes first. Its artifact then serves each draft that differs only in its sizes."""

    built: CompiledConfig

    def __init__(
        self, project: Project, builder: Builder, worker: DeviceWorker, folder: Path
    ) -> None:
        self.builder = builder
        self.worker = worker
        self.folder = folder  # a temporary one, for the recipes
        self.measured = 0  # programs, since the last build
        self.instructions = 0  # that those have executed
        self._project = project
        self._arch = (project.arch or (DEFAULT_ARCH,))[0]
        self._configs: dict[str, Config] = {}
        self._failures: dict[str, Build] = {}  # by their cache keys

    def load(self, draft: Draft) -> Recipe:
        path = self.folder / "draft.toml"
        path.write_text(recipe_text(draft, self.folder), errors="replace")
        return load_recipe(path, self._project, SCHEDULES)

    def config(self, draft: Draft, choices: Mapping[str, Value] | None = None) -> Config:
        draft = replace(draft, cases=[], bench=[], notes=[])
        text = recipe_text(draft, self.folder)
        if text not in self._configs:
            self._configs[text] = configure(self.load(draft), {}, draft.arch or self._arch)
        config = self._configs[text]
        return configure(config.recipe, dict(choices), config.arch) if choices else config

    def build(self, draft: Draft) -> None:
        """Compile a draft, and give its arguments the types that the compiler reports."""
        build = self._compile(draft)
        if build.built and correct_types(draft, build.built.artifact):
            build = self._compile(draft)
        self.built = build.need()
        self.measured = self.instructions = 0

    @property
    def failed_builds(self) -> int:
        return len(self._failures)

    def _compile(self, draft: Draft) -> Build:
        """The cache keeps no failures, and a kernel's drafts mostly fail in the same ways."""
        config = self.config(draft)
        _, key = self.builder.job_for(config)
        if key in self._failures:
            return self._failures[key]
        (build,) = self.builder.build([config])
        if not build.built:
            self._failures[key] = build
        return build

    def bind(self, config: Config, built: CompiledConfig, case: Numbers) -> Program:
        return bind(make_plan(config, case, default_target(config.arch)), built)

    def program(self, draft: Draft, numbers: Numbers) -> Program:
        case = {name: numbers[name] for name in draft.inputs}
        return self.bind(self.config(draft), self.built, case)

    def program_to_measure(self, draft: Draft, numbers: Numbers) -> Program:
        """Return a program in which the buffers' sizes do not matter."""
        self.measured += 1
        arguments = [
            replace(each, sizes=[str(each.lanes)], guess="")
            if each.place and not each.descriptor
            else each
            for each in draft.arguments
        ]
        launch = {**draft.launch, "grid": list(map(_with_fewer_blocks, draft.launch["grid"]))}
        return self.program(replace(draft, arguments=arguments, data={}, launch=launch), numbers)


def _with_fewer_blocks(size: str) -> str:
    """A kernel whose grid only fills the GPU loops over its work, so fewer blocks touch as much."""
    return f"min({size}, {_MOST_BLOCKS})" if parsed(size).names == {"target.sms"} else size
