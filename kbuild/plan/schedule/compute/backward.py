"""`backward = "auto"`: the recipe that gives the gradients of a recipe's formulas."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from kbuild.base.errors import RecipeError
from kbuild.base.record import record
from kbuild.hardware.target import DEFAULT_ARCH
from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.engine import constants_of
from kbuild.plan.schedule.compute.formulas import Formulas
from kbuild.plan.schedule.compute.gradients import Gradients, differentiate
from kbuild.plan.schedule.compute.printing import formula_texts
from kbuild.plan.schedule.compute.schedule import Compute
from kbuild.recipe.backward import GRADIENT_ROLES
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Arg, Recipe
from kbuild.recipe.names import find_dimensions
from kbuild.recipe.schedule import Rows
from kbuild.recipe.scope import Scope, Unmet
from kbuild.runtime.signature import GRADIENT


@record
class DerivedBackward(Compute):
    """The schedule of a derived backward. It holds the forward's formulas, to differentiate."""

    forward: Recipe

    @property
    def derived_from(self) -> Recipe:
        return self.forward

    def _gradients(self, values: Mapping[str, Value]) -> Gradients:
        scope = constants_of(self.forward, values)
        return differentiate(super().graph_of(scope), scope)

    def graph_of(self, constants: Scope) -> Formulas:
        formulas = self._gradients(constants.values).formulas
        buffers = constants.recipe.buffers
        formulas.stores = {n: value for n, value in formulas.stores.items() if n in buffers}
        return formulas

    def plan_fields(self, scope: Scope) -> Mapping[str, object]:
        recipe = scope.recipe
        missing = self._gradients(scope.values).missing
        formulas = formula_texts(self.graph_of(Scope(recipe, scope.values)))
        return {**super().plan_fields(scope), "formulas": formulas, "no_gradient": missing}

    def plan_tables(self, scope: Scope, size_text: Callable[[int], str]) -> Mapping[str, Rows]:
        formulas = formula_texts(self.graph_of(scope))
        tables: dict[str, Rows] = {
            "derived formulas": [(f'{key} = "{text}"',) for key, text in formulas.items()]
        }
        if missing := self._gradients(scope.values).missing:
            tables["inputs with no gradient"] = list(missing.items())
        return tables | dict(super().plan_tables(scope, size_text))


def _configurations(forward: Recipe) -> Iterator[Scope]:
    """A variant or a param may choose among formulas, so the backward must serve them all."""
    choices = {**forward.variants, **forward.params}
    for row in itertools.product(*choices.values()):
        given = dict(zip(choices, row, strict=True)) | {"arch": DEFAULT_ARCH.number}
        try:
            yield Scope(forward, given).compile_time()
        except Unmet:
            continue


def derive(schedule: Compute, forward: Recipe) -> Recipe:
    assert forward.backward
    where = forward.backward.where
    floats: set[str] = set()
    missing: dict[str, str] = {}
    needed = {name.partition(".")[0] for e in forward.planning_expressions() for name in e.names}
    for scope in _configurations(forward):
        gradients = differentiate(schedule.graph_of(scope), scope)
        floats.update(n for n, arg in forward.buffers.items() if scope.dtype(arg).kind == "float")
        missing |= gradients.missing
        for node in graph.walk(gradients.formulas.stores.values()):
            if node.op in ("load", "scalar"):
                needed.add(node.detail.partition(".")[0])

    inputs = [arg for arg in forward.args if arg.is_input and arg.name in floats - missing.keys()]
    outputs = [arg for arg in forward.args if arg.is_output and arg.name in floats]
    if not inputs or not outputs:
        reasons = [f"for `{name}`, {reason}" for name, reason in missing.items()]
        reason = "; ".join(reasons) or "it needs a float input and a float output"
        raise RecipeError(f"no gradient can be derived: {reason}", where, "write a backward recipe")
    if taken := [
        arg for arg in forward.args if arg.name.removeprefix(GRADIENT) in floats - {arg.name}
    ]:
        message = f"a derived backward needs the name `{taken[0].name}` for a gradient"
        raise RecipeError(message, taken[0].where, "give this argument another name")

    gradient_args = [_gradient(arg) for arg in outputs]
    gradient_args += [_gradient(arg) for arg in inputs if not arg.is_output]
    args = (*_saved(forward, needed, gradient_args), *gradient_args)
    return replace(
        forward,
        description=f"The gradients of {forward.name}",
        args=args,
        dimensions=find_dimensions(args, {*forward.variants, *forward.params, *forward.lets}),
        schedule=DerivedBackward(schedule.formulas, schedule.keys, schedule.where, forward),
        reference={},
        data={},
        tolerance={},
        budget={},
        peers=(),
        flops=None,
    )


def _gradient(arg: Arg) -> Arg:
    role = GRADIENT_ROLES[arg.role]
    is_optional = arg.is_optional or role == "out"
    return replace(arg, name=GRADIENT + arg.name, role=role, clear="", is_optional=is_optional)


def _saved(forward: Recipe, needed: Collection[str], gradients: list[Arg]) -> list[Arg]:
    """Return the forward's scalars, and the buffers that the gradients or the dimensions need."""
    saved = [arg for arg in forward.args if arg.shape is None or arg.name in needed]
    for arg in forward.args:
        known = find_dimensions([*saved, *gradients], forward.lets)
        if arg not in saved and not set(find_dimensions([arg], forward.lets)) <= set(known):
            saved.append(arg)
    return [replace(arg, role="in", clear="") for arg in forward.args if arg in saved]
