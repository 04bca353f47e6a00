"""Say what the wrong elements of an output have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kbuild.device.protocol import Array
from kbuild.runtime.dtypes import DType

_LEAST_FILL = 0.6  # of a region that must be wrong. The rest may be right by chance.
_LEAST_TILE = 8
_LONGEST_PERIOD = 1024
_LEAST_EVIDENCE = 4  # elements that must agree on a factor, a shift or the like
_SAMPLE = 4096
_ORDINALS = {2: "second", 3: "third", 4: "fourth", 8: "eighth"}


def describe_places(places: Array, shape: Sequence[int]) -> str:
    """Describe flat indices, as in "columns 64 to 127 of every row". Return "" for no pattern."""
    size = math.prod(shape)
    if size == 1 or places.size == size:
        return ""
    nouns = _axis_nouns(len(shape))
    indices = [np.flatnonzero(np.bincount(each)) for each in np.unravel_index(places, shape)]
    phrases = [_describe_axis(*axis) for axis in zip(indices, shape, nouns, strict=True)]
    region = math.prod(each.size for each in indices)
    is_ragged = len(shape) > 1 and places.size < region
    if is_ragged and (flat := _describe_axis(places, size, "element")):
        return f"in row-major order, the wrong elements are {flat}"
    if region < size and places.size >= _LEAST_FILL * region and all(phrases):
        named = [phrase for phrase, length in zip(phrases, shape, strict=True) if length > 1]
        while len(named) > 1 and named[-1].startswith("every ") and "(" not in named[-1]:
            named.pop()  # "the last row" needs no "every column of"
        text = " of ".join(reversed(named))
        if places.size == 1:  # The message has its index already.
            return "it is the last element" if places[0] == size - 1 else ""
        return f"the wrong elements are {'' if places.size == region else 'all within '}{text}"
    if len(shape) > 1 and (side := _side_of_diagonal(places, shape)):
        return f"the wrong elements are all {side} the diagonal"
    for each, length, noun in zip(indices, shape, nouns, strict=True):
        span = np.arange(each[0], each[-1] + 1)
        # Scattered elements would hardly all fall into so small a part.
        if (span.size / length) ** (places.size - 2) < 1e-4:
            return f"the wrong elements are all within {_describe_axis(span, length, noun)}"
    return ""


def _axis_nouns(rank: int) -> list[str]:
    if rank == 1:
        return ["element"]
    return [*(f"axis-{axis} slice" for axis in range(rank - 2)), "row", "column"]


def _describe_axis(indices: Array, length: int, noun: str) -> str:
    """Describe sorted, distinct indices along one axis, or return "" if they are irregular."""
    first, last, count = int(indices[0]), int(indices[-1]), indices.size
    if count == length:
        return f"every {noun}"
    if count == 1:
        ends = {0: f"the first {noun}", length - 1: f"the last {noun}"}
        return ends.get(first, f"{noun} {first}")
    if last - first + 1 == count:
        text = f"{noun}s {first} to {last}"
        tile = 1 << (count - 1).bit_length()  # the smallest tile that holds them
        if last == length - 1 and first % max(tile, _LEAST_TILE) == 0:
            return f"{text} (the last tile only)"
        return text
    if periodic := _describe_period(indices, length, noun):
        return periodic
    if count <= 3:
        return f"{noun}s {', '.join(map(str, indices[:-1]))} and {last}"
    return ""


def _describe_period(indices: Array, length: int, noun: str) -> str:
    starts = indices[np.flatnonzero(np.diff(indices) > 1) + 1]  # of each run but the first
    gaps = np.diff(starts if starts.size > 1 else [indices[0], *starts])
    steps, counts = np.unique(gaps, return_counts=True)
    period = int(steps[counts.argmax()])
    if period > _LONGEST_PERIOD:
        return ""
    offsets = np.flatnonzero(np.bincount(indices % period))
    low, high = int(offsets[0]), int(offsets[-1])
    expected = sum(len(range(offset, length, period)) for offset in offsets)
    is_one_run = high - low + 1 == offsets.size < period
    if not is_one_run or indices.size < max(0.9 * expected, 3):
        return ""
    if low == high and period in _ORDINALS:
        return f"every {_ORDINALS[period]} {noun} (from {low})"
    run = f"{noun} {low}" if low == high else f"{noun}s {low} to {high}"
    return f"{run} in each group of {period}"


def _side_of_diagonal(places: Array, shape: Sequence[int]) -> str:
    *_, rows, columns = np.unravel_index(places, shape)
    if np.unique(rows).size < _LEAST_EVIDENCE or np.unique(columns).size < _LEAST_EVIDENCE:
        return ""
    if np.all(rows == columns):
        return "on"
    if places.size < _LEAST_TILE * 2 or shape[-1] != shape[-2]:
        return ""
    if np.all(rows < columns):
        return "above"
    return "below" if np.all(rows > columns) else ""


def describe_values(places: Array, got: Array, wanted: Array, dtype: DType) -> str:
    """Describe how the values at `places` relate to the wanted ones. Return "" for no pattern."""
    if places.size < _LEAST_EVIDENCE:
        return ""
    places = places[:: places.size // _SAMPLE + 1]
    have, want = (array.take(places).astype(np.float64) for array in (got, wanted))
    with np.errstate(all="ignore"):
        if np.isnan(have).all():
            return "every wrong value is NaN"
        if np.all(have == have[0]):
            return f"every wrong value is {have[0]:.9g}"
        if np.unique(want).size < _LEAST_EVIDENCE or not np.isfinite(have - want).all():
            return ""
        step = 2.0 ** (1 - dtype.precision) * np.abs(want) if dtype.kind == "float" else 1
        if places.size >= _LEAST_TILE and np.all(np.abs(have - want) <= step):
            return _describe_bias(have, want)
        roundoff = 2.0 ** -min(dtype.precision, 18) if dtype.kind == "float" else 0.0
        slack = 2 * roundoff * (np.abs(have) + np.median(np.abs(want)))

        def fits(values: Array) -> bool:
            """Return whether `values` explain the results far better than the wanted ones do."""
            error = np.abs(have - values)
            return bool(np.all(error <= slack) and 4 * error.sum() < np.abs(have - want).sum())

        if fits(want * (factor := np.median(have[want != 0] / want[want != 0]))):
            return f"each wrong value is {factor:.6g} times the wanted one"
        if fits(want + (shift := np.median(have - want))):
            return f"each wrong value is the wanted one {'+-'[int(shift < 0)]} {abs(shift):.6g}"
        for distance, where in _neighbours(wanted.shape).items():
            if fits(wanted.take(places + distance, mode="clip")):
                return f"each wrong value is the one wanted {where}"
        if wanted.ndim > 1 and fits(wanted.swapaxes(-1, -2).take(places)):
            return "the result is transposed"
    return ""


def _neighbours(shape: Sequence[int]) -> dict[int, str]:
    found = {1: "in the next element", -1: "in the element before"}
    if len(shape) > 1 and shape[-1] > 1:
        found.update({shape[-1]: "in the next row", -shape[-1]: "in the row before"})
    return found


def _describe_bias(have: Array, want: Array) -> str:
    directions = {
        "toward zero": np.abs(have) < np.abs(want),
        "away from zero": np.abs(have) > np.abs(want),
        "down": have < want,
        "up": have > want,
    }
    for direction, holds in directions.items():
        if holds.all():
            return f"each wrong value is off by one step, as if it were rounded {direction}"
    return ""
