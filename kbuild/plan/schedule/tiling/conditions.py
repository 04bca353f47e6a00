"""What a `[tiling]`'s numbers must satisfy, as conditions whose messages show the arithmetic.

`$name` stands for `tiling.name`, and a message shows the value of each `{expression}`. Verdicts'
keys hash these tests and messages, so a change to one makes users verify their tiled kernels again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kbuild.hardware.target import Arch, default_target
from kbuild.plan.schedule.shorthand import Shorthand
from kbuild.plan.schedule.tiling.parts import LAYOUTS, Tile, TiledAxis
from kbuild.recipe.model import Condition

if TYPE_CHECKING:
    from kbuild.plan.schedule.tiling.schedule import Tiling

BAD_LAYOUT = '`layout` must be "strided" or "blocked"'
_MAX_REGISTERS = 255
_need = Shorthand("tiling").condition


def conditions(tiling: Tiling, arch: Arch) -> Iterator[Condition]:
    for axis in tiling.axes:
        yield from _axis_conditions(axis)
    for tile in tiling.tiles:
        if tile.space == "registers":
            yield _vector_condition(tile)
        else:
            yield from _shared_tile_conditions(tile)
    yield from _hardware_limits(tiling, arch)


def _axis_conditions(axis: TiledAxis) -> Iterator[Condition]:
    own = f"${axis.name}"
    along = f"along `{axis.name}`"
    for key in ("block", "warp", "thread", "vector", "unroll"):
        if key in axis.keys:
            message = f"`{key}` must be at least 1, and is {{{own}.{key}}} {along}"
            yield _need(f"{own}.{key} >= 1", axis.keys[key].where, message)

    # Each level must divide the one above it. A vector divides a thread's tile, even its default.
    levels = [key for key in ("block", "warp", "thread", "vector") if key in axis.keys]
    if "vector" in levels and "thread" not in levels:
        levels.insert(-1, "thread")
    for outer, inner in itertools.pairwise(levels):
        large = f"{own}.{outer}"
        small = f"{own}.{inner}"
        piece = "vector" if inner == "vector" else f"{inner} tile"
        message = (
            f"{along}, the {outer} tile of {{{large}}} is not a multiple of the {piece} of"
            f" {{{small}}}: {{{large}}} = {{{large} // {small}}} x {{{small}}}"
            f" + {{{large} % {small}}}"
        )
        yield _need(f"{large} % {small} == 0", axis.keys.get(inner, axis.size).where, message)
    if vector := axis.keys.get("vector"):
        message = f"`vector` must be a power of two, and is {{{own}.vector}} {along}"
        yield _need(f"{own}.vector == next_pow2({own}.vector)", vector.where, message)
    if layout := axis.keys.get("layout"):
        message = f'{BAD_LAYOUT}, and is "{{{own}.layout}}"'
        yield _need(f"{own}.layout in {LAYOUTS}", layout.where, message)
    yield _need(f"{own}.size >= 0", axis.size.where, f"the size {along} is {{{own}.size}}")


def _vector_condition(tile: Tile) -> Condition:
    elements = f"${tile.shape[-1]}.vector"
    nbytes = f"{elements} * sizeof({tile.dtype.text})"
    message = (
        f"a vector of `{tile.name}` has {{{elements}}} elements, {{{nbytes}}} bytes; the most is 16"
    )
    return _need(f"{nbytes} <= 16", tile.where, message)


def _shared_tile_conditions(tile: Tile) -> Iterator[Condition]:
    own = f"${tile.name}"
    name = f"`{tile.name}`"
    message = f"{name} is {{{own}.rows}} x {{{own}.cols}}, which is empty"
    yield _need(f"min({own}.rows, {own}.cols) >= 1", tile.where, message)
    for key, least in (("stages", 1), ("pad", 0)):
        if key in tile.keys:
            message = f"`{key}` must be at least {least}, and is {{{own}.{key}}}"
            yield _need(f"{own}.{key} >= {least}", tile.keys[key].where, message)
    if swizzle := tile.keys.get("swizzle"):
        span = f"{own}.swizzle"
        for test, message in (
            (f"{span} in (32, 64, 128)", f"`swizzle` is 0, 32, 64 or 128 bytes, not {{{span}}}"),
            (f"{own}.pad == 0", f"{name} can have padding or a swizzle, and has both"),
            (
                f"{own}.row_bytes % {span} == 0",
                f"a row of {name} has {{{own}.cols}} x {{sizeof({tile.dtype.text})}}"
                f" = {{{own}.row_bytes}} bytes, not a multiple of its swizzle of {{{span}}}",
            ),
            (
                f"{own}.rows % 8 == 0",
                f"a swizzle repeats every 8 rows, and {name} has {{{own}.rows}}",
            ),
        ):
            yield _need(f"{span} == 0 or {test}", swizzle.where, message)


def _hardware_limits(tiling: Tiling, arch: Arch) -> Iterator[Condition]:
    card = default_target(arch)

    def quotients(level: str) -> str:
        """Return text such as `(128 / 8) x (64 / 4)`: the threads along each spread axis."""
        return " x ".join(
            f"({{${axis.name}.{level}}} / {{${axis.name}.thread}})" for axis in tiling.spread
        )

    if warp := tiling.spread[0].keys.get("warp"):
        message = f"a warp has 32 lanes, and its tile takes {quotients('warp')} = {{$lanes}}"
        yield _need("$lanes == 32", warp.where, message)
    message = (
        f"the block tile takes {quotients('block')} = {{$threads}} threads,"
        f" over the limit of {card.threads_per_block}"
    )
    yield _need(f"$threads <= {card.threads_per_block}", tiling.where, message)
    if in_registers := [tile for tile in tiling.tiles if tile.space == "registers"]:
        terms = " + ".join(f"{{${tile.name}.registers}} (`{tile.name}`)" for tile in in_registers)
        message = f"a thread's tiles take {terms} registers, and it has at most {_MAX_REGISTERS}"
        yield _need(f"$registers < {_MAX_REGISTERS}", in_registers[0].where, message)
        message = (
            "the register tiles take {$threads} threads x {$registers} = {$threads * $registers}"
            f" registers, which leaves none of an SM's {card.registers_per_sm}"
        )
        yield _need(
            f"$threads * $registers < {card.registers_per_sm}", in_registers[0].where, message
        )
    if in_shared := [tile for tile in tiling.tiles if tile.space == "shared"]:
        terms = " + ".join(
            f"{{${tile.name}.stages}} x {{${tile.name}.stage_bytes}} (`{tile.name}`)"
            for tile in in_shared
        )
        message = (
            f"the shared tiles take {terms} = {{$smem}} bytes once aligned,"
            f" over {arch}'s limit of {card.shared_per_block} for a block"
        )
        yield _need(f"$smem <= {card.shared_per_block}", in_shared[0].where, message)
