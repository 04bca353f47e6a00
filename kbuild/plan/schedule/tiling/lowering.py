"""Lower `[tiling]` to lets, conditions and launches.

`$name` stands for `tiling.name`. Verdicts' keys hash the text of these lets, so a change to one
makes users verify their tiled kernels again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.hardware.target import Arch
from kbuild.plan.schedule.shorthand import Shorthand, product
from kbuild.plan.schedule.tiling.conditions import BAD_LAYOUT, conditions
from kbuild.plan.schedule.tiling.parts import Tile, TiledAxis
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import Condition, LaunchSpec, Recipe
from kbuild.recipe.scope import Scope

if TYPE_CHECKING:
    from kbuild.plan.schedule.tiling.schedule import Tiling

_BULK_COPY_ALIGNMENT = 128
_expr = Shorthand("tiling").expr


def lower_tiling(tiling: Tiling, constants: Scope) -> Recipe:
    recipe = constants.recipe
    lets, required = _lets_and_conditions(tiling, Arch(int(constants.values["arch"])))
    with_lets = replace(recipe, lets={**recipe.lets, **lets})
    scope = Scope(with_lets, constants.values)
    constant_names = scope.constant_names()
    _check_keys(tiling, scope, constant_names)
    has_fixed_block = "tiling.threads" in constant_names
    return replace(
        with_lets,
        require=(*recipe.require, *required),
        launches=tuple(_sized(launch, tiling, has_fixed_block) for launch in recipe.launches),
    )


@lru_cache(maxsize=16)
def _lets_and_conditions(tiling: Tiling, arch: Arch) -> tuple[dict[str, Expr], list[Condition]]:
    """Return what is the same for all of a recipe's configurations on one architecture."""
    return dict(_lets(tiling)), list(conditions(tiling, arch))


def _lets(tiling: Tiling) -> Iterator[tuple[str, Expr]]:
    for axis in tiling.axes:
        yield f"tiling.{axis.name}.size", axis.size
        yield from _named(f"tiling.{axis.name}", _axis_lets(axis), axis.keys, axis.where)

    shared_end = "0"
    registers = []
    for tile in tiling.tiles:
        if tile.space == "registers":
            _check_register_axes(tile, tiling)
            texts = _register_tile_lets(tile)
            registers.append(f"${tile.name}.registers")
        else:
            texts = _shared_tile_lets(tile, tiling, shared_end)
            shared_end = f"${tile.name}.offset + ${tile.name}.bytes"
        yield from _named(f"tiling.{tile.name}", texts, tile.keys, tile.where)

    totals = {
        "threads": product(f"${axis.name}.threads" for axis in tiling.spread),
        "lanes": product(f"${axis.name}.lanes" for axis in tiling.spread),
        "blocks": product(f"${axis.name}.tiles" for axis in tiling.spread),
        "registers": " + ".join(registers) or "0",
        "smem": shared_end,
    }
    yield from _named("tiling", totals, {}, tiling.where)


def _named(
    prefix: str, defaults: Mapping[str, str], given: Mapping[str, Expr], where: Location
) -> Iterator[tuple[str, Expr]]:
    """Yield the lets `prefix.KEY`. What the recipe gives replaces a default."""
    lets = {key: _expr(text, where) for key, text in defaults.items()}
    lets.update(given)
    for key, expr in lets.items():
        yield f"{prefix}.{key}", expr


def _axis_lets(axis: TiledAxis) -> dict[str, str]:
    own = f"${axis.name}"
    tiles = f"cdiv({own}.size, {own}.block)"
    if axis.is_loop:
        return {"unroll": f"{own}.block", "tiles": tiles}
    return {
        "unroll": "1",
        "warp": f"{own}.block",
        "thread": "1",
        "vector": "1",
        "layout": "'strided'",
        "tiles": tiles,
        "threads": f"{own}.block // {own}.thread",
        "lanes": f"{own}.warp // {own}.thread",
    }


