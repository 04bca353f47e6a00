"""Compare an output with another kernel's, which has rounding errors of its own."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property

import numpy as np

from kbuild.device.program import Program
from kbuild.device.protocol import Array
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.compare import Mismatch, compare
from kbuild.measure.verify.data import is_whole
from kbuild.measure.verify.reference import Nudge, Reference
from kbuild.measure.verify.reference_kernel import KernelReference
from kbuild.measure.verify.tolerance import ToleranceBasis, is_biased, typical_size
from kbuild.measure.verify.wide import TIES
from kbuild.plan.plan import Buffer
from kbuild.recipe.model import Tolerance
from kbuild.runtime.dtypes import DTYPES, DType

_PROBES = 12  # that show the range of results near the inputs
_MOST_NOISE_PROBES = 48
_IDLE_PROBES = 8  # Those go on until this many in a row have explained nothing.
# Jumps are excused only if they are at most this many, or this share of the output.
_FEW_ELEMENTS = 4
_RARE_SHARE = 1 / 50
_LEAST_JUMP = 16  # in nudges of a result's size
_GROSS_SHARE = 1 / 4  # of a result: an error that not even extreme data excuses
_NOISE_SHARE = 1 / 64  # of a result: the most that a reference's own errors can excuse
_SPREADS = 4  # An error may be this many times the spread of the reference's own results.


def compare_with_kernel(
    got: Array, output: Buffer, reference: KernelReference, own: Program, basis: ToleranceBasis
) -> Mismatch | None:
    """Compare as `compare` does, with the allowances that only a kernel as a reference needs."""
    basis = replace(basis, arithmetic=_EitherArithmetic(own, reference.source.program))
    stated = reference.plan.config.recipe.tolerance.get(output.name)
    is_extreme = basis.wide not in (None, TIES)
    if is_extreme and not all(np.isfinite(each).all() for each in reference.wanted.values()):
        return None  # The reference has overflowed, so its finite results may be wrong too.
    view = _WithExcuses(reference)
    with np.errstate(all="ignore"):
        if stated is None:
            view.excuse(output, got, _rounded_apart(got, output, reference))
        found = compare(got, output, view, basis)
        if found is None or stated == Tolerance():
            return found
        differences = _Differences(got, output, reference, found.places)
        if is_extreme:
            is_excused = differences.are_not_gross()
        elif stated is None:
            is_excused = differences.are_jumps(own, basis) | differences.are_noise()
        else:
            return found
    if not is_excused.any():
        return found
    view.excuse(output, got, found.places[is_excused])
    return compare(got, output, view, basis)


def _rounded_apart(got: Array, output: Buffer, reference: KernelReference) -> Array:
    """Return where two narrow results are neighbours, as nearly equal sums may round to.

    That is not so if many are, and nearly all in one direction: then one side truncates.
    """
    dtype, wanted, source = output.dtype, reference.wanted[output.name], reference.source
    name_there = next(name for name, own in source.pairing.outputs.items() if own == output.name)
    is_narrow = dtype.kind == "float" and dtype.size < 4
    if not is_narrow or source.program.plan.buffers[name_there].dtype != dtype:
        return np.empty(0, np.intp)
    rounded = wanted.astype(dtype.numpy)
    ours, theirs = (each.view(f"u{dtype.size}").astype(np.int32) for each in (got, rounded))
    places = np.flatnonzero((np.abs(ours - theirs) == 1) & np.isfinite(wanted) & np.isfinite(got))
    is_common = places.size > output.size / 8
    if is_common and is_biased(got.take(places).astype(np.float64), wanted.take(places)):
        return np.empty(0, np.intp)
    return places


class _Differences:
    """The elements that are out of tolerance. Each method says which of them it excuses."""

    def __init__(
        self, got: Array, output: Buffer, reference: KernelReference, places: Array
    ) -> None:
        self._output = output
        self._reference = reference
        self._places = places
        wanted = reference.wanted[output.name]
        self._got = got.take(places).astype(np.float64)
        self._wanted = wanted.take(places).astype(np.float64)
        self._error = np.abs(self._got - self._wanted)
        self._size = np.fmax(np.abs(self._wanted), typical_size(wanted))

    def _nudged(self, nudge: Nudge) -> Array:
        results = self._reference.nudged(nudge)[self._output.name]
        return results.take(self._places).astype(np.float64)

    def _range_nearby(self) -> tuple[Array, Array]:
        """Return the reference's least and greatest results for inputs near the given ones."""
        least = greatest = self._wanted
        for probe in range(_PROBES):
            moved = self._nudged(Nudge(probe, self._reference.nudge_size))
            least, greatest = np.fmin(least, moved), np.fmax(greatest, moved)
        return least, greatest

    def are_not_gross(self) -> Array:
        """On extreme data, it may be the reference that loses its digits."""
        least, greatest = self._range_nearby()
        allowed = np.fmax(_GROSS_SHARE * self._size, _SPREADS * (greatest - least))
        return np.asarray(self._error <= allowed)

    def are_noise(self) -> Array:
        """The reference's own errors may be as large, as they are in E[x²] - E[x]².

        Two opposite nudges would move an exact result equally far, so what is left is rounding.
        """
        precision = self._reference.precision
        is_explained = np.zeros(self._places.size, bool)
        is_wide = self._output.dtype.kind == "float" and precision >= DTYPES["f32"].precision
        if not is_wide or not np.all(self._error <= _NOISE_SHARE * self._size):
            return is_explained
        last_useful = 0
        size = 2.0 ** -(precision // 2)  # the largest whose square is no more than rounding
        for probe in range(_MOST_NOISE_PROBES):
            if is_explained.all() or probe - last_useful > _IDLE_PROBES:
                break
            up, down = self._nudged(Nudge(probe, size)), self._nudged(Nudge(probe, -size))
            is_within = self._error <= _SPREADS * np.abs(up + down - 2 * self._wanted)
            if np.any(is_within & ~is_explained):
                last_useful = probe
            is_explained |= is_within
        return is_explained

    def are_jumps(self, own: Program, basis: ToleranceBasis) -> Array:
        """Rounding may have decided a jump, as it does in `rint(x / s)` or an argmax.

        On most data that is rare. On whole numbers and ties, only a quotient is in doubt.
        """
        reference, count = self._reference, self._places.size
        is_float = self._output.dtype.kind == "float"
        inputs = reference.plan.inputs
        floats = [reference.inputs[each.name] for each in inputs if each.dtype.kind == "float"]
        is_jump = np.full(count, bool(floats))
        if is_float:
            is_jump &= self._error > _LEAST_JUMP * reference.nudge_size * self._size
        if basis.wide or any(map(is_whole, floats)):
            is_jump &= _divides(own) or _divides(reference.source.program)
            is_jump &= is_float | (self._error == 1)
        elif count > max(_FEW_ELEMENTS, _RARE_SHARE * self._output.size):
            is_jump[:] = False
        if is_jump.any():
            least, greatest = self._range_nearby()
            margin = reference.nudge_size * np.abs(self._got) if is_float else 0
            is_jump &= (least - margin <= self._got) & (self._got <= greatest + margin)
        return is_jump


class _EitherArithmetic(Arithmetic):
    """The rougher of two kernels, in each respect."""

    def __init__(self, own: Program, reference: Program) -> None:
        super().__init__(own.plan, own.built.artifact.ptx + reference.built.artifact.ptx)
        self._sides = [Arithmetic(each.plan, each.built.artifact.ptx) for each in (own, reference)]

    @cached_property
    def narrow_type(self) -> DType | None:
        types = filter(None, (side.narrow_type for side in self._sides))
        return min(types, key=lambda dtype: dtype.precision, default=None)


def _divides(program: Program) -> bool:
    return bool(re.search(r"\b(?:div|rcp)\.\S*f(?:32|64)\b", program.built.artifact.ptx))


class _WithExcuses(Reference):
    """A reference that wants just what the kernel gave, at the places that have been excused."""

    def __init__(self, reference: KernelReference) -> None:
        super().__init__(reference.plan, reference.outputs, reference.inputs, is_reused=False)
        self._reference = reference
        self.wanted = dict(reference.wanted)

    def excuse(self, output: Buffer, got: Array, places: Array) -> None:
        if places.size:
            wanted = self.wanted[output.name] = self.wanted[output.name].copy()
            wanted.put(places, got.take(places).astype(wanted.dtype))

    def sensitivity(self, name: str, probe: int, places: Array, counts_jumps: bool) -> Array:
        return self._reference.sensitivity(name, probe, places, counts_jumps)
