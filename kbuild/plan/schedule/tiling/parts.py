"""The axes and tiles of a `[tiling]`, and how they are read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kbuild.base.errors import Location, RecipeError
from kbuild.recipe import values
from kbuild.recipe.declarations import parse_list
from kbuild.recipe.document import Node
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.keys import EXPRESSION, FLAG, TEXT, described
from kbuild.recipe.model import Word
from kbuild.recipe.scope import Scope

LAYOUTS = ("strided", "blocked")
_SPREAD_AXIS_KEYS = described(
    warp=(EXPRESSION, "A warp's tile"),
    thread=(EXPRESSION, "A thread's tile"),
    vector=(EXPRESSION, "Elements in one access"),
    layout=(TEXT, "strided or blocked"),
)
AXIS_KEYS = _SPREAD_AXIS_KEYS | described(
    block=(EXPRESSION, "A block's tile"),
    unroll=(EXPRESSION, "How far its loop is unrolled"),
    loop=(FLAG, "Whether each block walks the whole axis"),
    size=(EXPRESSION, "Its extent, if it is not a dimension"),
)
REGISTER_TILE_KEYS = described(tile=(TEXT, "Such as f32[m, n]"))
SHARED_TILE_KEYS = REGISTER_TILE_KEYS | described(
    stages=(EXPRESSION, "Copies of the tile"),
    pad=(EXPRESSION, "Elements added to each row"),
    swizzle=(EXPRESSION, "The swizzle's span in bytes"),
)


class TiledAxis(NamedTuple):
    name: str
    size: Expr
    keys: Mapping[str, Expr]  # `block`, and whichever others the recipe gives
    is_loop: bool  # each block walks all of it; otherwise it is spread over blocks and threads
    where: Location

    @property
    def let_keys(self) -> tuple[str, ...]:
        """Each KEY for which lowering defines `tiling.NAME.KEY`."""
        common = ("size", "block", "unroll", "tiles")
        if self.is_loop:
            return common
        return (*common, "warp", "thread", "vector", "layout", "threads", "lanes")

    def number(self, key: str, scope: Scope) -> int:
        return int(scope.values[f"tiling.{self.name}.{key}"])


class Tile(NamedTuple):
    name: str
    space: str  # "registers" or "shared"
    dtype: Word
    shape: tuple[Expr, ...]  # an axis's name stands for its tile
    keys: Mapping[str, Expr]  # `stages`, `pad` and `swizzle`, if the recipe gives them
    where: Location

    @property
    def let_keys(self) -> tuple[str, ...]:
        """Each KEY for which lowering defines `tiling.NAME.KEY`."""
        if self.space == "registers":
            return ("elements", "bytes", "registers")
        layout = ("rows", "cols", "stages", "pad", "swizzle")
        return (*layout, "row_bytes", "stage_bytes", "bytes", "offset")

    def number(self, key: str, scope: Scope) -> int:
        return int(scope.values[f"tiling.{self.name}.{key}"])


def read_axis(name: str, node: Node, top_keys: Collection[str]) -> TiledAxis:
    table = node.table(AXIS_KEYS, top_keys)
    table.need("block", "128")
    is_loop = table.optional("loop", lambda loop: loop.expect(bool)) or False
    if is_loop:
        for key in _SPREAD_AXIS_KEYS:
            if child := table.get(key):
                message = f"every thread walks the whole of a loop axis, so `{key}` has no use"
                raise RecipeError(message, child.key_where, "remove it, or `loop`")
    keys = {
        key: _read_layout(child) if key == "layout" else values.expression(child)
        for key, child in table.children.items()
        if key not in ("loop", "size")
    }
    size = table.optional("size", values.expression) or parse(name, node.key_where)
    return TiledAxis(name, size, keys, is_loop, node.key_where)


def _read_layout(node: Node) -> Expr:
    if node.text() in LAYOUTS:
        return parse(repr(node.text()), node.where, verbatim=False)
    return values.expression(node)


def read_tile(name: str, space: str, node: Node, top_keys: Collection[str]) -> Tile:
    """Read `{ tile = "f32[m, n]", ... }`, or just the text of `tile`."""
    declaration = node
    keys = {}
    if not isinstance(node.value, str):
        table = node.table(SHARED_TILE_KEYS if space == "shared" else REGISTER_TILE_KEYS, top_keys)
        for key, child in table.children.items():
            if key != "tile":
                keys[key] = values.expression(child)
        declaration = table.need("tile", '"f32[m, n]"')
    dtype, shape = _read_declaration(declaration)
    return Tile(name, space, dtype, shape, keys, node.key_where)


def _read_declaration(node: Node) -> tuple[Word, tuple[Expr, ...]]:
    match = re.fullmatch(r"(?s)\s*(?P<dtype>[\w.]+)\s*\[(?P<sizes>.*)\]\s*", node.text())
    if not match:
        raise node.error("cannot read this tile", "write `f32[n]` or `T[m, n]`")

    def word(group: str) -> Word:
        return Word(match[group], node.where.within(match.start(group), len(match[group])))

    shape = parse_list(word("sizes"))
    if not 1 <= len(shape) <= 2:
        raise node.error(f"a tile has one or two axes, and this has {len(shape)}")
    return word("dtype"), shape
