"""Read `[tiling]` and `[tensor_maps]`."""

from __future__ import annotations

from collections.abc import Collection

from kbuild.base.errors import RecipeError
from kbuild.recipe import values
from kbuild.recipe.declarations import check_name, parse_shaped, parse_sizes
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.keys import AXIS, REGISTER_TILE, SHARED_TILE, SPREAD_AXIS, TENSOR_MAP, TILING
from kbuild.recipe.model import LAYOUTS, TILING_TOTALS, Axis, TensorMapSpec, Tile, Tiling

_MOST_SPREAD_AXES = 3


def read_tiling(node: Node, outer_keys: Collection[str]) -> Tiling:
    table = node.table(TILING, outer_keys)
    axes_node = table.need("axes", "{ n = { block = 1024, thread = 4 } }")
    taken = dict.fromkeys(TILING_TOTALS, "a total that kbuild derives")
    for key in TILING:
        for name, child in table.items(key):
            if hint := child.misplaced(outer_keys):
                raise RecipeError(f"`{name}` ended up inside [tiling.{key}]", child.key_where, hint)
            if check_name(name, child.key_where) in taken:
                message = f"`tiling.{name}` is already {taken[name]}"
                raise RecipeError(message, child.key_where, "choose another name")
            taken[name] = "an axis" if key == "axes" else "a tile"
    axes = tuple(_axis(name, child, outer_keys) for name, child in axes_node.items())
    tiles = tuple(
        _tile(name, space, child, outer_keys)
        for space in ("registers", "shared")
        for name, child in table.items(space)
    )
    tiling = Tiling(axes, tiles, node.key_where)
    if not 1 <= len(tiling.spread) <= _MOST_SPREAD_AXES:
        message = f"a tiling spreads one to three axes, and this one has {len(tiling.spread)}"
        raise RecipeError(message, axes_node.key_where, "an axis is spread unless `loop = true`")
    has_warps = any("warp" in axis.keys for axis in axes)
    for axis in tiling.spread if has_warps else ():
        if "warp" not in axis.keys:
            hint = "give every spread axis a `warp`, or none"
            raise RecipeError(f"the axis `{axis.name}` has no warp tile", axis.where, hint)
    return tiling


def _axis(name: str, node: Node, outer_keys: Collection[str]) -> Axis:
    table = node.table(AXIS, outer_keys)
    table.need("block", "128")
    loop, size = table.get("loop"), table.get("size")
    is_loop = bool(loop and loop.expect(bool))
    for key in SPREAD_AXIS if is_loop else ():
        if child := table.get(key):
            message = f"every thread walks the whole of a loop axis, so `{key}` has no use"
            raise RecipeError(message, child.key_where, "remove it, or `loop`")
    keys = {
        key: _layout(child) if key == "layout" else values.expression(child)
        for key, child in table.children.items()
        if key not in ("loop", "size")
    }
    extent = values.expression(size) if size else parse(name, node.key_where)
    return Axis(name, extent, keys, is_loop, node.key_where)


def _layout(node: Node) -> Expr:
    if node.text() in LAYOUTS:
        return parse(repr(node.text()), node.where, verbatim=False)
    return values.expression(node)


def _tile(name: str, space: str, node: Node, outer_keys: Collection[str]) -> Tile:
    if isinstance(node.value, str):
        return Tile(name, space, *parse_shaped(node), {}, node.key_where)
    table = node.table(SHARED_TILE if space == "shared" else REGISTER_TILE, outer_keys)
    keys = {key: values.expression(n) for key, n in table.children.items() if key != "tile"}
    return Tile(name, space, *parse_shaped(table.need("tile", '"f32[m, n]"')), keys, node.key_where)


def read_tensor_maps(top: Table, outer_keys: Collection[str]) -> dict[str, TensorMapSpec]:
    maps = {}
    for name, node in top.items("tensor_maps"):
        table = node.table(TENSOR_MAP, outer_keys)
        shape, swizzle, when = map(table.get, ("shape", "swizzle", "when"))
        maps[name] = TensorMapSpec(
            name=check_name(name, node.key_where),
            buffer=values.word(table.need("buffer", '"x"')),
            box=parse_sizes(table.need("box", "[64, 64]")),
            shape=parse_sizes(shape) if shape else None,
            swizzle=values.expression(swizzle) if swizzle else None,
            when=values.expression(when) if when else None,
            where=node.key_where,
        )
    return maps
