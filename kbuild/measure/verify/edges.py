"""Cases that kbuild adds: sizes on each side of the recipe's own tile and block values."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache

from kbuild.plan.config import Config
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case, Data
from kbuild.runtime.strides import is_stride_name

EDGE_SIZE = "an edge size"

PlanFor = Callable[[Case], Plan | None]  # gives None for a case that the recipe does not allow


class LimitedPlanner:
    """A PlanFor that gives None once it has been asked for `most` cases."""

    def __init__(self, plan_for: PlanFor, most: int) -> None:
        self._plan_for = plan_for
        self.plans_left = most

    def __call__(self, case: Case) -> Plan | None:
        self.plans_left -= 1
        return self._plan_for(case) if self.plans_left >= 0 else None


_WARP = 32
_LARGEST_TILE = 1 << 16
_MAX_GUESSES = 8
_MAX_ELEMENTS = 1 << 19  # in any one buffer
_MAX_THREADS = 1 << 17  # in any one launch
_FEW_PROBLEMS = 17
_SEARCH = 256  # how far from a tile's edge to look for a size that `require` allows


def edge_cases(plans: Sequence[Plan], fixed: Collection[str], plan_for: PlanFor) -> list[Case]:
    """Vary each dimension that is not `fixed`, from the smallest case whose sizes all exceed 1."""
    if not plans:
        return []
    base = min(plans, key=rank_as_base)
    # A stride is written for its case's own sizes.
    dense = {
        name: value
        for name, value in base.case.items()
        if name in fixed or not is_stride_name(name)
    }
    # An added case must be quick to run, or at least not much larger than the recipe's own.
    max_elements = max(_MAX_ELEMENTS, 2 * largest_buffer(base))
    max_threads = max(_MAX_THREADS, 2 * largest_launch(base))

    @cache
    def plan_at(dimension: str, size: int) -> Plan | None:
        return plan_for({**dense, dimension: size}) if size > 0 else None

    def is_usable(dimension: str, size: int) -> bool:
        plan = plan_at(dimension, size)
        if plan is None:
            return False
        return largest_buffer(plan) <= max_elements and largest_launch(plan) <= max_threads

    def first_allowed(dimension: str, sizes: Iterable[int], otherwise: int) -> int:
        return next((size for size in sizes if plan_at(dimension, size)), otherwise)

    def candidates(dimension: str) -> Iterator[int]:
        """Yield each tile size, and the nearest allowed size on either side or else its double."""
        tiles = _tile_sizes(plans, dimension)
        for tile in (1, *tiles):
            yield tile
            for step in (-1, 1):
                nearby = range(tile + step, tile + step * min(tile + 1, _SEARCH), step)
                yield first_allowed(dimension, nearby, 2 * tile)
        # A carry, or a pair of buffers that take turns, may go wrong only on the third tile.
        largest = max(int(plan.values[dimension]) for plan in plans)
        for tile in sorted((tile for tile in tiles if 2 * tile >= largest), reverse=True):
            third = range(2 * tile + 1, 2 * tile + min(tile, _SEARCH))
            if is_usable(dimension, size := first_allowed(dimension, third, 3 * tile)):
                yield size
                return

    own_cases = [plan.case for plan in plans]
    added: list[Case] = []
    for dimension in base.config.recipe.dimensions:
        if dimension in fixed:
            continue
        sizes = [size for size in sorted(set(candidates(dimension))) if is_usable(dimension, size)]
        if _counts_whole_problems(base, dimension, plan_at):
            sizes = [size for size in sizes if size <= _FEW_PROBLEMS or size == sizes[-1]]
        for size in sizes:
            case = {**dense, dimension: size}
            if case not in own_cases and case not in added:
                added.append(case)
    return added


def _counts_whole_problems(
    base: Plan, dimension: str, plan_at: Callable[[str, int], Plan | None]
) -> bool:
    """Return whether a dimension, such as a batch or heads, gives each index blocks of its own.

    No tile has an edge along it. Where the recipe states `flops`, each of those problems is also
    slow to check, since it costs the arithmetic of a whole tile however small it is.
    """
    shapes = [[size.text for size in buffer.arg.shape or ()] for buffer in base.arguments]
    rank = max(map(len, shapes), default=0)
    if not base.flops or not all(dimension in axes[:-2] for axes in shapes if len(axes) == rank):
        return False
    plans = [plan_at(dimension, size) for size in (1, 2, 3)]
    threads = [largest_launch(plan) if plan else 0 for plan in plans]
    return threads[0] > 0 and threads[1:] == [2 * threads[0], 3 * threads[0]]


def rank_as_base(plan: Plan) -> tuple[bool, int, int, int]:
    """Prefer default data, then no size of 0 or 1, then many buffers given, then a small case."""
    has_own_data = any(isinstance(value, Data) for value in plan.case.values())
    sizes = [int(plan.values[name]) for name in plan.config.recipe.dimensions]
    least_size = min([2, *sizes])
    return has_own_data, -least_size, -len(plan.buffers), plan.bytes_moved


def largest_buffer(plan: Plan) -> int:
    return max((buffer.size for buffer in plan.buffers.values()), default=0)


def largest_launch(plan: Plan) -> int:
    return max((math.prod(launch.grid + launch.block) for launch in plan.launches), default=0)


def stated_tile_sizes(config: Config, dimension: str) -> list[int]:
    stated = config.recipe.tile_sizes.get(dimension, ())
    scope = config.scope()
    for size in stated:
        scope.need_known(size, "as a tile size")
    return [scope.integer(size, f"a tile size of `{dimension}`", least=1) for size in stated]


def _tile_sizes(plans: Sequence[Plan], dimension: str) -> list[int]:
    config = plans[0].config
    if dimension in config.recipe.tile_sizes:
        return stated_tile_sizes(config, dimension)
    schedule = config.recipe.schedule
    if schedule and (sizes := schedule.edge_sizes(dimension, config.constants)):
        return sizes
    return _guess_tile_sizes(plans)


def _guess_tile_sizes(plans: Sequence[Plan]) -> list[int]:
    """Return the likeliest tile sizes, best first.

    They are the blocks' sizes, then the compile-time integers, then what a block covers if a small
    one of those integers is its number of elements for each thread.
    """
    config = plans[0].config
    constants = {
        int(value)
        for name, value in config.constants.items()
        if type(value) is int and name != "arch" and config.recipe.lists_let(name)
    }
    blocks = {
        size
        for plan in plans
        for launch in plan.launches
        for size in (*launch.block, math.prod(launch.block))
    }
    per_thread = [value for value in constants - blocks if 1 < value <= _WARP]
    per_thread.append(math.prod(per_thread))
    covered = {block * count for block in blocks - {1} for count in per_thread}
    ranked = [*sorted(blocks), *sorted(constants), *sorted(covered, reverse=True), _WARP]
    return [size for size in dict.fromkeys(ranked) if 1 < size <= _LARGEST_TILE][:_MAX_GUESSES]