def _register_tile_lets(tile: Tile) -> dict[str, str]:
    own = f"${tile.name}"
    return {
        "elements": product(f"${axis}.thread" for axis in tile.shape),
        "bytes": f"{own}.elements * sizeof({tile.dtype.text})",
        "registers": f"cdiv({own}.bytes, 4)",
    }


def _shared_tile_lets(tile: Tile, tiling: Tiling, previous_end: str) -> dict[str, str]:
    own = f"${tile.name}"
    axis_names = [axis.name for axis in tiling.axes]
    *rows, cols = (
        f"${size}.block" if size.text in axis_names else f"({size})" for size in tile.shape
    )
    # A swizzle's pattern spans eight rows and depends on the address, so the tile starts on one.
    alignment = f"max({_BULK_COPY_ALIGNMENT}, 8 * {own}.swizzle)"
    return {
        "rows": product(rows),
        "cols": cols,
        "stages": "1",
        "pad": "0",
        "swizzle": "0",
        "row_bytes": f"({own}.cols + {own}.pad) * sizeof({tile.dtype.text})",
        "stage_bytes": f"round_up({own}.rows * {own}.row_bytes, 16)",
        "bytes": f"{own}.stages * {own}.stage_bytes",
        "offset": f"round_up({previous_end}, {alignment})",
    }


def _check_register_axes(tile: Tile, tiling: Tiling) -> None:
    unused = [axis.name for axis in tiling.spread]
    for size in tile.shape:
        if size.text not in unused:
            message = f"a register tile lies along distinct spread axes, and `{size}` is not one"
            raise RecipeError(message, size.where, suggest(size.text, unused))
        unused.remove(size.text)


def _check_keys(tiling: Tiling, scope: Scope, constant_names: set[str]) -> None:
    """Check that whatever is part of a C++ type has the right kind and a compile-time value."""

    def need_constant(what: str, expr: Expr) -> None:
        if runtime_names := expr.names - constant_names:
            message = f"{what} cannot depend on the run-time value `{min(runtime_names)}`"
            hint = "only `block` may, on a spread axis with no warp tile and no shared tile"
            raise RecipeError(message, expr.where, hint)

    def need_integer(what: str, expr: Expr) -> None:
        if scope.kind(expr) != "int":
            hint = "`/` gives a float; use `//`" if "/" in expr.text else ""
            raise RecipeError(f"{what} must be an integer", expr.where, hint)

    for dtype in tiling.dtypes():
        if dtype.text in scope.recipe.lets and dtype.text not in constant_names:
            raise RecipeError(f"the dtype `{dtype.text}` is a run-time value", dtype.where)

    for axis in tiling.axes:
        block_may_vary = not axis.is_loop and "warp" not in axis.keys
        for key, expr in axis.keys.items():
            if not (key == "block" and block_may_vary):
                need_constant(f"`{key}`", expr)
            if key != "layout":
                need_integer(f"`{key}`", expr)
            elif scope.kind(expr) != "str":
                raise RecipeError(BAD_LAYOUT, expr.where)

    blocks = {axis.name: axis.keys["block"] for axis in tiling.axes}
    for tile in tiling.tiles:
        sizes = [(f"`{key}`", expr) for key, expr in tile.keys.items()]
        if tile.space == "shared":
            sizes += [(f"a size of `{tile.name}`", blocks.get(s.text, s)) for s in tile.shape]
        for what, expr in sizes:
            need_constant(what, expr)
            need_integer(what, expr)


def _sized(launch: LaunchSpec, tiling: Tiling, has_fixed_block: bool) -> LaunchSpec:
    """Fill in the sizes that a launch leaves out, unless it gives both its grid and its block."""
    if launch.grid and launch.block:
        return launch
    if has_fixed_block:
        block = ["$threads"]
    else:  # the kernel finds each axis's threads in blockDim, with the last axis in x
        block = [f"${axis.name}.threads" for axis in reversed(tiling.spread)]
    return replace(
        launch,
        grid=launch.grid or (_expr("$blocks", tiling.where),),
        block=launch.block or tuple(_expr(size, tiling.where) for size in block),
        smem=launch.smem or _expr("$smem", tiling.where),
    )
