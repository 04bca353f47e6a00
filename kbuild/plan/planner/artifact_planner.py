"""The planner's steps that need the compiled kernels: the parameters' bytes, and resources."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kbuild.base.terms import Formula, all_of, negate
from kbuild.plan.artifact import Artifact, CompiledKernel, Parameter
from kbuild.plan.config import Config
from kbuild.plan.planner.formulas import (
    BufferFormula,
    LaunchFormula,
    StructFormula,
    TensorMapFormula,
    any_card,
)
from kbuild.plan.planner.recipe_planner import recipe_planner
from kbuild.plan.planner.resources import check_resources
from kbuild.recipe.expr import Expr
from kbuild.runtime.dtypes import DType
from kbuild.runtime.work import ALIGNMENT, TENSOR_MAP_BYTES, KernelFunction, ParameterLayout, Patch


class Field(NamedTuple):
    """A number in a parameter, which the plan fixes."""

    offset: int
    dtype: DType
    value: Formula


class ParameterFormula(NamedTuple):
    layout: ParameterLayout
    fields: tuple[Field, ...]


class KernelLaunchFormula(NamedTuple):
    launch: LaunchFormula
    function: KernelFunction
    parameters: tuple[ParameterFormula | TensorMapFormula, ...]

    @property
    def cluster(self) -> tuple[Formula, Formula, Formula]:
        return self.function.cluster_dims or self.launch.cluster


class SymbolFormula(NamedTuple):
    symbol: str
    buffer: str  # the buffer that is copied there; empty if `value` is written instead
    value: ParameterFormula


class ArtifactPlanner:
    """Its steps follow those of the recipe's planner: `argument_steps`, then `resource_steps`."""

    def __init__(self, config: Config, artifact: Artifact) -> None:
        self.config = config
        self.recipe_planner = recipe_planner(config)
        self._artifact = artifact
        kernels = dict(zip(config.kernels, artifact.kernels, strict=True))
        launches = self.recipe_planner.launches

        self._writer = self.recipe_planner.writer.continued()
        self.launches = [self._launch(launch, kernels[launch.kernel]) for launch in launches]
        self.symbols = [self._symbol(*each) for each in self.recipe_planner.symbols.items()]
        self.argument_steps = self._writer.steps

        self._writer = self._writer.continued()
        card = any_card()
        for launch in launches:
            with self._writer.when(launch.is_on):
                check_resources(self._writer, config, kernels[launch.kernel], launch, card)
        self.resource_steps = self._writer.steps

    def buffers_cleared_as(self, clear: str) -> tuple[str, ...]:
        """Return the names of the buffers that are declared "zero", or those declared "clean"."""
        buffers = self.config.recipe.buffers
        return tuple(name for name, arg in buffers.items() if arg.clear == clear)

    def _launch(self, launch: LaunchFormula, kernel: CompiledKernel) -> KernelLaunchFormula:
        parameters: list[ParameterFormula | TensorMapFormula] = []
        layouts = []
        with self._writer.when(launch.is_on):
            for position, value in enumerate(launch.args):
                if isinstance(value, TensorMapFormula):
                    parameters.append(value)
                    layouts.append(ParameterLayout(TENSOR_MAP_BYTES))
                    continue
                expr = launch.spec.call.args[position]
                owner = self.config.owner(launch.kernel, position)
                packed = self._pack(value, expr, kernel.parameters[position], owner, kernel.name)
                parameters.append(packed)
                layouts.append(packed.layout)
        return KernelLaunchFormula(launch, kernel.function(tuple(layouts)), tuple(parameters))

    def _symbol(self, name: str, value: Formula) -> SymbolFormula:
        variable = self._artifact.layout(name)
        expr = self.config.recipe.symbols[name]
        if not isinstance(value, BufferFormula) or variable.type.is_pointer:
            packed = self._pack(value, expr, variable.type, name, name)
            return SymbolFormula(variable.symbol, "", packed)
        self._writer.check(
            value.nbytes <= variable.type.size,
            "`{buffer}` is {dtype}{shape}, and `{variable}` holds only {size} bytes",
            expr.where,
            "rule this size out in `require`",
            buffer=value.arg.name,
            dtype=value.dtype,
            shape=list(value.shape),
            variable=name,
            size=variable.type.size,
        )
        message = "`{buffer}` is copied to `{variable}`, so it must be contiguous"
        self._writer.check(
            negate(value.is_strided), message, expr.where, buffer=value.arg.name, variable=name
        )
        nothing = ParameterFormula(ParameterLayout(0), ())
        return SymbolFormula(variable.symbol, value.arg.name, nothing)

    def _pack(
        self, value: Formula, expr: Expr, parameter: Parameter, owner: str, user: str
    ) -> ParameterFormula:
        """Lay out a parameter or a variable. `user` is the kernel or variable, for messages."""
        parts: list[Field | Patch | None] = []
        if isinstance(value, StructFormula):
            for name, member_expr in self.config.recipe.structs[value.name].items():
                member = self._artifact.layout(owner, name)
                part = self._part(
                    member.offset, value.members[name], member_expr, member.type, user
                )
                parts.append(part)
        else:
            parts.append(self._part(0, value, expr, parameter, user))
        patches = tuple(part for part in parts if isinstance(part, Patch))
        fields = tuple(part for part in parts if isinstance(part, Field))
        return ParameterFormula(ParameterLayout(parameter.size, patches), fields)

    def _part(
        self, offset: int, value: Formula, expr: Expr, parameter: Parameter, user: str
    ) -> Field | Patch | None:
        """Return what fills one pointer or number. A null pointer needs nothing."""
        recipe = self.config.recipe
        if isinstance(value, BufferFormula):
            if parameter.alignment > value.dtype.size:
                self._writer.check(
                    value.alignment >= min(parameter.alignment, ALIGNMENT),
                    "`{buffer}` is only aligned to {alignment} bytes, and `{user}` takes it as"
                    " {parameter}, which needs {needed}",
                    expr.where,
                    buffer=value.arg.name,
                    alignment=value.alignment,
                    user=user,
                    parameter=parameter,
                    needed=parameter.alignment,
                )
            return Patch(offset, value.arg.name)
        dtype = parameter.dtype
        if parameter.is_pointer or dtype is None:
            return None
        if expr.text in recipe.scalars and expr.text not in recipe.dimensions:
            return Patch(offset, expr.text)  # so that one plan serves all the scalar's values
        if dtype.kind != "float":
            self._writer.check(
                _is_in_range(value, dtype),
                "`{expr}` is {value}, which does not fit {parameter} of `{user}`",
                expr.where,
                "make that parameter a `long long`, or rule this size out in `require`",
                expr=expr.text,
                value=value,
                parameter=parameter,
                user=user,
            )
        return Field(offset, dtype, value)


def _is_in_range(value: Formula, dtype: DType) -> Formula:
    """Expressions have 64-bit signed integers, so a limit at or beyond theirs needs no test."""
    least, most = dtype.limits
    return all_of(least <= -(2**63) or value >= least, most >= 2**63 - 1 or value <= most)


@functools.lru_cache(maxsize=128)
def artifact_planner(config: Config, artifact: Artifact) -> ArtifactPlanner:
    return ArtifactPlanner(config, artifact)
