"""A program is a plan together with its artifact: all that a device needs to run one case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kbuild.build.results import CompiledConfig
from kbuild.plan.artifact import CompiledKernel
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_work
from kbuild.runtime.work import Launch, Work


@dataclass(frozen=True)
class Program:
    plan: Plan
    built: CompiledConfig
    work: Work

    @property
    def launches(self) -> Sequence[Launch]:
        return self.work.launches

    def kernel_of(self, launch: Launch) -> CompiledKernel:
        kernels = self.built.artifact.kernels
        return next(kernel for kernel in kernels if kernel.symbol == launch.function.symbol)

    def scalar_bytes(self) -> dict[str, bytes]:
        """Return the bytes of each scalar argument, which a call patches into the work."""
        config = self.plan.config
        scalars = config.recipe.scalars.items()
        return {name: config.dtype(arg).encode(self.plan.values[name]) for name, arg in scalars}


def bind(plan: Plan, built: CompiledConfig) -> Program:
    """Raise unless each argument fits its parameter, and the card can make each launch."""
    return Program(plan, built, make_work(plan, built.artifact))
