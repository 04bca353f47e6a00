"""The planner's steps that need only the recipe: requirements, lets, buffers and launches."""

from __future__ import annotations

import ast
import functools
from dataclasses import replace

from kbuild.base.terms import Formula, Term, call, is_known, select
from kbuild.plan.config import Config
from kbuild.plan.planner.formulas import CARD_KINDS, BufferFormula, StructFormula, any_card
from kbuild.plan.planner.launches import plan_launch
from kbuild.plan.planner.lets import RunTimeLets
from kbuild.plan.planner.steps import Refusal
from kbuild.plan.planner.strides import plan_strides
from kbuild.plan.planner.tensor_maps import plan_tensor_map
from kbuild.plan.planner.writer import StepWriter
from kbuild.recipe.expr import Expr, Kind
from kbuild.recipe.expr.syntax import comparison_links, free_names
from kbuild.recipe.model import Arg, Condition
from kbuild.recipe.scope import Unmet, unmet_message
from kbuild.runtime.arithmetic import byte_count
from kbuild.runtime.dtypes import DType
from kbuild.runtime.strides import passed_stride_name
from kbuild.runtime.work import ALIGNMENT


def input_kinds(config: Config) -> dict[str, Kind]:
    """Return the variables to which a call and its card give values."""
    recipe = config.recipe
    return {
        **dict.fromkeys(recipe.dimensions, "int"),
        **{name: config.dtype(arg).kind for name, arg in recipe.scalars.items()},
        **{f"{arg.name}.alignment": "int" for arg in recipe.args if arg.shape is not None},
        **{arg.given_name: "bool" for arg in recipe.args if arg.is_optional},
        **{
            passed_stride_name(name, axis): "int"
            for name, axes in recipe.strided_axes.items()
            for axis in axes
        },
        **CARD_KINDS,
    }


class RecipePlanner:
    """Its steps start from the `inputs`, and give a value to each variable in its formulas."""

    def __init__(self, config: Config) -> None:
        recipe = config.recipe
        self.config = config
        self.inputs = input_kinds(config)
        self.writer = StepWriter(config.constants, self.inputs, recipe.where)
        self._lets = RunTimeLets(recipe, self.writer)

        for name in recipe.dimensions:
            if name in recipe.scalars:
                self._check_dimension_fits(recipe.scalars[name])
        for condition in recipe.require:
            self._require(condition)
        self._lets.assign(self._lets.names)
        self.buffers = {name: self._buffer(arg) for name, arg in recipe.buffers.items()}
        card = any_card()
        self.launches = [
            plan_launch(self.writer, config, kernel, spec, card, self._argument)
            for kernel, spec in config.launches
        ]
        self.symbols = {name: self._argument(expr) for name, expr in recipe.symbols.items()}

    def _check_dimension_fits(self, scalar: Arg) -> None:
        dtype = self.config.dtype(scalar)
        value = Term.variable(scalar.name)
        if dtype.size < 8:  # a dimension is never negative, and has 64 bits
            self.writer.check_with(value <= dtype.limits[1], does_not_fit(scalar, dtype, value))

    def _require(self, condition: Condition) -> None:
        """Check each side of an `and` by itself, since the left may protect a let on the right."""
        test = condition.test
        for node in _conjuncts(test.tree):
            part = test if node is test.tree else replace(test, tree=node, names=free_names(node))
            self._lets.assign(part.names)
            holds = self.writer.value(part)
            if not (is_known(holds) and holds):
                self.writer.check_with(holds, self._unmet(condition))

    def _unmet(self, condition: Condition) -> Refusal:
        known = condition.test.names.difference(self._lets.unassigned)
        parts = unmet_message(condition, known, self.config.recipe.where)
        values = {
            f"field{position}": part if isinstance(part, str) else self._shown(part)
            for position, part in enumerate(parts)
            if part != ""
        }
        message = "".join(f"{{{field}}}" for field in values)
        return Refusal(message, condition.test.where, values, error_type=Unmet)

    def _shown(self, expr: Expr) -> Formula:
        """Return the value of `expr` as a recipe spells it."""
        self._lets.assign(expr.names)
        tree = expr.tree
        value = self.writer.lookup(tree.id) if isinstance(tree, ast.Name) else Term(tree)
        return select(value, "true", "false") if self.writer.kind(tree) == "bool" else value

    def _buffer(self, arg: Arg) -> BufferFormula:
        writer = self.writer
        dtype = self.config.dtype(arg)
        shape = tuple(writer.integer(size, f"a size of `{arg.name}`") for size in arg.shape or ())
        factors = (dtype.size, *shape)
        nbytes = byte_count(*factors) if is_known(*factors) else call("byte_count", *factors)
        nbytes = writer.store(nbytes)
        message = "`{name}` is {dtype}{shape}, over 2**63 bytes"
        writer.check(nbytes >= 0, message, arg.where, name=arg.name, dtype=dtype, shape=list(shape))
        alignment = ALIGNMENT if arg.role == "scratch" else Term.variable(f"{arg.name}.alignment")
        buffer = BufferFormula(arg, dtype, shape, nbytes, alignment)
        if arg.is_optional:
            is_given = Term.variable(arg.given_name)
            nbytes = writer.store(select(is_given, nbytes, 0))
            buffer = buffer._replace(nbytes=nbytes, is_given=is_given)
        if read := self.config.recipe.strided_axes.get(arg.name):
            strides, is_strided = plan_strides(writer, arg, shape, read)
            buffer = buffer._replace(strides=strides, is_strided=is_strided)
        return buffer

    def _argument(self, expr: Expr) -> Formula:
        """Plan what a kernel's parameter, a struct's member or a variable is given."""
        recipe = self.config.recipe
        if expr.text in self.buffers:
            return self.buffers[expr.text]
        if expr.text in recipe.structs or expr.text in recipe.arrays:
            array = recipe.arrays.get(expr.text)
            members = array.members if array else recipe.structs[expr.text]
            return StructFormula(expr.text, {n: self._argument(e) for n, e in members.items()})
        if spec := recipe.tensor_maps.get(expr.text):
            buffer = self.buffers[spec.buffer.text]
            return plan_tensor_map(self.writer, spec, buffer, self.config.arch)
        return self.writer.value(expr)


def _conjuncts(node: ast.expr) -> list[ast.expr]:
    """Split `a and b`, and a chain such as `a < b < c`, into the tests that must all hold."""
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [part for value in node.values for part in _conjuncts(value)]
    if isinstance(node, ast.Compare) and len(node.ops) > 1:
        links = comparison_links(node)
        return [ast.copy_location(ast.Compare(a, [op], [b]), node) for a, op, b in links]
    return [node]


def does_not_fit(scalar: Arg, dtype: DType, value: Formula) -> Refusal:
    least, most = dtype.limits
    return Refusal(
        "{name}={value} does not fit `{dtype}`",
        scalar.dtype.where,
        {"name": scalar.name, "value": value, "dtype": dtype},
        f"{dtype} holds whole numbers from {least} to {most}",
    )


@functools.lru_cache(maxsize=128)
def recipe_planner(config: Config) -> RecipePlanner:
    return RecipePlanner(config)
