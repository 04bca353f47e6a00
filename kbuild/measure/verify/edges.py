"""Cases that kbuild adds: sizes on each side of the recipe's own tile and block values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case, Data

_WARP = 32
_LARGEST_TILE = 1 << 16
_MOST_TILES = 8
_MOST_ELEMENTS = 1 << 19  # in any one buffer
_MOST_THREADS = 1 << 17  # in any one launch
_SEARCH = 256  # how far from a tile's edge to look for a size that `require` allows


def tile_sizes(plans: Sequence[Plan]) -> list[int]:
    """The blocks' sizes, the compile-time integers, and what a block covers at so many a thread."""
    constants = {
        value
        for name, value in plans[0].config.constants.items()
        if type(value) is int and name != "arch" and not name.startswith("tiling.")
    }
    blocks = {
        size
        for plan in plans
        for step in plan.launches
        for size in (*step.block, math.prod(step.block))
    }
    factors = [int(value) for value in constants - blocks if 1 < int(value) <= _WARP]
    covered = {
        block * factor for block in blocks - {1} for factor in (*factors, math.prod(factors))
    }
    ranked = [*sorted(blocks), *sorted(map(int, constants)), *sorted(covered, reverse=True), _WARP]
    return [size for size in dict.fromkeys(ranked) if 1 < size <= _LARGEST_TILE][:_MOST_TILES]


def axis_tiles(plans: Sequence[Plan], dimension: str) -> list[int]:
    """The tiles of a `[tiling]` axis that is this dimension, unless they vary with the shape."""
    config = plans[0].config
    axes = config.recipe.tiling.axes if config.recipe.tiling else ()
    found = [
        config.constants.get(f"tiling.{axis.name}.{key}")
        for axis in axes
        if axis.size.text == dimension and f"tiling.{axis.name}.block" in config.constants
        for key in ("vector", "thread", "warp", "block")
    ]
    return [int(size) for size in found if size]


def _work(plan: Plan) -> tuple[int, int]:
    elements = max((buffer.size for buffer in plan.buffers.values()), default=0)
    return elements, max((math.prod(step.grid + step.block) for step in plan.launches), default=0)


def edge_cases(
    plans: Sequence[Plan], fixed: Collection[str], plan_for: Callable[[Case], Plan | None]
) -> list[Case]:
    """Vary each dimension that is not `fixed`, from the smallest case whose sizes all exceed 1.

    `plan_for` gives None for a case that the recipe does not allow.
    """
    if not plans:
        return []
    dimensions = plans[0].config.recipe.dimensions

    def rank(plan: Plan) -> tuple[int, int, int]:
        has_own_data = any(isinstance(value, Data) for value in plan.case.values())
        return (
            has_own_data,
            -min([2, *(int(plan.values[name]) for name in dimensions)]),
            plan.bytes_moved,
        )

    smallest = min(plans, key=rank)
    base = dict(smallest.case)

    def is_small(plan: Plan) -> bool:
        """Whether it is quick to run, or at least not much larger than the recipe's own case."""
        most = map(max, (_MOST_ELEMENTS, _MOST_THREADS), (2 * n for n in _work(smallest)))
        return all(n <= limit for n, limit in zip(_work(plan), most, strict=True))

    @cache
    def fits(name: str, size: int) -> bool:
        plan = plan_for({**base, name: size}) if size > 0 else None
        return plan is not None and is_small(plan)

    def candidates(name: str) -> Iterator[int]:
        for tile in (1, *(axis_tiles(plans, name) or tile_sizes(plans))):
            yield tile
            for step in (-1, 1):
                nearby = range(tile + step, tile + step * min(tile + 1, _SEARCH), step)
                yield next((size for size in nearby if fits(name, size)), 2 * tile)

    cases: list[Case] = [plan.case for plan in plans]
    for name in dimensions:
        for size in sorted(set(candidates(name))) if name not in fixed else ():
            if fits(name, size) and (case := {**base, name: size}) not in cases:
                cases.append(case)
    return cases[len(plans) :]
