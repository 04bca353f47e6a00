"""Read `[compute]`, and say what the tuner may choose for it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.base.record import record
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.schedule.compute.engine import FINISH_CHOICES, SPLIT_CHOICES, EngineSchedule
from kbuild.plan.schedule.compute.formulas import (
    CONSTANTS,
    Formulas,
    axes_of,
    read_formulas,
    value_uses,
)
from kbuild.plan.schedule.compute.lowering import Computation
from kbuild.plan.schedule.compute.reference import write_reference
from kbuild.plan.schedule.compute.rules import Choices
from kbuild.plan.schedule.compute.stages import Buffer
from kbuild.recipe.backward import forward_of
from kbuild.recipe.declarations import check_name
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Expr, Value, parse
from kbuild.recipe.expr.syntax import ANY_CALL
from kbuild.recipe.keys import EXPRESSION, by_name
from kbuild.recipe.model import Arg, Recipe, Word
from kbuild.recipe.schedule import KeyFields
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.signature import GRADIENT

_KNOBS: dict[str, tuple[Value, ...]] = {
    "lanes": ("auto", *(2**bits for bits in range(2, 11))),
    "split": SPLIT_CHOICES,
    "threads": ("auto", 64, 128, 256, 512),
    "finish": FINISH_CHOICES,
}


@record
class Compute(EngineSchedule):
    key = "compute"
    schema = by_name(EXPRESSION) | {"description": "Formulas, in place of source and launch"}
    derives_backward = True

    formulas: Mapping[str, Expr]
    keys: Mapping[str, Location]
    where: Location

    @classmethod
    def read(cls, node: Node, args: Sequence[Arg], top_keys: Collection[str]) -> Compute:
        node.expect(dict)
        buffers = {arg.name for arg in args}
        formulas, keys = {}, {}
        for key, child in node.items():
            is_used = any(
                key in str(other.value) for _, other in node.items() if other is not child
            )
            is_formula = isinstance(child.value, str) and (is_used or key in buffers)
            if not is_formula and (hint := child.misplaced(top_keys)):
                raise RecipeError(f"`{key}` ended up inside [compute]", child.key_where, hint)
            keys[check_name(key, child.key_where)] = child.key_where
            if isinstance(child.value, int | float):
                formulas[key] = parse(str(child.value).lower(), child.where, verbatim=False)
            else:
                formulas[key] = parse(child.text(), child.where, ANY_CALL)
        return cls(formulas, keys, node.key_where)

    def key_fields(self) -> KeyFields:
        return KeyFields(formulas=self.formulas)

    def dtypes(self) -> Iterable[Word]:
        calls = (node for each in self.formulas.values() for node in ast.walk(each.tree))
        names = {
            n.func.id for n in calls if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)
        }
        return [Word(name, self.where) for name in sorted(names & DTYPES.keys())]

    def check_names(self, recipe: Recipe, known: Collection[str]) -> None:
        inputs = [name for name, arg in recipe.buffers.items() if arg.is_input]
        visible = {*known, *inputs, *CONSTANTS}
        if recipe.scratch:
            hint = "remove it: a key that names no buffer is a temporary"
            raise RecipeError("[compute] makes its own scratch", recipe.scratch[0].where, hint)
        for key, formula in self.formulas.items():
            for use in value_uses(formula):
                if use.id in visible:
                    continue
                if use.id in self.formulas or use.id in recipe.buffers:
                    hint = "a formula sees the inputs, and the keys above it"
                    raise formula.error(use, f"`{use.id}` has no value yet", hint)
                raise formula.error(use, f"unknown name `{use.id}`", suggest(use.id, visible))
            if key in known or (key in inputs and not recipe.buffers[key].is_output):
                what = "an input" if key in inputs else "the name of another value"
                hint = "mark it `inout` to store there" if key in inputs else "choose another name"
                raise RecipeError(f"`{key}` is {what}", self.keys[key], hint)
            visible.add(key)
        outputs = [arg for arg in recipe.args if arg.is_output]
        for arg in outputs:
            if arg.name not in self.formulas:
                hint = suggest(arg.name, self.formulas) or f'add {arg.name} = "..." to [compute]'
                raise RecipeError(f"nothing writes `{arg.name}`", arg.where, hint)
        if not outputs:
            raise RecipeError("[compute] has no output", self.where, "mark a buffer `out`")

    @property
    def knobs(self) -> dict[str, tuple[Value, ...]]:
        return {f"compute.{name}": values for name, values in _KNOBS.items()}

    def choices(self, constants: Scope, knobs: Mapping[str, str]) -> Choices:
        names = {"split": "splits", "lanes": "lanes", "threads": "threads"}
        lets = {let: knobs[knob] for knob, let in names.items() if knob in knobs}
        return Choices(lets, {}, knobs.get("finish", "auto"))

    def graph_of(self, constants: Scope) -> Formulas:
        return read_formulas(self.formulas, constants)

    def computation(self, constants: Scope) -> Computation:
        buffers = {
            arg.name: Buffer(axes_of(arg), constants.dtype(arg), arg.is_optional)
            for arg in constants.recipe.args
            if arg.shape is not None
        }
        return Computation(self.graph_of(constants), buffers)

    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        """The formulas are the reference of each output that has no other."""
        lowering = self.lowering(constants, knobs)
        recipe, formulas = lowering.recipe(), lowering.computation.formulas
        outputs = [name for name in formulas.stores if name not in recipe.reference]
        if outputs and forward_of(recipe, SCHEDULES):
            # `verify` differentiates the forward's reference, which is a stronger check.
            outputs = [name for name in outputs if not name.startswith(GRADIENT)]
        if not outputs:
            return recipe
        text, lets = write_reference(formulas, outputs, constants)
        planned = {name: parse(value, self.where, verbatim=False) for name, value in lets.items()}
        reference = dict.fromkeys(outputs, Word(text, self.where))
        return replace(
            recipe, lets={**recipe.lets, **planned}, reference={**recipe.reference, **reference}
        )

    def derive_backward(self, recipe: Recipe) -> Recipe:
        from kbuild.plan.schedule.compute.backward import derive

        return derive(self, recipe)
