"""Check that a recipe's names are declared once, known where used, and not circular."""

from __future__ import annotations

import ast
import graphlib
from collections.abc import Collection, Iterable

from kbuild.dtypes import DTYPES, SPELLINGS
from kbuild.errors import Location, RecipeError, suggest
from kbuild.expr import Expr
from kbuild.recipe.declarations import check_name
from kbuild.recipe.model import Arg, Recipe
from kbuild.target import TARGET_NAMES


def find_dimensions(args: Iterable[Arg], declared: Collection[str]) -> tuple[str, ...]:
    """The names in the arguments' shapes that nothing else gives a value."""
    return tuple(
        dict.fromkeys(
            check_name(use.id, size.locate(use))
            for arg in args
            for size in arg.shape or ()
            for use in size.uses()
            if use.id not in declared and "." not in use.id and use.id != "arch"
        )
    )


def value_names(recipe: Recipe) -> set[str]:
    """Every name that a planning expression may use."""
    own = {*recipe.variants, *recipe.params, *recipe.lets, *recipe.dimensions, *recipe.scalars}
    return own | {"arch", *TARGET_NAMES}


def let_order(recipe: Recipe) -> list[str]:
    """The `let` names, each after those that it uses."""
    graph = {name: sorted(expr.names & recipe.lets.keys()) for name, expr in recipe.lets.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f"`{cycle[0]}` depends on itself: {' -> '.join(reversed(cycle))}"
        raise RecipeError(message, recipe.lets[cycle[0]].where) from None


def check_names(recipe: Recipe, declared: list[tuple[str, Location]]) -> None:
    first: dict[str, Location] = {}
    for name, where in [*((a.name, a.where) for a in (*recipe.args, *recipe.scratch)), *declared]:
        if name in first:
            hint = f"the other is on line {first[name].line}"
            raise RecipeError(f"`{name}` is declared twice", where, hint)
        first[name] = where

    known, buffers = value_names(recipe), recipe.buffers
    for expr in _planning_expressions(recipe):
        for use in expr.uses():
            if use.id in buffers:
                raise expr.error(use, f"`{use.id}` is a buffer, and a number is needed here")
        expr.check_names(known)
    for launch in recipe.launches:
        for argument in launch.call.args:
            argument.check_names(known | buffers.keys())
    let_order(recipe)

    constants = {*recipe.variants, *recipe.params, *recipe.lets}
    for arg in (*recipe.args, *recipe.scratch):
        spelled = arg.dtype.text
        if spelled not in DTYPES and spelled not in constants:
            hint = suggest(spelled, [*DTYPES, *recipe.variants])
            hint = f"did you mean `{SPELLINGS[spelled]}`?" if spelled in SPELLINGS else hint
            raise RecipeError(f"unknown dtype `{spelled}`", arg.dtype.where, hint)
    for macro in recipe.defines or ():
        if macro.text not in constants:
            message = f"`{macro.text}` is not a variant, param or let"
            raise RecipeError(message, macro.where, suggest(macro.text, constants))


def _planning_expressions(recipe: Recipe) -> Iterable[Expr]:
    buffers = recipe.buffers
    for buffer in buffers.values():
        yield from buffer.shape or ()
    yield from recipe.lets.values()
    yield from (condition.test for condition in recipe.require)
    yield from recipe.budget.values()
    yield from [recipe.flops] if recipe.flops else []
    for launch in recipe.launches:
        yield from launch.expressions()
        yield from (arg for arg in launch.call.args if not isinstance(arg.tree, ast.Name))
    if recipe.reduction:
        yield from recipe.reduction.tuning.values()
