"""The cases next to a plan, with one size or alignment changed, and what each costs to run."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kbuild.measure.verify.edges import (
    PlanFor,
    largest_buffer,
    largest_launch,
    rank_as_base,
    stated_tile_sizes,
)
from kbuild.plan.plan import Plan
from kbuild.recipe.model import Case, Data, LaunchSpec, Word
from kbuild.runtime.rounding import round_up
from kbuild.runtime.strides import is_stride_name
from kbuild.runtime.work import ALIGNMENT

QUICK = 1 << 16  # A case of this cost is not worth making smaller.

_STEPS_IN_AN_ELEMENT = 32  # A multiply-add costs far less than making and checking an element.
_TILE = 128
_TELLING_SIZE = 1500
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256, 1024)


def cost(plan: Plan) -> int:
    """Estimate the work of checking a plan, in elements. It is the same on every machine."""
    sizes = [int(plan.values[name]) for name in plan.config.recipe.dimensions]
    steps = max(math.prod(sizes), int(plan.flops or 0) // 2, _steps_in_whole_tiles(plan, sizes))
    return max(largest_buffer(plan), largest_launch(plan), steps // _STEPS_IN_AN_ELEMENT)


def _steps_in_whole_tiles(plan: Plan, sizes: list[int]) -> int:
    """A kernel computes whole tiles, however empty they are. Return 0 if it has none."""
    config = plan.config
    if config.recipe.tile_sizes:
        tiles = (max(stated_tile_sizes(config, n), default=1) for n in config.recipe.dimensions)
        return math.prod(map(round_up, sizes, tiles))
    if plan.flops and len(sizes) >= 3:  # It is taken for a product of its three largest sizes.
        return math.prod(max(size, _TILE) for size in sorted(sizes)[-3:])
    return 0


def rank_for_search(plan: Plan) -> tuple[object, ...]:
    """Prefer a plain case that is quick, and yet large enough for a fault to show."""
    return *rank_as_base(plan)[:-1], abs(math.log(max(1, largest_buffer(plan)) / _TELLING_SIZE))


def without_strides(case: Case) -> Case:
    """A stride is written for its case's own sizes, so a case with other sizes starts dense."""
    return {name: value for name, value in case.items() if not is_stride_name(name)}


def resized(base: Plan, dimension: str, least: int, plan_for: PlanFor) -> Plan | None:
    """Return `base` at the size `least`, or else at a nearby larger one that `require` allows."""
    own = max(1, int(base.values[dimension]))
    multiples = (round_up(least, step) for step in (1, *_MULTIPLES, own))
    for size in sorted({*multiples, 1 << (least - 1).bit_length()}):
        if plan := plan_for({**without_strides(base.case), dimension: size}):
            return plan
    return None


def scaled_down(plan: Plan, plan_for: PlanFor) -> Plan:
    """Halve the largest dimensions until the plan is quick, as long as its launches stay."""

    def launches(plan: Plan) -> list[LaunchSpec]:
        return [launch.spec for launch in plan.launches]

    dimensions = list(plan.config.recipe.dimensions)
    while dimensions and cost(plan) > QUICK:
        name = max(dimensions, key=lambda name: int(plan.values[name]))
        smaller = resized(plan, name, max(2, int(plan.values[name]) // 2), plan_for)
        is_smaller = smaller and int(smaller.values[name]) < int(plan.values[name])
        if smaller and is_smaller and launches(smaller) == launches(plan):
            plan = smaller
        else:
            dimensions.remove(name)
    return plan


def alignments_of(plan: Plan) -> dict[str, int]:
    """Return the alignment, in bytes, of each argument that the case moves off its boundary."""
    return {
        buffer.name: math.gcd(ALIGNMENT, buffer.offset_bytes)
        for buffer in plan.arguments
        if buffer.offset_bytes % ALIGNMENT
    }


def with_alignments(plan: Plan, alignments: Mapping[str, int]) -> Case:
    """Return the plan's case with each of these buffers aligned to that many bytes, and no more."""
    case = dict(plan.case)
    for name, alignment in alignments.items():
        buffer = plan.buffers[name]
        own = case.pop(name, None)
        source = own.source if isinstance(own, Data) else Word("auto", buffer.arg.where)
        offset = alignment % ALIGNMENT // buffer.dtype.size
        if offset or source.text != "auto":
            case[name] = Data(source, offset)
    return case


def powers_of_two(least: int, limit: int) -> list[int]:
    """Return `least` and its doubles, while they are below `limit`."""
    return [least << bits for bits in range(limit.bit_length()) if least << bits < limit]
