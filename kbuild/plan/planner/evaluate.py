"""Evaluate the planner for one case: `make_plan` needs the recipe, and `make_work` the artifact."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

from kbuild.base.errors import RecipeError, UsageError
from kbuild.base.terms import Formula
from kbuild.hardware.target import TARGET_NAMES, Target
from kbuild.plan.artifact import Artifact
from kbuild.plan.config import Config
from kbuild.plan.plan import Buffer, KernelArgument, Plan, PlannedLaunch, Struct
from kbuild.plan.planner.artifact_planner import ParameterFormula, TableFormula, artifact_planner
from kbuild.plan.planner.formulas import (
    CARD_KINDS,
    BufferFormula,
    LaunchFormula,
    StructFormula,
    TensorMapFormula,
    card_variables,
)
from kbuild.plan.planner.recipe_planner import does_not_fit, recipe_planner
from kbuild.plan.planner.steps import Step, run, value_of
from kbuild.plan.planner.writer import is_temporary
from kbuild.recipe.cases import data_of
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Case, Data, Recipe
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DType
from kbuild.runtime.strides import DENSE, passed_stride_name
from kbuild.runtime.work import (
    ALIGNMENT,
    Argument,
    BytesWithMaps,
    Launch,
    SymbolWrite,
    Table,
    TensorMap,
    Work,
    pack_fields,
)

_NOT_FOR_RECIPES = CARD_KINDS.keys() - TARGET_NAMES


class _Variables:
    """The values of the planner's variables for one case, and so of its formulas."""

    def __init__(self, config: Config, values: dict[str, Value], steps: Sequence[Step]) -> None:
        self._where = config.recipe.where
        self.values = values
        run(steps, values)

    def of(self, formula: Formula) -> Formula:
        return value_of(formula, self.values, self._where)

    def integers(self, formulas: Sequence[Formula]) -> Formula:
        return tuple(int(self.of(formula)) for formula in formulas)

    def launch_config(self, launch: LaunchFormula) -> dict[str, Formula]:
        return {
            "grid": self.integers(launch.grid),
            "block": self.integers(launch.block),
            "cluster": self.integers(launch.cluster),
            "smem": int(self.of(launch.smem)),
            "carveout": None if launch.carveout is None else int(self.of(launch.carveout)),
            "overlap": int(self.of(launch.overlap)),
            "cooperative": bool(self.of(launch.cooperative)),
        }

    def tensor_map(self, view: TensorMapFormula) -> TensorMap | None:
        if not self.of(view.is_on):
            return None
        shape, box = self.integers(view.shape), self.integers(view.box)
        buffer = view.buffer
        swizzle = int(self.of(view.swizzle))
        strides = self.strides(view)
        return TensorMap(view.name, buffer.arg.name, buffer.dtype, shape, box, swizzle, strides)

    def strides(self, view: BufferFormula | TensorMapFormula) -> Formula:
        """Return the strides, or None if they are dense."""
        if view.strides and self.of(view.is_strided):
            return self.integers(view.strides)
        return None

    def packed(self, parameter: ParameterFormula) -> bytes | BytesWithMaps:
        fields = [(field.offset, field.dtype, self.of(field.value)) for field in parameter.fields]
        data = pack_fields(parameter.layout.size, fields) if fields else b""
        maps = tuple((offset, self.tensor_map(view)) for offset, view in parameter.maps)
        return BytesWithMaps(data, maps) if maps else data

    def table(self, table: TableFormula) -> Table:
        layout = table.value.layout
        if not self.of(table.is_on):
            return Table(table.name, layout, b"")
        step = int(self.of(table.step))
        return Table(table.name, layout, self.packed(table.value), table.slices_of, step)


def _offset_bytes(config: Config, case: Case) -> dict[str, int]:
    """Return how far the case moves each buffer off its alignment."""
    data = data_of(config.recipe, case)
    return {
        name: data[name].offset * config.dtype(arg).size if name in data else 0
        for name, arg in config.recipe.buffers.items()
    }


def input_values(config: Config, case: Case, target: Target, seed: int = 0) -> dict[str, Value]:
    """Return the values that planning starts from: the constants, the case's and the card's."""
    recipe = config.recipe
    numbers = _numbers(config, case, seed)
    inputs = {**config.constants, **numbers, **_layouts(recipe, case), **card_variables(target)}
    offsets = _offset_bytes(config, case)
    for arg in recipe.args:
        if arg.shape is not None:
            inputs[f"{arg.name}.alignment"] = math.gcd(ALIGNMENT, offsets[arg.name])
    return inputs


