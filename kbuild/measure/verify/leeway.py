"""What a gradient is allowed beyond the tolerance of any result. See docs/tolerance.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.gradient import Gradient
from kbuild.measure.verify.reference import Nudge
from kbuild.plan.plan import Buffer
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.signature import GRADIENT

# It runs the kernel again with some inputs changed, and returns its outputs.
Rerun = Callable[[Mapping[str, Array]], Mapping[str, Array]]

_F32 = DTYPES["f32"]
_HEAD_START = 6
_ROUNDING_FACTOR = 2  # a random choice of roundings may cancel where the real one does not
_MOST_AMPLIFICATION = 1024  # of a saved output's roundoff, relative to the largest gradient
_REORDERING = 2.0**-16  # of the largest result: how much the order of atomic additions may matter
_FIRST_KINK_PROBE = 2
# A kink this near to the inputs, relatively, may lie on either side of them for the kernel.
_KINK_DISTANCE = 2.0**-20
_KINK_DISTANCE_F64 = 2.0**-40


def _finite_magnitudes(array: Array) -> Array:
    magnitudes: Array = np.abs(array.astype(np.float64, copy=False))
    return magnitudes[np.isfinite(magnitudes)]


def _other_neighbours(exact: Array, rounded: Array) -> Array:
    """Return the numbers that `exact` would have become, had it been rounded the other way."""
    bits = rounded.view(f"u{rounded.itemsize}")
    near, wanted = np.abs(rounded.astype(np.float64)), np.abs(exact)
    other = (bits + (near < wanted) - (near > wanted)).astype(bits.dtype).view(rounded.dtype)
    return np.where(np.isfinite(other) & np.isfinite(rounded), other, rounded)


class Leeway:
    """It serves the outputs of one run of a backward."""

    def __init__(self, gradient: Gradient, got: Mapping[str, Array], rerun: Rerun) -> None:
        self._gradient = gradient
        self._got = got
        self._rerun = rerun
        self._reruns: dict[int, Mapping[str, Array]] = {}
        buffers = gradient.call.plan.buffers
        self._saved = [buffers[n] for n in gradient.call.saved if buffers[n].dtype.kind == "float"]
        self._saved_precision = min((each.dtype.precision for each in self._saved), default=53)
        # How many probes to make before any of the reference, which are slower and seldom needed.
        self.head_start = _HEAD_START if self._saved_precision < _F32.precision else 0

    def wanted(self, output: Buffer) -> Array:
        """Return the derivative, with the kernel's own result wherever there is none to match.

        After a NaN or an infinity in the forward, any result will do. Where the forward is finite
        and its slope is not, as for a square root at 0, the result may be 0 or not finite.
        """
        wanted = self._gradient.wanted[output.name]
        is_free = ~np.isfinite(wanted)
        if not is_free.any():
            return wanted
        got = self._got[output.name].astype(np.float64)
        call = self._gradient.call
        arrays = (*call.inputs.values(), *self._gradient.inputs.values())
        if all(np.isfinite(array).all() for array in arrays):
            is_free &= (got == 0) | ~np.isfinite(got)
        return np.where(is_free, got, wanted)

    def typical_size(self, output: Buffer) -> float:
        """Return the root mean square of the derivative."""
        magnitudes = _finite_magnitudes(self._gradient.wanted[output.name])
        return float(np.sqrt(np.mean(magnitudes**2))) if magnitudes.size else 0.0

    def probe(self, output: Buffer, number: int, places: Array, allowed: Array) -> Array:
        """Return a further error that the elements at `places` may have. Each `number` is a try."""
        extra = np.zeros(places.size)
        if self._saved and self._is_repeatable:
            extra = self._rounding_effect(output, number, places)
        if (kink_probe := number - self.head_start - _FIRST_KINK_PROBE) >= 0:
            extra[self._is_at_kink(output, kink_probe, places, allowed)] = np.inf
        return extra

    def _rounding_effect(self, output: Buffer, number: int, places: Array) -> Array:
        """Measure what the rounding of the forward's saved outputs does to the result.

        That depends on the backward's formula, which only the kernel has. So the kernel runs again
        with those outputs rounded the other way: all of them at first, and then a random half.
        """
        gradient = self._gradient
        if number not in self._reruns:
            rng = np.random.default_rng(number)
            changed = {}
            for name in (buffer.name for buffer in self._saved):
                given = gradient.inputs[name]
                rounded = given.astype(gradient.call.plan.buffers[name].dtype.numpy)
                other = _other_neighbours(gradient.call.saved[name], rounded).astype(given.dtype)
                is_changed = rng.integers(2, size=given.shape, dtype=bool) if number else True
                changed[name] = np.where(is_changed, other, given)
            self._reruns[number] = self._rerun(changed)
        first, again = (
            results[output.name].take(places).astype(np.float64)
            for results in (self._got, self._reruns[number])
        )
        effect = np.nan_to_num(np.abs(again - first), nan=0, posinf=0)
        return np.array(np.minimum(_ROUNDING_FACTOR * effect, self._most_effect(output)))

    @cached_property
    def _is_repeatable(self) -> bool:
        """A kernel whose results change from run to run must not excuse itself by that."""
        again = self._rerun({})
        for output in (each for each in self._gradient.outputs if each.name in self._got):
            first = self._got[output.name].astype(np.float64)
            change = _finite_magnitudes(again[output.name].astype(np.float64) - first)
            share = _REORDERING + 2 * 2.0**-output.dtype.precision
            if change.max(initial=0) > share * _finite_magnitudes(first).max(initial=0):
                return False
        return True

    def _most_effect(self, output: Buffer) -> float:
        gradient = self._gradient
        seeds = [array for name, array in gradient.inputs.items() if name.startswith(GRADIENT)]
        arrays = (gradient.wanted[output.name], *seeds)
        largest = max(float(_finite_magnitudes(array).max(initial=0)) for array in arrays)
        return largest * min(_MOST_AMPLIFICATION * 2.0**-self._saved_precision, 1)

    @cached_property
    def _reweighted(self) -> Gradient:
        return self._gradient.reweighted()

    def _is_at_kink(self, output: Buffer, number: int, places: Array, allowed: Array) -> Array:
        """Return where the derivative jumps, as it does for a ReLU at 0 or a tie for a maximum."""
        precision = output.dtype.precision
        distance = _KINK_DISTANCE_F64 if precision > _F32.precision else _KINK_DISTANCE
        size = (-1) ** number * distance  # each direction is tried both ways
        least_jump = allowed * 2.0 ** min(precision - _F32.precision, 0)
        whole, half = (
            self._reweighted.changes(Nudge(number // 2, each, moves_zeros=True))[output.name]
            for each in (size, size / 2)
        )
        whole, half = whole.take(places), half.take(places)
        is_kink: Array = np.abs(whole - 2 * half) > np.maximum(np.abs(whole) / 4, least_jump)
        return is_kink
