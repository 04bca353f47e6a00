"""A tiling as its template sees it, and each tile's footprint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kbuild.base.errors import RecipeError, suggest
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Axis, Tiling
from kbuild.recipe.scope import Scope, runtime_error
from kbuild.runtime.dtypes import DType
from kbuild.runtime.rounding import cdiv

HEADER = "kbuild/tile.cuh"


@dataclass(frozen=True)
class View:
    """Prints as a type of tile.cuh, and has the tiling's numbers as attributes."""

    _name: str
    _type: str
    _members: Mapping[str, object]  # None stands for a run-time value

    def __getattr__(self, key: str) -> object:
        if key.startswith("_") or key in ("unsafe_callable", "alters_data", "jinja_pass_arg"):
            raise AttributeError(key)
        if key not in self._members:
            raise RecipeError(f"`{self._name}` has no `{key}`", hint=suggest(key, self._members))
        if self._members[key] is None:
            raise runtime_error(f"{self._name}.{key}", "in a template", None)
        return self._members[key]

    def __str__(self) -> str:
        return self._type


def _numbers(values: Mapping[str, Value], owner: str, keys: str) -> list[int]:
    return [int(values.get(f"tiling.{owner}.{key}", 0)) for key in keys.split()]


def _axis_type(axis: Axis, tiling: Tiling, values: Mapping[str, Value]) -> str:
    block, warp, thread, vector, unroll = _numbers(
        values, axis.name, "block warp thread vector unroll"
    )
    if axis.is_loop:
        return f"kb::Loop<{block}, {unroll}>"
    later = tiling.spread[tiling.spread.index(axis) + 1 :]
    if "tiling.threads" in values:
        rows = [_numbers(values, other.name, "lanes threads") for other in later]
        lane_step = math.prod(lanes for lanes, _ in rows)
        warp_step = int(values["tiling.lanes"]) * math.prod(all_ // lanes for lanes, all_ in rows)
        seats = f"kb::Seats<{warp // thread}, {lane_step}, {block // warp}, {warp_step}>"
    else:
        seats = f"kb::BlockAxis<{len(later)}>"
    layout = values[f"tiling.{axis.name}.layout"]
    return f"kb::Axis<{seats}, {thread}, {vector}, kb::Layout::{layout}, {unroll}>"


def template_view(tiling: Tiling, scope: Scope) -> View:
    values = scope.values
    types = {axis.name: _axis_type(axis, tiling, values) for axis in tiling.axes}
    for tile in tiling.tiles:
        if tile.space == "registers":
            kind, parts = "RegisterTile", [types[size.text] for size in tile.shape]
        else:
            numbers = _numbers(values, tile.name, "rows cols stages pad swizzle offset")
            kind, parts = "SharedTile", list(map(str, numbers))
        types[tile.name] = f"kb::{kind}<{scope.dtype(tile).ctype}, {', '.join(parts)}>"

    def members(prefix: str) -> dict[str, object]:
        return {
            name.rpartition(".")[2]: values.get(name)
            for name in scope.recipe.lets
            if name.rpartition(".")[0] == prefix
        }

    parts_of = {
        name: View(f"tiling.{name}", spelled, members(f"tiling.{name}"))
        for name, spelled in types.items()
    }
    grid = f"kb::Grid<{', '.join(types[axis.name] for axis in tiling.spread)}>"
    return View("tiling", grid, {**members("tiling"), **parts_of})


@dataclass(frozen=True)
class Footprint:
    name: str
    space: str
    dtype: DType
    shape: tuple[int, ...]  # of what a block holds, in one stage
    thread_shape: tuple[int, ...] | None  # of what a thread holds in registers
    stages: int
    thread_bytes: int  # for shared memory, a thread's share
    block_bytes: int


def footprints(tiling: Tiling, scope: Scope) -> list[Footprint]:
    values, found = scope.values, []
    threads = int(values["tiling.threads"])
    for tile in tiling.tiles:
        (nbytes,) = _numbers(values, tile.name, "bytes")
        if tile.space == "registers":
            shape, own = zip(
                *(_numbers(values, size.text, "block thread") for size in tile.shape), strict=True
            )
            sizes = (shape, own, 1, nbytes, nbytes * threads)
            found.append(Footprint(tile.name, tile.space, scope.dtype(tile), *sizes))
        else:
            rows, cols, stages = _numbers(values, tile.name, "rows cols stages")
            staged = ((rows, cols)[-len(tile.shape) :], None, stages, cdiv(nbytes, threads), nbytes)
            found.append(Footprint(tile.name, tile.space, scope.dtype(tile), *staged))
    return found
