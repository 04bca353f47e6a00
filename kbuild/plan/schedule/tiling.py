"""Lower `[tiling]` to lets, conditions and launches. `$name` stands for `tiling.name`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from kbuild.base.errors import Location, RecipeError, suggest
from kbuild.hardware.target import Arch, default_target
from kbuild.recipe.expr import Expr, parse
from kbuild.recipe.model import LAYOUTS, Axis, Condition, LaunchSpec, Recipe, Tile, Tiling
from kbuild.recipe.scope import Scope

_MOST_REGISTERS = 255
_BULK_COPY_ALIGNMENT = 128


def _full(text: str) -> str:
    return text.replace("$", "tiling.")


def _expr(text: str, where: Location) -> Expr:
    return parse(_full(text), where, verbatim=False)


def _product(terms: Iterable[str]) -> str:
    return " * ".join(terms) or "1"


def lower_tiling(recipe: Recipe, constants: Scope) -> Recipe:
    tiling = recipe.tiling
    assert tiling
    lets, conditions = _written_out(tiling, Arch(int(constants.values["arch"])))
    lowered = replace(recipe, lets={**recipe.lets, **lets})
    draft = Scope(lowered, constants.values)
    known = draft.constant_names()
    _check_keys(tiling, draft, known)
    is_fixed = "tiling.threads" in known
    return replace(
        lowered,
        require=(*recipe.require, *conditions),
        launches=tuple(_launch(launch, tiling, is_fixed) for launch in recipe.launches),
    )


@lru_cache(maxsize=16)
def _written_out(tiling: Tiling, arch: Arch) -> tuple[dict[str, Expr], list[Condition]]:
    lets = {f"tiling.{name}": expr for name, expr in _lets(tiling)}
    return lets, list(_conditions(tiling, arch))


def _lets(tiling: Tiling) -> Iterator[tuple[str, Expr]]:
    for axis in tiling.axes:
        own = f"${axis.name}"
        defaults = {"unroll": f"{own}.block" if axis.is_loop else "1"}
        derived = {"tiles": f"cdiv({own}.size, {own}.block)"}
        if not axis.is_loop:
            defaults |= {"warp": f"{own}.block", "thread": "1", "vector": "1"}
            defaults["layout"] = repr(LAYOUTS[0])
            derived["threads"] = f"{own}.block // {own}.thread"
            derived["lanes"] = f"{own}.warp // {own}.thread"
        made = {key: _expr(text, axis.where) for key, text in {**defaults, **derived}.items()}
        for key, expr in {"size": axis.size, **made, **axis.keys}.items():
            yield f"{axis.name}.{key}", expr

    end, held = "0", []
    for tile in tiling.tiles:
        own, itemsize = f"${tile.name}", f"sizeof({tile.dtype.text})"
        if tile.space == "registers":
            _check_register_axes(tile, tiling)
            texts = {
                "elements": _product(f"${size}.thread" for size in tile.shape),
                "bytes": f"{own}.elements * {itemsize}",
                "registers": f"cdiv({own}.bytes, 4)",
            }
            held.append(f"{own}.registers")
        else:
            names = [axis.name for axis in tiling.axes]
            *outer, cols = (f"${s}.block" if s.text in names else f"({s})" for s in tile.shape)
            # A swizzle's pattern spans eight rows, and follows the address.
            alignment = f"max({_BULK_COPY_ALIGNMENT}, 8 * {own}.swizzle)"
            texts = {
                "rows": _product(outer),
                "cols": cols,
                "stages": "1",
                "pad": "0",
                "swizzle": "0",
                "row_bytes": f"({own}.cols + {own}.pad) * {itemsize}",
                "stage_bytes": f"round_up({own}.rows * {own}.row_bytes, 16)",
                "bytes": f"{own}.stages * {own}.stage_bytes",
                "offset": f"round_up({end}, {alignment})",
            }
            end = f"{own}.offset + {own}.bytes"
        made = {key: _expr(text, tile.where) for key, text in texts.items()}
        for key, expr in {**made, **tile.keys}.items():
            yield f"{tile.name}.{key}", expr

    totals = {
        "threads": _product(f"${axis.name}.threads" for axis in tiling.spread),
        "lanes": _product(f"${axis.name}.lanes" for axis in tiling.spread),
        "blocks": _product(f"${axis.name}.tiles" for axis in tiling.spread),
        "registers": " + ".join(held) or "0",
        "smem": end,
    }
    for name, text in totals.items():
        yield name, _expr(text, tiling.where)


def _check_register_axes(tile: Tile, tiling: Tiling) -> None:
    free = [axis.name for axis in tiling.spread]
    for size in tile.shape:
        if size.text not in free:
            message = f"a register tile lies along distinct spread axes, and `{size}` is not one"
            raise RecipeError(message, size.where, suggest(size.text, free))
        free.remove(size.text)


def _check_keys(tiling: Tiling, scope: Scope, known: set[str]) -> None:
    """What sizes a type must be an integer, and known when compiling."""
    written = [
        (f"`{key}`", expr, key == "block" and not axis.is_loop and "warp" not in axis.keys)
        for axis in tiling.axes
        for key, expr in axis.keys.items()
    ]
    for tile in tiling.tiles:
        written += [(f"`{key}`", expr, False) for key, expr in tile.keys.items()]
        blocks = {axis.name: axis.keys["block"] for axis in tiling.axes}
        for size in tile.shape if tile.space == "shared" else ():
            written.append((f"a size of `{tile.name}`", blocks.get(size.text, size), False))
        if tile.dtype.text in scope.recipe.lets.keys() - known:
            raise RecipeError(
                f"the dtype `{tile.dtype.text}` is a run-time value", tile.dtype.where
            )
    for what, expr, may_vary in written:
        if not may_vary and (late := expr.names - known):
            hint = "only `block` may, on a spread axis with no warp tile and no shared tile"
            message = f"{what} cannot depend on the run-time value `{min(late)}`"
            raise RecipeError(message, expr.where, hint)
        if what != "`layout`" and scope.kind(expr) != "int":
            hint = "`/` gives a float; use `//`" if "/" in expr.text else ""
            raise RecipeError(f"{what} must be an integer", expr.where, hint)
        if what == "`layout`" and scope.kind(expr) != "str":
            raise RecipeError(f'`layout` must be "{LAYOUTS[0]}" or "{LAYOUTS[1]}"', expr.where)


def _need(test: str, where: Location, message: str) -> Condition:
    return Condition(_expr(test, where), _full(message))


def _axis_conditions(axis: Axis) -> Iterator[Condition]:
    own, along = f"${axis.name}", f"along `{axis.name}`"
    sizes = [key for key in ("block", "warp", "thread", "vector") if key in axis.keys]
    for key in (*sizes, *axis.keys.keys() & {"unroll"}):
        message = f"`{key}` must be at least 1, and is {{{own}.{key}}} {along}"
        yield _need(f"{own}.{key} >= 1", axis.keys[key].where, message)
    if "vector" in sizes and "thread" not in sizes:
        sizes.insert(-1, "thread")
    for outer, inner in itertools.pairwise(sizes):
        large, small = f"{own}.{outer}", f"{own}.{inner}"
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
        message = f'`layout` must be "{LAYOUTS[0]}" or "{LAYOUTS[1]}", and is "{{{own}.layout}}"'
        yield _need(f"{own}.layout in {LAYOUTS}", layout.where, message)
    yield _need(f"{own}.size >= 0", axis.size.where, f"the size {along} is {{{own}.size}}")


def _tile_conditions(tile: Tile) -> Iterator[Condition]:
    own, name = f"${tile.name}", f"`{tile.name}`"
    if tile.space == "registers":
        last = f"${tile.shape[-1]}.vector"
        size = f"{last} * sizeof({tile.dtype.text})"
        message = f"a vector of {name} has {{{last}}} elements, {{{size}}} bytes; the most is 16"
        yield _need(f"{size} <= 16", tile.where, message)
        return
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


def _conditions(tiling: Tiling, arch: Arch) -> Iterator[Condition]:
    for axis in tiling.axes:
        yield from _axis_conditions(axis)
    for tile in tiling.tiles:
        yield from _tile_conditions(tile)

    def quotients(key: str) -> str:
        return " x ".join(f"({{${a.name}.{key}}} / {{${a.name}.thread}})" for a in tiling.spread)

    card, where = default_target(arch), tiling.where
    if warp := tiling.spread[0].keys.get("warp"):
        message = f"a warp has 32 lanes, and its tile takes {quotients('warp')} = {{$lanes}}"
        yield _need("$lanes == 32", warp.where, message)
    message = (
        f"the block tile takes {quotients('block')} = {{$threads}} threads,"
        f" over the limit of {card.threads_per_block}"
    )
    yield _need(f"$threads <= {card.threads_per_block}", where, message)
    if held := [tile for tile in tiling.tiles if tile.space == "registers"]:
        terms = " + ".join(f"{{${tile.name}.registers}} (`{tile.name}`)" for tile in held)
        message = f"a thread's tiles take {terms} registers, and it has at most {_MOST_REGISTERS}"
        yield _need(f"$registers < {_MOST_REGISTERS}", held[0].where, message)
        message = (
            "the register tiles take {$threads} threads x {$registers} = {$threads * $registers}"
            f" registers, which leaves none of an SM's {card.registers_per_sm}"
        )
        yield _need(f"$threads * $registers < {card.registers_per_sm}", held[0].where, message)
    if staged := [tile for tile in tiling.tiles if tile.space == "shared"]:
        terms = " + ".join(
            f"{{${tile.name}.stages}} x {{${tile.name}.stage_bytes}} (`{tile.name}`)"
            for tile in staged
        )
        message = (
            f"the shared tiles take {terms} = {{$smem}} bytes once aligned,"
            f" over {arch}'s limit of {card.shared_per_block} for a block"
        )
        yield _need(f"$smem <= {card.shared_per_block}", staged[0].where, message)


def _launch(launch: LaunchSpec, tiling: Tiling, is_fixed: bool) -> LaunchSpec:
    if launch.grid and launch.block:
        return launch
    sizes = ["$threads"] if is_fixed else [f"${a.name}.threads" for a in reversed(tiling.spread)]
    return replace(
        launch,
        grid=launch.grid or (_expr("$blocks", tiling.where),),
        block=launch.block or tuple(_expr(size, tiling.where) for size in sizes),
        smem=launch.smem or _expr("$smem", tiling.where),
    )
