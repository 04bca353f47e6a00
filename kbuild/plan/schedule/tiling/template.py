"""A tiling as its template sees it: the types of `kbuild/tile.cuh`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kbuild.base.errors import RecipeError, suggest
from kbuild.plan.schedule.tiling.parts import Tile, TiledAxis
from kbuild.recipe.scope import Scope, runtime_error

if TYPE_CHECKING:
    from kbuild.plan.schedule.tiling.schedule import Tiling

_JINJA_PROBES = ("unsafe_callable", "alters_data", "jinja_pass_arg")  # it asks any object for these


class TilingType:
    """A tiling, an axis or a tile. It prints as its C++ type, and has its numbers as attributes."""

    def __init__(self, name: str, cpp_type: str, members: Mapping[str, object]) -> None:
        self._name = name
        self._cpp_type = cpp_type
        self._members = members  # None stands for a run-time value

    def __getattr__(self, key: str) -> object:
        if key.startswith("_") or key in _JINJA_PROBES:
            raise AttributeError(key)
        if key not in self._members:
            raise RecipeError(f"`{self._name}` has no `{key}`", hint=suggest(key, self._members))
        if self._members[key] is None:
            raise runtime_error(f"{self._name}.{key}", "in a template", None)
        return self._members[key]

    def __str__(self) -> str:
        return self._cpp_type


def tiling_type(tiling: Tiling, scope: Scope) -> TilingType:
    """Return what a template calls `tiling`."""
    axis_types = {axis.name: _axis_type(axis, tiling, scope) for axis in tiling.axes}
    tile_types = {tile.name: _tile_type(tile, axis_types, scope) for tile in tiling.tiles}
    members = _members("tiling", scope)
    for name, cpp_type in (axis_types | tile_types).items():
        members[name] = TilingType(f"tiling.{name}", cpp_type, _members(f"tiling.{name}", scope))
    spread = ", ".join(axis_types[axis.name] for axis in tiling.spread)
    return TilingType("tiling", f"kb::Grid<{spread}>", members)


def _members(owner: str, scope: Scope) -> dict[str, object]:
    """Return the value of each let `owner.KEY`, by KEY. It is None for a run-time value."""
    members: dict[str, object] = {}
    for name in scope.recipe.lets:
        prefix, _, key = name.rpartition(".")
        if prefix == owner:
            members[key] = scope.values.get(name)
    return members


def _axis_type(axis: TiledAxis, tiling: Tiling, scope: Scope) -> str:
    unroll = axis.number("unroll", scope)
    if axis.is_loop:
        return f"kb::Loop<{axis.number('block', scope)}, {unroll}>"
    threads = _thread_arrangement(axis, tiling, scope)
    thread = axis.number("thread", scope)
    vector = axis.number("vector", scope)
    layout = scope.values[f"tiling.{axis.name}.layout"]
    return f"kb::Axis<{threads}, {thread}, {vector}, kb::Layout::{layout}, {unroll}>"


def _thread_arrangement(axis: TiledAxis, tiling: Tiling, scope: Scope) -> str:
    """Return the type that gives a thread its position along `axis`. Later axes vary faster."""
    later_axes = tiling.spread[tiling.spread.index(axis) + 1 :]
    if "tiling.threads" not in scope.values:  # the block's shape is known only at run time
        return f"kb::BlockAxis<{len(later_axes)}>"

    def lanes(along: TiledAxis) -> int:
        return along.number("lanes", scope)

    def warps(along: TiledAxis) -> int:
        return along.number("threads", scope) // lanes(along)

    lane_stride = math.prod(map(lanes, later_axes))
    warp_stride = int(scope.values["tiling.lanes"]) * math.prod(map(warps, later_axes))
    return f"kb::Seats<{lanes(axis)}, {lane_stride}, {warps(axis)}, {warp_stride}>"


def _tile_type(tile: Tile, axis_types: Mapping[str, str], scope: Scope) -> str:
    element = scope.resolve_dtype(tile.dtype).ctype
    if tile.space == "registers":
        axes = ", ".join(axis_types[axis.text] for axis in tile.shape)
        return f"kb::RegisterTile<{element}, {axes}>"
    keys = ("rows", "cols", "stages", "pad", "swizzle", "offset")
    numbers = ", ".join(str(tile.number(key, scope)) for key in keys)
    return f"kb::SharedTile<{element}, {numbers}>"
