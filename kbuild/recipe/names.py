"""Check that a recipe's names are declared once, known where used, and not circular."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.hardware.target import TARGET_NAMES
from kbuild.recipe.declarations import check_name
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import LAYOUTS, Arg, Recipe
from kbuild.runtime.dtypes import AMBIGUOUS, DTYPES, dtype_name

MOST_CHAINED = 1000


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
    own |= {f"{arg.name}.alignment" for arg in recipe.args if arg.shape is not None}
    return own | {"arch", *TARGET_NAMES} | (recipe.tiling.names if recipe.tiling else set())


def _too_deep(let: Expr) -> RecipeError:
    return RecipeError(f"this value rests on a chain of over {MOST_CHAINED} others", let.where)


def let_order(recipe: Recipe) -> list[str]:
    """The `let` names, each after those that it uses."""
    lets, left = recipe.lets, set(recipe.lets)
    order = []
    for root in lets:
        path = [root] if root in left else []
        while path:
            waiting = lets[path[-1]].names & left
            if not waiting:
                order.append(path.pop())
                left.remove(order[-1])
            elif (name := min(waiting)) in path:
                cycle = " -> ".join([*path[path.index(name) :], name])
                raise RecipeError(f"`{name}` depends on itself: {cycle}", lets[name].where)
            elif len(path) == MOST_CHAINED:
                raise _too_deep(lets[root])
            else:
                path.append(name)
    return order


def check_names(recipe: Recipe, declared: list[tuple[str, Location]]) -> None:
    first: dict[str, Location] = {}
    for name, where in [*((a.name, a.where) for a in (*recipe.args, *recipe.scratch)), *declared]:
        if name in first:
            hint = f"the other is on line {first[name].line}"
            raise RecipeError(f"`{name}` is declared twice", where, hint)
        first[name] = where

    known, buffers = value_names(recipe), recipe.buffers
    for axis in recipe.tiling.axes if recipe.tiling else ():
        if axis.size.text == axis.name and axis.name not in known:
            hint = f"{suggest(axis.name, recipe.dimensions)} Or give the axis a `size`."
            raise RecipeError(f"the axis `{axis.name}` is not a dimension", axis.where, hint)
        if (layout := axis.keys.get("layout")) and layout.text.isidentifier():
            layout.check_names({*known, *LAYOUTS})
    kinds = dict.fromkeys(buffers, "buffer") | dict.fromkeys(recipe.tensor_maps, "tensor map")
    kinds |= dict.fromkeys(recipe.structs, "struct")
    for expr in planning_expressions(recipe):
        for use in expr.uses():
            if use.id in kinds:
                message = f"`{use.id}` is a {kinds[use.id]}, and a number is needed here"
                raise expr.error(use, message)
        expr.check_names(known)
    for expr in recipe.passed():
        expr.check_names(known | kinds.keys())
    _check_extras(recipe)
    for word in (tensor_map.buffer for tensor_map in recipe.tensor_maps.values()):
        if word.text not in buffers:
            message = f"`{word.text}` is not a buffer in `args` or `scratch`"
            raise RecipeError(message, word.where, suggest(word.text, buffers))
    chains: dict[str, int] = {}
    for name in let_order(recipe):
        chains[name] = 1 + max((chains.get(n, 0) for n in recipe.lets[name].names), default=0)
        if chains[name] > MOST_CHAINED:
            raise _too_deep(recipe.lets[name])

    constants = {*recipe.variants, *recipe.params, *recipe.lets}
    tiles = recipe.tiling.tiles if recipe.tiling else ()
    for dtype in [*(a.dtype for a in (*recipe.args, *recipe.scratch)), *(t.dtype for t in tiles)]:
        spelled = dtype.text
        if dtype_name(spelled) not in DTYPES and spelled not in constants:
            if meanings := AMBIGUOUS.get(spelled):
                message = f"`{spelled}` means different types in different places"
                raise RecipeError(message, dtype.where, f"write {meanings}")
            hint = suggest(spelled, [*DTYPES, *recipe.variants])
            raise RecipeError(f"unknown dtype `{spelled}`", dtype.where, hint)
    for macro in (*(recipe.defines or ()), *recipe.overrides):
        if macro.text not in constants:
            message = f"`{macro.text}` is not a variant, param or let"
            raise RecipeError(message, macro.where, suggest(macro.text, constants))


def _check_extras(recipe: Recipe) -> None:
    members = [expr for struct in recipe.structs.values() for expr in struct.values()]
    for expr in (*members, *recipe.symbols.values()):
        if expr.text in recipe.tensor_maps:
            raise RecipeError("a tensor map can only be a kernel's own parameter", expr.where)
    if inner := next((expr for expr in members if expr.text in recipe.structs), None):
        raise RecipeError("a member cannot name a struct", inner.where, "nest its table here")


def planning_expressions(recipe: Recipe) -> Iterable[Expr]:
    buffers = recipe.buffers
    for buffer in buffers.values():
        yield from buffer.shape or ()
    yield from recipe.lets.values()
    yield from (condition.test for condition in recipe.require)
    yield from recipe.budget.values()
    yield from [recipe.flops] if recipe.flops else []
    for launch in recipe.launches:
        yield from launch.expressions()
    yield from (expr for expr in recipe.passed() if not isinstance(expr.tree, ast.Name))
    if recipe.reduction:
        yield from recipe.reduction.tuning.values()
    for view in recipe.tensor_maps.values():
        yield from (*view.box, *(view.shape or ()), *filter(None, (view.swizzle, view.when)))
    if tiling := recipe.tiling:
        axes = {axis.name for axis in tiling.axes}
        for axis in tiling.axes:
            yield from (axis.size, *axis.keys.values())
        for tile in tiling.tiles:
            yield from (*tile.keys.values(), *(s for s in tile.shape if s.text not in axes))
