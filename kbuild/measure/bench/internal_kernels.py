"""The kernels that kbuild itself measures with. Neither --compiler nor a project's flags apply."""

from __future__ import annotations

from dataclasses import replace

from kbuild.base import shipped
from kbuild.build.builder import Builder, PendingBuild
from kbuild.build.pool import CompilePool
from kbuild.device.program import Program, bind
from kbuild.hardware.target import Arch, Target
from kbuild.measure.bench.timing import L2_MULTIPLE
from kbuild.plan.config import Config, configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.expr import Value
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

# Each is a recipe's path among the shipped ones.
READ = "ceilings/read"
COPY = "ceilings/copy"
ARITHMETIC = "ceilings/arithmetic"
FINGERPRINT = "internal/fingerprint"  # hashes a buffer


class InternalKernels:
    """Builds them for one card, in the caches of `project`."""

    def __init__(self, builder: Builder, project: Project, target: Target) -> None:
        self._builder = replace(builder, compiler=None)
        self._project = Project().with_caches_of(project)
        self._target = target

    def config(self, name: str, **choices: Value) -> Config:
        recipe = load_recipe(shipped.RECIPES / f"{name}.toml", self._project, SCHEDULES)
        arch = self._target.arch
        return configure(recipe, choices, Arch(90, "a") if arch.number == 90 else arch)

    def warm(self, pool: CompilePool, compiles: int) -> None:
        """Start the processes that this many compiles will need."""
        self._builder.warm(self.config(FINGERPRINT), pool, compiles)

    def start(self, name: str, pool: CompilePool) -> PendingBuild:
        """Start a compile, so that `program` later finds it in the cache."""
        return self._builder.start(self.config(name), pool)

    def program(self, name: str, **case: Value) -> Program:
        config = self.config(name, **case)
        return bind(make_plan(config, case, self._target), self._builder.build_one(config))

    def l2_flush(self) -> Program:
        """Return a kernel that reads enough memory to replace all of the L2 cache."""
        return self.program(READ, n=L2_MULTIPLE * self._target.l2_bytes // 4)
