"""What `kbuild plan` shows of a tiling: its axes, and the room that each tile takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbuild.plan.schedule.tiling.parts import Tile
from kbuild.recipe.schedule import Rows
from kbuild.recipe.scope import Scope
from kbuild.runtime.dtypes import DType
from kbuild.runtime.rounding import cdiv

if TYPE_CHECKING:
    from kbuild.plan.schedule.tiling.schedule import Tiling

_AXIS_COLUMNS = (
    "size",
    "tiles",
    "block",
    "warp",
    "thread",
    "vector",
    "layout",
    "threads",
    "unroll",
)


@dataclass(frozen=True)
class TileFootprint:
    tile: Tile
    dtype: DType
    shape: tuple[int, ...]  # what a block holds, in one stage
    thread_shape: tuple[int, ...] | None  # what a thread holds, for a tile in registers
    stages: int
    thread_bytes: int  # for a tile in shared memory, a thread's share of it
    block_bytes: int

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.tile.name,
            "space": self.tile.space,
            "dtype": self.dtype.name,
            "shape": self.shape,
            "thread_shape": self.thread_shape,
            "stages": self.stages,
            "thread_bytes": self.thread_bytes,
            "block_bytes": self.block_bytes,
        }


def footprints(tiling: Tiling, scope: Scope) -> list[TileFootprint]:
    return [_footprint(tile, tiling, scope) for tile in tiling.tiles]


def _footprint(tile: Tile, tiling: Tiling, scope: Scope) -> TileFootprint:
    threads = int(scope.values["tiling.threads"])
    dtype = scope.resolve_dtype(tile.dtype)
    nbytes = tile.number("bytes", scope)
    if tile.space == "registers":
        by_name = {axis.name: axis for axis in tiling.axes}
        axes = [by_name[size.text] for size in tile.shape]
        return TileFootprint(
            tile,
            dtype,
            shape=tuple(axis.number("block", scope) for axis in axes),
            thread_shape=tuple(axis.number("thread", scope) for axis in axes),
            stages=1,
            thread_bytes=nbytes,
            block_bytes=nbytes * threads,
        )
    size_keys = ("rows", "cols") if len(tile.shape) == 2 else ("cols",)
    return TileFootprint(
        tile,
        dtype,
        shape=tuple(tile.number(key, scope) for key in size_keys),
        thread_shape=None,
        stages=tile.number("stages", scope),
        thread_bytes=cdiv(nbytes, threads),
        block_bytes=nbytes,
    )


def axes_table(tiling: Tiling, scope: Scope) -> Rows:
    rows: list[tuple[object, ...]] = [("", *_AXIS_COLUMNS)]
    for axis in tiling.axes:
        cells = {key: scope.values.get(f"tiling.{axis.name}.{key}", "") for key in _AXIS_COLUMNS}
        if axis.is_loop:
            cells["layout"] = "loop"
        if "warp" not in axis.keys:
            cells["warp"] = ""
        rows.append((axis.name, *cells.values()))
    return rows


def tiles_table(tiling: Tiling, scope: Scope, size_text: Callable[[int], str]) -> Rows:
    rows = [("", "in", "for each thread", "for each block")]
    for footprint in footprints(tiling, scope):
        tile = footprint.tile
        if footprint.thread_shape:
            registers = tile.number("registers", scope)
            per_thread = f"{footprint.dtype}{list(footprint.thread_shape)}, {registers} register(s)"
        else:
            per_thread = size_text(footprint.thread_bytes)
        per_block = f"{footprint.dtype}{list(footprint.shape)}, {size_text(footprint.block_bytes)}"
        if footprint.stages > 1:
            per_block = f"{footprint.stages} x {per_block}"
        rows.append((tile.name, tile.space, per_thread, per_block))
    return rows