def make_plan(config: Config, case: Case, target: Target, seed: int = 0) -> Plan:
    """Plan one case, or raise the refusal of the first check that it fails."""
    recipe = config.recipe
    planner = recipe_planner(config)
    inputs = input_values(config, case, target, seed)
    numbers = {name: inputs[name] for name in recipe.number_names}
    data = data_of(recipe, case)
    offsets = _offset_bytes(config, case)
    variables = _Variables(config, inputs, planner.writer.steps)

    buffers = {
        name: Buffer(
            buffer.dtype,
            variables.integers(buffer.shape),
            offsets[name],
            buffer.arg,
            data.get(name),
            strides=variables.strides(buffer),
        )
        for name, buffer in planner.buffers.items()
        if variables.of(buffer.is_given)
    }

    def argument(formula: Formula) -> Formula:
        if isinstance(formula, BufferFormula):
            return buffers.get(formula.arg.name)
        if isinstance(formula, StructFormula):
            return Struct(formula.name, {n: argument(m) for n, m in formula.members.items()})
        if isinstance(formula, TensorMapFormula):
            return variables.tensor_map(formula)
        return variables.of(formula)

    launches = tuple(
        PlannedLaunch(
            **variables.launch_config(launch),
            kernel=launch.kernel,
            spec=launch.spec,
            args=tuple(map(argument, launch.args)),
        )
        for launch in planner.launches
        if variables.of(launch.is_on)
    )
    symbols: dict[str, KernelArgument] = {n: argument(f) for n, f in planner.symbols.items()}
    values: dict[str, Value] = {}
    temporaries: dict[str, Value] = {}
    for name, value in variables.values.items():
        is_internal = is_temporary(name) or name in _NOT_FOR_RECIPES
        (temporaries if is_internal else values)[name] = value
    scope = config.scope(values)
    of_buffers = {*recipe.buffers, *recipe.layout_names}
    return Plan(
        config=config,
        target=target,
        case={**numbers, **{name: v for name, v in case.items() if name in of_buffers}},
        seed=seed,
        values=values,
        temporaries=temporaries,
        buffers=buffers,
        launches=launches,
        symbols=symbols,
        notes=tuple(scope.fill(note.message) for note in recipe.notes if scope.value(note.test)),
        flops=_flops(scope),
    )


def _layouts(recipe: Recipe, case: Case) -> dict[str, Value]:
    """Return the strides that a case passes, and which optional buffers it gives."""
    inputs: dict[str, Value] = {}
    for arg in recipe.args:
        is_given = bool(case.get(arg.given_name, True))
        if arg.is_optional:
            inputs[arg.given_name] = is_given
        for axis, name in enumerate(arg.stride_names):
            stride = case.get(name, DENSE)
            assert isinstance(stride, int)
            if axis in recipe.strided_axes.get(arg.name, ()):
                inputs[passed_stride_name(arg.name, axis)] = stride if is_given else DENSE
            elif name in case:
                hint = "pass it to the kernel, or leave it out of the case"
                raise RecipeError(f"the recipe does not read `{name}`", arg.where, hint)
    return inputs


def _numbers(config: Config, case: Case, seed: int) -> dict[str, Value]:
    """Return each dimension and scalar of the case.

    A scalar that it leaves out has its default. A float with no default is drawn.
    """
    recipe = config.recipe
    numbers: dict[str, Value] = {}
    for name in recipe.number_names:
        scalar = recipe.scalars.get(name)
        dtype = config.dtype(scalar) if scalar else None
        value = case.get(name, scalar.default if scalar else None)
        if value is None and dtype and dtype.kind == "float":
            value = _draw_float(dtype, random.Random(f"{seed} {name}"))
        if value is None or isinstance(value, Data):
            hint = f"bind it in `cases` and `bench`, or pass --set {name}=VALUE"
            where = scalar.where if scalar else recipe.where
            raise UsageError(f"`{name}` has no value", where, hint)
        if dtype and dtype.kind == "float":
            value = float(value)
        elif scalar and dtype:
            least, most = dtype.limits
            if not isinstance(value, int) or not least <= value <= most:
                raise does_not_fit(scalar, dtype, value).error({})
        numbers[name] = value
    return numbers


def _draw_float(dtype: DType, draw: random.Random) -> float:
    """Return a number between 0.5 and 2 that is exact in `dtype`, and is never 1."""
    if dtype.precision < 8:
        return draw.choice([0.625, 0.75, 0.875, 1.25, 1.5, 1.75])
    return draw.randrange(65, 256, 2) / 128


def _flops(scope: Scope) -> float | None:
    expr = scope.recipe.flops
    if expr is None:
        return None
    if scope.kind(expr) == "str":
        raise RecipeError("`flops` must be a number", expr.where)
    return float(scope.value(expr))


def image_for(config: Config, artifact: Artifact, target: Target) -> bytes:
    """Return the cubin if the card runs it, and otherwise the PTX, for the driver to compile."""
    return artifact.cubin if config.arch.runs_on(target.arch) else artifact.ptx_bytes


def make_work(plan: Plan, artifact: Artifact, checks_resources: bool = True) -> Work:
    """Carry a plan on through the steps that need its artifact."""
    planner = artifact_planner(plan.config, artifact)
    steps = [*planner.argument_steps, *(planner.resource_steps if checks_resources else ())]
    variables = _Variables(plan.config, {**plan.values, **plan.temporaries}, steps)

    def argument(parameter: ParameterFormula | TensorMapFormula) -> Argument:
        if isinstance(parameter, TensorMapFormula):
            return variables.tensor_map(parameter) or b""
        return variables.packed(parameter)

    launches = []
    for each in planner.launches:
        if variables.of(each.launch.is_on):
            config = variables.launch_config(each.launch)
            config["cluster"] = variables.integers(each.cluster)
            arguments = tuple(map(argument, each.parameters))
            launches.append(Launch(**config, function=each.function, arguments=arguments))
    symbols = [
        SymbolWrite(each.symbol, each.buffer, each.value.layout, variables.packed(each.value))
        for each in planner.symbols
    ]
    buffers = planner.recipe_planner.buffers
    nbytes = {name: buffer.nbytes for name, buffer in buffers.items()}
    nbytes.update({table.name: table.nbytes for table in planner.tables})
    return Work(
        image=image_for(plan.config, artifact, plan.target),
        shapes={name: variables.integers(each.callers_shape) for name, each in buffers.items()},
        nbytes={name: variables.of(size) for name, size in nbytes.items()},
        zeroed=planner.buffers_cleared_as("zero"),
        clean=planner.buffers_cleared_as("clean"),
        symbols=symbols,
        launches=launches,
        tables=[variables.table(table) for table in planner.tables],
    )
