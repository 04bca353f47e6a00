"""Default data that is far from the usual: large, tiny, off-centre, on ties, at a type's ends."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.data import as_stored, entropy_of, source_of
from kbuild.measure.verify.quantities import is_quantity
from kbuild.plan.plan import Buffer, Plan

# A case gets the wide data if its buffers have so few elements, or if it is within its share of the
# second number. So a recipe with a single large case still gets it.
_SMALL_CASE = 1 << 12
_ELEMENTS_FOR_ALL_CASES = 1 << 20

_LEAST_LARGE_EXPONENT = 5
_FACTOR_EXPONENT = 8
_TINY_EXPONENT = -20
_MEAN = 1000


@dataclass(frozen=True)
class WideData:
    name: str  # as a failure shows it
    largest_exponent: int = 0


# These reach past the range of f16, and past that of i32. An exponential of the latter is too much
# for any kernel that scales its argument first, as `exp2(x * c - max * c)` does.
LARGE = WideData("large values", 17)
HUGE = WideData("huge values", 34)
TINY = WideData("tiny values")
HIGH_MEAN = WideData("a large mean")
LOW_MEAN = WideData("a large negative mean")
TIES = WideData("rounding ties and zeros")
ENDS = WideData("the ends of its type")


def suits_wide_data(plan: Plan) -> bool:
    """Return whether a case is neither too large for the wide data nor empty."""
    size = max(buffer.size for buffer in plan.arguments)
    share = _ELEMENTS_FOR_ALL_CASES // max(len(plan.config.recipe.cases), 1) ** 3
    return size <= max(_SMALL_CASE, share) and any(buffer.size for buffer in plan.outputs)


def kinds_for(plan: Plan, arithmetic: Arithmetic) -> list[WideData]:
    """Return the kinds of wide data that a case gets."""
    if not suits_wide_data(plan):
        return []
    kinds = (LARGE if arithmetic.has_exponential else HUGE, LOW_MEAN, HIGH_MEAN, TINY, TIES, ENDS)
    return [kind for kind in kinds if _buffers_for(kind, plan)]


def _buffers_for(kind: WideData, plan: Plan) -> list[Buffer]:
    free = [each for each in plan.inputs if each.size and source_of(each, "auto") == "auto"]
    if kind is ENDS:
        return [each for each in free if each.dtype.kind == "int" and is_quantity(each, plan)]
    floats = sorted((each for each in free if each.dtype.kind == "float"), key=lambda b: -b.size)
    # One large mean is enough, and a product of two would be ill-conditioned.
    return floats[:1] if kind in (HIGH_MEAN, LOW_MEAN) else floats


def domain_hint(names: Iterable[str]) -> str:
    data = ", ".join(f'{name} = "normal"' for name in names)
    return (
        "the usual data passed. If the kernel is not meant for such values, state its domain in the"
        f" recipe, as in data = {{ {data} }}, or with an expression such as"
        ' "rng.uniform(-10, 10, shape)"'
    )


def wide_inputs(plan: Plan, kind: WideData, round_: int) -> dict[str, Array]:
    """Make the inputs that get this kind of data."""
    buffers = _buffers_for(kind, plan)
    made = {}
    for buffer in buffers:
        top = kind.largest_exponent
        if len(buffers) > 1 and (kind is LARGE or buffer is not buffers[0]):
            top = min(top, _FACTOR_EXPONENT)  # They may be multiplied.
        rng = np.random.default_rng(entropy_of(plan, buffer, round_))
        if kind is ENDS:
            values = _ends(rng, buffer)
        else:
            values = _ties(rng, buffer, plan) if kind is TIES else _floats(rng, buffer, kind, top)
            values = np.clip(values, -buffer.dtype.largest, buffer.dtype.largest)
        made[buffer.name] = as_stored(buffer, values.astype(buffer.dtype.numpy))
    return made


def _floats(rng: np.random.Generator, buffer: Buffer, kind: WideData, top: int) -> Array:
    dtype = buffer.dtype
    normal = rng.standard_normal(buffer.shape)
    if top:
        top = min(top, int(np.log2(dtype.largest)) - 1)
        return np.asarray(normal * 2.0 ** rng.uniform(_LEAST_LARGE_EXPONENT, top, buffer.shape))
    if kind is TINY:
        return np.asarray(normal * 2.0 ** max(_TINY_EXPONENT, dtype.least_exponent + 3))
    mean = min(_MEAN, 2**dtype.precision)  # beyond that, the type would lose the spread
    return np.asarray(normal + (mean if kind is HIGH_MEAN else -mean))


def _ties(rng: np.random.Generator, buffer: Buffer, plan: Plan) -> Array:
    """Return zeros, halves of integers, and numbers halfway between two of a narrow output's."""
    signs = rng.choice([-1.0, 0.0, 1.0], buffer.shape, p=[7 / 16, 1 / 8, 7 / 16])
    # The finer ones become halves when a kernel multiplies them by a power of two.
    halves = rng.integers(1, 17, buffer.shape) / 2.0 ** rng.integers(-4, 9, buffer.shape).clip(1)
    narrow = [b.dtype.precision for b in plan.outputs if 0 < b.dtype.precision < 24]
    if not narrow:
        return np.asarray(signs * halves)
    steps = 2.0 ** (rng.choice(narrow, buffer.shape) - 1)
    between = 1 + (np.floor(rng.random(buffer.shape) * steps) + 0.5) / steps
    return np.asarray(signs * np.where(rng.random(buffer.shape) < 0.5, halves, between))


def _ends(rng: np.random.Generator, buffer: Buffer) -> Array:
    """Return the two ends and their neighbours, and numbers of every magnitude between them."""
    least, most = buffer.dtype.limits
    dtype = buffer.dtype.numpy
    special = np.array([least, least, least + 1, most - 1, most, most, 1, 2], dtype)
    anywhere = rng.integers(least, most, buffer.shape, dtype, endpoint=True)
    shifts = rng.integers(0, 8 * dtype.itemsize, buffer.shape) * rng.integers(0, 2, buffer.shape)
    anywhere >>= shifts.astype(dtype)
    return np.where(rng.random(buffer.shape) < 0.5, rng.choice(special, buffer.shape), anywhere)
