"""The planner's steps that need the compiled kernels: the parameters' bytes, and resources."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.base.terms import Formula, all_of, is_known, negate, product, select
from kbuild.plan.artifact import Artifact, CompiledKernel, Parameter, member_owner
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
from kbuild.runtime.rounding import round_up
from kbuild.runtime.tables import WORD_BYTES
from kbuild.runtime.work import (
    ALIGNMENT,
    POINTER_BYTES,
    TENSOR_MAP_BYTES,
    KernelFunction,
    ParameterLayout,
    Patch,
)


class Field(NamedTuple):
    """A number in a parameter, which the plan fixes."""

    offset: int
    dtype: DType
    value: Formula


class MapField(NamedTuple):
    """A tensor map in a struct, an array or a variable."""

    offset: int
    view: TensorMapFormula


Part = Field | MapField | Patch


class ParameterFormula(NamedTuple):
    layout: ParameterLayout
    fields: tuple[Field, ...] = ()
    maps: tuple[MapField, ...] = ()

    @classmethod
    def of(cls, size: int, parts: Sequence[Part]) -> ParameterFormula:
        return cls(
            ParameterLayout(size, tuple(part for part in parts if isinstance(part, Patch))),
            tuple(part for part in parts if isinstance(part, Field)),
            tuple(part for part in parts if isinstance(part, MapField)),
        )


class TableFormula(NamedTuple):
    """An array, a struct or a tensor map that a kernel takes by pointer. See `Table`."""

    name: str
    is_on: Formula  # if not, the rest has no value, and the table has no bytes
    nbytes: Formula
    value: ParameterFormula
    slices_of: str = ""
    step: Formula = 0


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


class _Destination(NamedTuple):
    """A parameter, a variable, a struct's member or an array's item, and what it is given."""

    expr: Expr
    type: Parameter
    owner: str  # under which the artifact has its members' layouts, if it holds a struct
    user: str  # the kernel or the variable, for messages


class ArtifactPlanner:
    """Its steps follow those of the recipe's planner: `argument_steps`, then `resource_steps`."""

    def __init__(self, config: Config, artifact: Artifact) -> None:
        self.config = config
        self.recipe_planner = recipe_planner(config)
        self._artifact = artifact
        kernels = dict(zip(config.kernels, artifact.kernels, strict=True))
        launches = self.recipe_planner.launches

        self._writer = self.recipe_planner.writer.continued()
        self.tables: list[TableFormula] = []
        self._is_on: Formula = True  # whether a call uses what is being laid out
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
        self._is_on = launch.is_on
        with self._writer.when(launch.is_on):
            for position, value in enumerate(launch.args):
                parameter = kernel.parameters[position]
                if isinstance(value, TensorMapFormula) and not parameter.is_pointer:
                    parameters.append(value)
                    layouts.append(ParameterLayout(TENSOR_MAP_BYTES))
                    continue
                expr = launch.spec.call.args[position]
                owner = self.config.owner(launch.kernel, position)
                packed = self._pack(value, _Destination(expr, parameter, owner, kernel.name))
                parameters.append(packed)
                layouts.append(packed.layout)
        return KernelLaunchFormula(launch, kernel.function(tuple(layouts)), tuple(parameters))

    def _symbol(self, name: str, value: Formula) -> SymbolFormula:
        variable = self._artifact.layout(name)
        self._is_on = True
        expr = self.config.recipe.symbols[name]
        if not isinstance(value, BufferFormula) or variable.type.is_pointer:
            packed = self._pack(value, _Destination(expr, variable.type, name, name))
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
        nothing = ParameterFormula(ParameterLayout(0))
        return SymbolFormula(variable.symbol, value.arg.name, nothing)

    def _pack(self, value: Formula, to: _Destination) -> ParameterFormula:
        """Lay out a parameter or a variable."""
        return ParameterFormula.of(to.type.size, self._parts(0, value, to))

    def _parts(self, offset: int, value: Formula, to: _Destination) -> list[Part]:
        if isinstance(value, TensorMapFormula | StructFormula) and to.type.is_pointer:
            return [Patch(offset, self._table(value, to))]
        if isinstance(value, TensorMapFormula):
            return [MapField(offset, value)]
        if isinstance(value, StructFormula) and value.name in self.config.recipe.structs:
            return self._members(offset, value, to)
        if isinstance(value, StructFormula):
            return self._items(offset, value, to)[0]
        part = self._part(offset, value, to)
        return [part] if part else []

    def _members(self, offset: int, struct: StructFormula, to: _Destination) -> list[Part]:
        parts: list[Part] = []
        for name, expr in self.config.recipe.structs[struct.name].items():
            member = self._artifact.layout(to.owner, name)
            inner = _Destination(expr, member.type, member_owner(to.owner, name), to.user)
            parts += self._parts(offset + member.offset, struct.members[name], inner)
        return parts

    def _items(self, offset: int, array: StructFormula, to: _Destination) -> tuple[list[Part], int]:
        """Lay out an array's items, one after another. Return their parts, and their size."""
        recipe = self.config.recipe
        exprs = recipe.arrays[array.name].items
        item = to.type.item(exprs[0].text in recipe.tensor_maps, self._artifact.item_size(to.owner))
        parts: list[Part] = []
        for index, (expr, value) in enumerate(zip(exprs, array.members.values(), strict=True)):
            inner = to._replace(expr=expr, type=item)
            parts += self._parts(offset + index * item.size, value, inner)
        return parts, len(exprs) * item.size

    def _table(self, value: TensorMapFormula | StructFormula, to: _Destination) -> str:
        """Add a table that holds `value`, and return its name. Each use has a table of its own."""
        if is_known(self._is_on) and not self._is_on:
            return value.name  # Its launch is never made.
        uses = sum(table.name.partition("#")[0] == value.name for table in self.tables)
        name = f"{value.name}#{uses + 1}" if uses else value.name
        parts: list[Part]
        if isinstance(value, TensorMapFormula):
            parts, size = [MapField(0, value)], TENSOR_MAP_BYTES
        elif value.name in self.config.recipe.structs:
            parts, size = self._members(0, value, to), self._artifact.item_size(to.owner)
        elif self.config.recipe.arrays[value.name].is_slices:
            (buffer,) = value.members.values()
            self.tables.append(self._slices(name, buffer))
            return name
        else:
            parts, size = self._items(0, value, to)
        content = ParameterFormula.of(round_up(size, WORD_BYTES), parts)
        nbytes = select(self._is_on, size, 0)
        self.tables.append(TableFormula(name, self._is_on, nbytes, content))
        return name

    def _slices(self, name: str, buffer: BufferFormula) -> TableFormula:
        """The pointers into a buffer that is not given are all null."""
        stride = buffer.strides[0] if buffer.strides else product(*buffer.shape[1:])
        where = buffer.arg.where
        step = self._writer.store(select(buffer.is_given, stride * buffer.dtype.size, 0), where)
        size = self._writer.store(buffer.shape[0] * POINTER_BYTES, where)
        nbytes = select(self._is_on, size, 0)
        nothing = ParameterFormula(ParameterLayout(0))
        return TableFormula(name, self._is_on, nbytes, nothing, buffer.arg.name, step)

    def _part(self, offset: int, value: Formula, to: _Destination) -> Field | Patch | None:
        """Return what fills one pointer or number. A null pointer needs nothing."""
        recipe = self.config.recipe
        expr, parameter, user = to.expr, to.type, to.user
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
        if parameter.is_pointer:
            return None
        # A type that kbuild does not know has been given a scalar of its size.
        dtype = parameter.dtype or self.config.dtype(recipe.scalars[expr.text])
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
