"""Read `[tiling]`, and answer what the rest of kbuild asks of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.plan.schedule.tiling import parts
from kbuild.plan.schedule.tiling.lowering import lower_tiling
from kbuild.plan.schedule.tiling.parts import LAYOUTS, Tile, TiledAxis
from kbuild.recipe.declarations import check_name
from kbuild.recipe.document import Node, Table
from kbuild.recipe.expr import Expr, Value
from kbuild.recipe.keys import by_name, described, table_of, text_or
from kbuild.recipe.model import Arg, Recipe, Word
from kbuild.recipe.schedule import KeyFields, Rows, Schedule
from kbuild.recipe.scope import Scope

_MAX_SPREAD_AXES = 3
_TOTALS = ("threads", "lanes", "blocks", "registers", "smem")
_KEYS = described(
    axes=(by_name(table_of(parts.AXIS_KEYS, "block")), "How each axis is cut"),
    registers=(by_name(text_or(table_of(parts.REGISTER_TILE_KEYS, "tile"))), "Tiles in registers"),
    shared=(by_name(text_or(table_of(parts.SHARED_TILE_KEYS, "tile"))), "Tiles in shared memory"),
)


@dataclass(frozen=True, eq=False)  # hashed by identity, so that its lowering can be cached
class Tiling(Schedule):
    key = "tiling"
    schema = table_of(_KEYS, "axes") | {"description": "Tiles of blocks, warps and threads"}
    sizes_launches = True
    headers = ("kbuild/tile.cuh",)
    absent_plan_fields: ClassVar[Mapping[str, object]] = {"tiles": ()}

    axes: tuple[TiledAxis, ...]
    tiles: tuple[Tile, ...]
    where: Location

    @classmethod
    def read(cls, node: Node, args: Sequence[Arg], top_keys: Collection[str]) -> Tiling:
        table = node.table(_KEYS, top_keys)
        axes_node = table.need("axes", "{ n = { block = 1024, thread = 4 } }")
        _check_part_names(table, top_keys)
        axes = tuple(parts.read_axis(name, child, top_keys) for name, child in axes_node.items())
        tiles = tuple(
            parts.read_tile(name, space, child, top_keys)
            for space in ("registers", "shared")
            for name, child in table.items(space)
        )
        tiling = cls(axes, tiles, node.key_where)
        _check_spread_axes(tiling.spread, axes_node.key_where)
        return tiling

    @property
    def spread(self) -> list[TiledAxis]:
        """The axes that are spread over blocks and threads."""
        return [axis for axis in self.axes if not axis.is_loop]

    def key_fields(self) -> KeyFields:
        axes = tuple(
            KeyFields(name=axis.name, size=axis.size, keys=axis.keys, is_loop=axis.is_loop)
            for axis in self.axes
        )
        tiles = tuple(
            KeyFields(
                name=tile.name, space=tile.space, dtype=tile.dtype, shape=tile.shape, keys=tile.keys
            )
            for tile in self.tiles
        )
        return KeyFields(axes=axes, tiles=tiles)

    @cached_property
    def names(self) -> set[str]:
        names = {f"tiling.{total}" for total in _TOTALS}
        for axis in self.axes:
            names.update(f"tiling.{axis.name}.{key}" for key in axis.let_keys)
        for tile in self.tiles:
            names.update(f"tiling.{tile.name}.{key}" for key in tile.let_keys)
        return names

    def expressions(self) -> Iterable[Expr]:
        axis_names = {axis.name for axis in self.axes}
        for axis in self.axes:
            yield axis.size
            yield from axis.keys.values()
        for tile in self.tiles:
            yield from tile.keys.values()
            yield from (size for size in tile.shape if size.text not in axis_names)

    def dtypes(self) -> Iterable[Word]:
        return [tile.dtype for tile in self.tiles]

    def check_names(self, recipe: Recipe, known: Collection[str]) -> None:
        for axis in self.axes:
            if axis.size.text == axis.name and axis.name not in known:
                hint = f"{suggest(axis.name, recipe.dimensions)} Or give the axis a `size`."
                raise RecipeError(f"the axis `{axis.name}` is not a dimension", axis.where, hint)
            layout = axis.keys.get("layout")
            if layout and layout.text.isidentifier():
                layout.check_names({*known, *LAYOUTS})  # so that the hint can name a layout

    def lower(self, constants: Scope, knobs: Mapping[str, Value]) -> Recipe:
        return lower_tiling(self, constants)

    def lists_let(self, name: str) -> bool:
        return name not in self.names

    def edge_sizes(self, dimension: str, constants: Mapping[str, Value]) -> list[int]:
        """Return the tile sizes along this dimension, unless they vary with the shape."""
        sizes = []
        for axis in self.axes:
            if axis.size.text == dimension and f"tiling.{axis.name}.block" in constants:
                for key in ("vector", "thread", "warp", "block"):
                    if size := constants.get(f"tiling.{axis.name}.{key}"):
                        sizes.append(int(size))
        return sizes

    # A cached `compile` calls none of these three, so each imports its own module.

    def template_values(self, scope: Scope) -> Mapping[str, object]:
        from kbuild.plan.schedule.tiling.template import tiling_type

        return {"tiling": tiling_type(self, scope)}

    def plan_fields(self, scope: Scope) -> Mapping[str, object]:
        from kbuild.plan.schedule.tiling.footprint import footprints

        return {"tiles": [footprint.to_json() for footprint in footprints(self, scope)]}

    def plan_tables(self, scope: Scope, size_text: Callable[[int], str]) -> Mapping[str, Rows]:
        from kbuild.plan.schedule.tiling.footprint import axes_table, tiles_table

        tables = {"axes": axes_table(self, scope)}
        if self.tiles:
            tables["tiles"] = tiles_table(self, scope, size_text)
        return tables


def _check_part_names(table: Table, top_keys: Collection[str]) -> None:
    """Axes, tiles and totals all become `tiling.NAME`, so their names must differ."""
    taken = dict.fromkeys(_TOTALS, "a total that kbuild derives")
    for key in _KEYS:
        for name, child in table.items(key):
            if hint := child.misplaced(top_keys):
                raise RecipeError(f"`{name}` ended up inside [tiling.{key}]", child.key_where, hint)
            if check_name(name, child.key_where) in taken:
                message = f"`tiling.{name}` is already {taken[name]}"
                raise RecipeError(message, child.key_where, "choose another name")
            taken[name] = "an axis" if key == "axes" else "a tile"


def _check_spread_axes(spread: list[TiledAxis], where: Location) -> None:
    if not 1 <= len(spread) <= _MAX_SPREAD_AXES:
        message = f"a tiling spreads one to three axes, and this one has {len(spread)}"
        raise RecipeError(message, where, "an axis is spread unless `loop = true`")
    without_warp = [axis for axis in spread if "warp" not in axis.keys]
    if 0 < len(without_warp) < len(spread):
        axis = without_warp[0]
        hint = "give every spread axis a `warp`, or none"
        raise RecipeError(f"the axis `{axis.name}` has no warp tile", axis.where, hint)
