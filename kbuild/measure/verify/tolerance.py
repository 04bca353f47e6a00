"""Find the elements of an output that are out of tolerance. docs/tolerance.md derives it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.arithmetic import Arithmetic
from kbuild.measure.verify.data import in_pieces, is_whole
from kbuild.measure.verify.leeway import Leeway
from kbuild.measure.verify.reference import Reference
from kbuild.measure.verify.rounding import (
    FEW_OPERATIONS,
    LimitedRange,
    Precision,
    RoundingErrors,
)
from kbuild.measure.verify.wide import TIES, TINY, WideData
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.model import Tolerance
from kbuild.runtime.dtypes import DTYPES, DType

_F32 = DTYPES["f32"]
_ASSUMED_LENGTH = 1024  # the most terms that a sum over an axis of the output is taken to have
_MOST_TRUNCATIONS = 1 << 16  # The count of terms is far too high where a kernel gathers a few.
_WHOLE_NUMBER_SLACK = 0.25
_PROBES = 6
_MOST_PROBES = 24
_CLOSE = 8  # Probing goes on past _PROBES while no error is over this many times its tolerance.
_IDLE_PROBES = 12  # Rounding errors are tried until this many in a row have explained nothing.
_MOST_ROUNDING_PROBES = 48
_SPREADS = 2  # An error within so many times the range of those results is close to it.
_TYPICAL_ROUNDINGS = 32  # of a typical result: the error of a formula such as 1 + erf(x)
_TYPICAL_APPROXIMATIONS = 8
_SAMPLE = 1 << 14  # elements that give a typical size
_PATTERN = 8  # so many different values, all off in the same way, are no chance


@dataclass(frozen=True)
class ToleranceBasis:
    """What decides the tolerance, besides the reference."""

    arithmetic: Arithmetic
    leeway: Leeway | None = None  # for a gradient
    # The same reference on new data, which shows how large its results usually are.
    redrawn: Callable[[], Iterable[Reference]] = tuple
    wide: WideData | None = None  # The data is not the recipe's, and may leave a type's range.


@dataclass
class Suspects:
    """The elements that nothing has excused yet."""

    places: Array  # flat indices into the output
    got: Array
    wanted: Array
    error: Array
    allowed: Array
    scale: Array  # the size of the result, or of its terms if they are known to be larger
    fixed: Array  # what is allowed whatever the scale
    cap: Array  # the most that can be allowed

    @classmethod
    def at(cls, places: Array, got: Array, wanted: Array) -> Suspects:
        got, wanted = (array.take(places).astype(np.float64) for array in (got, wanted))
        error = np.abs(got - wanted)
        error[~np.isfinite(error)] = np.nan  # NaN and the infinities match only themselves
        allowed, fixed = np.zeros((2, places.size))
        cap = np.full(places.size, np.inf)
        return cls(places, got, wanted, error, allowed, np.abs(wanted), fixed, cap)

    def __len__(self) -> int:
        return self.places.size

    def excuse(self, is_excused: Array) -> None:
        kept = np.flatnonzero(~is_excused)
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[kept])

    def allow(self, error: Array | float) -> None:
        self.allowed = np.fmax(self.allowed, error)
        self.excuse(self.error <= self.allowed)

    def allow_relative(self, relative: float, extra: Array | float = 0.0) -> None:
        self.allow(np.minimum(relative * self.scale + self.fixed, self.cap) + extra)


def _term_count(plan: Plan, output: Buffer) -> int:
    """Estimate how many terms may go into one element of `output`."""

    def axis_names(buffer: Buffer) -> list[str]:
        return [size.text for size in buffer.arg.shape or ()]

    most = 1
    for buffer in plan.inputs:
        axes = zip(buffer.shape, axis_names(buffer), strict=True)
        reduced = [size for size, name in axes if name not in axis_names(output)]
        # An axis that the output keeps may still be summed over, as in a softmax.
        kept = min(max(buffer.shape, default=1), _ASSUMED_LENGTH)
        most = max(most, math.prod(reduced), kept)
    return most


def sum_error(plan: Plan, output: Buffer, arithmetic: Arithmetic) -> float:
    """Return the relative error allowed for the longest sum that an output may have."""
    terms = _term_count(plan, output)
    # A sum's error is a random walk, and the farthest of N walks goes as the root of log N.
    walks = max(1, math.log(max(output.size, 1)) / 4)
    roundoff = 2.0 ** -arithmetic.working_type(output).precision
    error = (FEW_OPERATIONS + math.sqrt(terms * walks)) * roundoff
    # A tensor core truncates, so its errors add up.
    return error + (FEW_OPERATIONS + min(terms, _MOST_TRUNCATIONS) / 2) * arithmetic.truncation


def _half_step(magnitude: Array, dtype: DType) -> Array:
    """Return the most that rounding to the nearest number of `dtype` changes each value."""
    exponent = np.frexp(np.maximum(magnitude, 2.0**dtype.least_exponent))[1]
    half: Array = np.ldexp(0.5, exponent - dtype.precision)
    return half


def _underflow(dtype: DType) -> float:
    """Return the error that underflow may cause.

    A GPU may flush subnormals to zero where they are subnormal in f32 too. A type with a narrower
    range keeps them, so f16 is allowed just one step between two of them, and fp8 none.
    """
    if dtype.least_exponent <= _F32.least_exponent:
        return 2.0**dtype.least_exponent
    return 0.0 if dtype.is_storage_only else 2.0 ** (dtype.least_exponent - dtype.precision + 1)


def _inexact_places(got: Array, wanted: Array, dtype: DType) -> Array:
    """Return the flat indices at which `got` is not simply `wanted`, converted to `dtype`."""
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    found = {-1: np.empty(0, np.intp)}

    def search(part: slice) -> None:
        with np.errstate(all="ignore"):
            found[part.start] = part.start + _inexact_in_piece(got[part], wanted[part], dtype)

    in_pieces(got.size, search)
    return np.concatenate([found[start] for start in sorted(found)])


def _inexact_in_piece(got: Array, wanted: Array, dtype: DType) -> Array:
    if dtype.kind != "float":
        return np.flatnonzero(got != wanted)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64, copy=False)
    rounded = wanted.astype(dtype.numpy).astype(np.float64)
    differs = (got != rounded) & ~(np.isnan(got) & np.isnan(rounded))
    if dtype.is_storage_only:  # Beyond its range NumPy overflows, and CUDA saturates. Both pass.
        differs &= got != np.clip(wanted, -dtype.largest, dtype.largest)
    return np.flatnonzero(differs)


def typical_size(array: Array) -> float:
    """Return the upper quartile of the magnitudes, which a few huge ones do not move."""
    sample = np.abs(array.flat[:: array.size // _SAMPLE | 1].astype(np.float64))
    sample = sample[np.isfinite(sample)]
    return float(np.quantile(sample, 0.75, method="lower")) if sample.size else 0.0


def is_biased(got: Array, wanted: Array) -> bool:
    """Return whether many different values are nearly all off in one direction."""
    if np.unique(wanted).size < 2 * _PATTERN:
        return False
    directions = (got > wanted, abs(got) > abs(wanted))
    return any(not 0.05 < np.mean(is_over) < 0.95 for is_over in directions)


def wrong_elements(
    got: Array, wanted: Array, output: Buffer, reference: Reference, basis: ToleranceBasis
) -> Suspects:
    with np.errstate(all="ignore"):
        suspects = Suspects.at(_inexact_places(got, wanted, output.dtype), got, wanted)
        if suspects:
            return _Judge(got, wanted, output, reference, basis, suspects).wrong_elements()
        return suspects


class _Judge:
    """Excuses the differences in one output, by the cheapest reasons first."""

    def __init__(
        self,
        got: Array,
        wanted: Array,
        output: Buffer,
        reference: Reference,
        basis: ToleranceBasis,
        suspects: Suspects,
    ) -> None:
        self._got = got
        self._wanted = wanted
        self._output = output
        self._dtype = output.dtype
        self._reference = reference
        self._basis = basis
        self._arithmetic = basis.arithmetic
        self._suspects = suspects
        self._sum_error = sum_error(reference.plan, output, basis.arithmetic)

    def wrong_elements(self) -> Suspects:
        suspects, basis = self._suspects, self._basis
        is_float = self._dtype.kind == "float"
        if not is_float and self._wanted.dtype.kind != "f":
            suspects.error = np.maximum(suspects.error, 1)  # f64 cannot tell all i64 apart
        stated = self._stated_tolerance()
        if basis.wide:
            self._excuse_beyond_output_range(stated or Tolerance())
        if stated:
            self._allow_stated(stated)
        # A stated tolerance is meant for data of the usual size, so the wide data gets both.
        if not stated or (basis.wide and stated != Tolerance()):
            if misrounded := self._misrounded_ties():
                return misrounded
            if is_float and suspects:
                self._allow_float_errors(self._as_relative(stated) if stated else 0.0)
            self._excuse_by_rounding_errors()
            if is_float and suspects:
                self._excuse_by_the_references_rounding()
        if basis.wide and suspects:
            self._excuse_beyond_working_range()
        return suspects

    def _stated_tolerance(self) -> Tolerance | None:
        """A recipe's tolerance never lets an all-zero output pass."""
        stated = self._reference.plan.config.recipe.tolerance.get(self._output.name)
        # A few integers may well be within it of zero.
        is_telling = self._dtype.kind == "float" or len(self._suspects) >= _PATTERN
        if stated and stated != Tolerance() and is_telling and not self._got.astype(bool).any():
            return None
        return stated

    def _allow_stated(self, stated: Tolerance) -> None:
        scale = self._suspects.scale
        allowed = stated.atol + stated.rtol * scale
        if self._dtype.kind == "float" and stated != Tolerance():
            # However tight it is, a result that is within it must still be rounded to be stored.
            rounding = _half_step(scale, self._dtype) + np.minimum(allowed, self._sum_error * scale)
            allowed = np.maximum(np.maximum(allowed, rounding), _underflow(self._dtype))
        self._suspects.allow(allowed)

    def _as_relative(self, stated: Tolerance) -> float:
        """Return a stated tolerance as a share of the results that the usual data gives."""
        for reference in self._basis.redrawn() if stated.atol else ():
            if usual := typical_size(reference.wanted[self._output.name]):
                return stated.rtol + stated.atol / usual
        return stated.rtol

    @cached_property
    def _narrow_type(self) -> DType | None:
        """The type in which the kernel may keep intermediate values of this output.

        It has none if it takes wide floats and gives wide ones, but has rounded each to that type.
        """
        narrow, dtype = self._arithmetic.narrow_type, self._dtype
        inputs = self._reference.plan.inputs
        has_wide_input = any(b.dtype == dtype and b.size >= self._output.size for b in inputs)
        if narrow is None or dtype.precision < _F32.precision or not has_wide_input:
            return narrow
        is_rounded = np.array_equal(self._got.astype(narrow.numpy), self._got, equal_nan=True)
        if not is_rounded or self._reference.rounds_to_narrow_types:
            return narrow
        return narrow if np.unique(self._got).size < 2 * _PATTERN else None

    def _precision(self) -> Precision:
        arithmetic = self._arithmetic
        elements = max((buffer.size for buffer in self._reference.plan.inputs), default=0)
        narrow = self._narrow_type
        operands = arithmetic.tf32_roundoff
        if narrow and arithmetic.truncation:
            operands = max(operands, 2.0**-narrow.precision)
        working = arithmetic.working_type(self._output)
        return Precision(
            working, self._sum_error + operands, narrow, elements, bool(arithmetic.truncation)
        )

    def _allow_float_errors(self, stated: float) -> None:
        """Allow `fixed + relative * scale`, up to `cap`. The scale grows if terms cancel."""
        suspects, dtype, arithmetic = self._suspects, self._dtype, self._arithmetic
        leeway = self._basis.leeway
        suspects.fixed = np.maximum(_half_step(suspects.scale, dtype), _underflow(dtype))
        if not leeway and not self._basis.wide and self._is_all_whole():
            suspects.cap[suspects.scale < 2.0**dtype.precision] = _WHOLE_NUMBER_SLACK
        relative = stated + self._sum_error
        relative += 2 * (arithmetic.tf32_roundoff + arithmetic.function_error)
        suspects.allow_relative(relative)
        if not suspects:
            return

        # Two roundings to a narrow type include that of the result, if it has that type.
        narrow = self._narrow_type
        if leeway and not dtype.is_storage_only:
            narrow = min(narrow or dtype, dtype, key=lambda each: each.precision)
        if narrow:
            relative += 2 * 2.0**-narrow.precision
        if narrow == dtype and not dtype.is_storage_only:
            suspects.fixed[:] = _underflow(dtype)
        if leeway:
            suspects.fixed += self._sum_error * leeway.typical_size(self._output)
        suspects.allow_relative(relative)
        self._allow_absolute_errors([self._reference])
        self._probe_terms(suspects, relative)
        # Tiny data is there to catch `log(1 + x)`, but `1 - 2 / (exp(2 * x) + 1)` is a usual tanh.
        if self._basis.wide != TINY or arithmetic.has_exponential or arithmetic.function_error:
            self._allow_absolute_errors(self._basis.redrawn())

    def _is_all_whole(self) -> bool:
        return is_whole(self._wanted) and all(map(is_whole, self._reference.inputs.values()))

    def _allow_absolute_errors(self, references: Iterable[Reference]) -> None:
        """Where `1 + erf(x)` cancels, its error is that of a typical result.

        The reference cannot show that, since it may be written with `erfc`.
        """
        suspects, arithmetic = self._suspects, self._arithmetic
        if not suspects or not arithmetic.may_cancel_a_constant:
            return
        share = _TYPICAL_ROUNDINGS * 2.0 ** -arithmetic.working_type(self._output).precision
        share += _TYPICAL_APPROXIMATIONS * arithmetic.function_error
        for reference in references:
            error = share * typical_size(reference.wanted[self._output.name])
            suspects.allow(np.minimum(suspects.fixed + error, suspects.cap))
            if not suspects:
                return

    def _probe_terms(self, suspects: Suspects, relative: float) -> None:
        leeway, output = self._basis.leeway, self._output
        # On wide data, a response that is not linear shows that the problem is ill-conditioned.
        counts_jumps = self._basis.wide not in (None, TIES)
        head_start = leeway.head_start if leeway else 0
        for probe in itertools.count(-head_start):
            # Probing costs evaluations of the reference, so it stops once it cannot change the
            # verdict. Among millions of elements, some respond weakly to the first probes by
            # chance. So those go on while nothing is far off.
            may_still_pass = np.any(suspects.error <= suspects.cap)
            is_close = np.all(suspects.error <= _CLOSE * suspects.allowed)
            if not may_still_pass or probe >= (_MOST_PROBES if is_close else _PROBES):
                return
            places = suspects.places
            extra: Array | float = 0.0
            if leeway:
                plain = relative * suspects.scale + suspects.fixed
                extra = leeway.probe(output, head_start + probe, places, plain)
            if probe >= 0:
                terms = self._reference.sensitivity(output.name, probe, places, counts_jumps)
                suspects.scale = np.fmax(suspects.scale, terms)
            suspects.allow_relative(relative, extra)

    def _excuse_by_rounding_errors(self) -> None:
        """Excuse what lies among the results that the reference gives with rounding errors.

        That covers cancellation inside a formula, and a quotient on a rounding boundary.
        """
        suspects, name = self._suspects, self._output.name
        if not suspects:
            return
        precision = self._precision()
        lowest, highest = np.zeros((2, self._output.size))  # the range of each element's error
        last_useful = -1
        is_close = False
        for probe in range(_MOST_ROUNDING_PROBES):
            is_widespread = len(suspects) > max(_PATTERN, self._output.size / 4)
            patience = _IDLE_PROBES // 4 if is_widespread else _IDLE_PROBES
            is_idle = probe - last_useful > patience and not is_close
            if is_idle or not np.any(~(suspects.error > suspects.cap)):
                return
            results = self._reference.intercepted(RoundingErrors(precision, probe))
            if results is None:
                return
            places = suspects.places
            moved = results[name].take(places).astype(np.float64)
            lowest[places] = np.fmin(lowest[places], moved - suspects.wanted)
            highest[places] = np.fmax(highest[places], moved - suspects.wanted)
            low, high, error = lowest[places], highest[places], suspects.got - suspects.wanted
            margin = suspects.fixed
            if self._dtype.kind == "float":
                # At a kink, such as that of abs(x), every probe moves the result the same way. An
                # error of a single rounding may still lie on the other side.
                margin = margin + np.nan_to_num((high - low) / FEW_OPERATIONS, posinf=0)
            is_among = (low - margin <= error) & (error <= high + margin)
            is_among &= (low < high) & (suspects.error <= suspects.cap)
            if self._dtype.kind == "float":
                is_among |= self._has_no_digits_left(moved, high - low)
            is_close = bool(np.all(suspects.error <= _SPREADS * (high - low), where=~is_among))
            if is_among.any():
                last_useful = probe
            suspects.excuse(is_among)

    def _has_no_digits_left(self, moved: Array, spread: Array) -> Array:
        """Return where rounding alone ruins the result, as in the root of E[x²] - E[x]²."""
        suspects = self._suspects
        is_ruined: Array = np.isnan(moved) & np.isfinite(suspects.wanted)
        stored = moved.astype(self._dtype.numpy).astype(np.float64)
        is_ruined |= np.isinf(stored) & (stored == suspects.got)
        if self._basis.wide not in (None, TIES):
            is_ruined |= spread > np.maximum(np.abs(suspects.wanted) / 2, suspects.allowed)
        return is_ruined

    def _excuse_by_the_references_rounding(self) -> None:
        """A reference that rounds to a narrow type has errors of its own, but not biased ones."""
        suspects, dtype = self._suspects, self._dtype
        if dtype.size >= 4 or not self._reference.rounds_to_narrow_types:
            return
        far = replace(suspects)
        far.excuse(far.error <= np.minimum(2 * _half_step(np.abs(far.wanted), dtype), far.cap))
        relative = self._sum_error + 2 * 2.0**-dtype.precision
        far.allow_relative(relative)
        self._probe_terms(far, relative)
        is_near = ~np.isin(suspects.places, far.places)
        if not is_near.any():
            return
        if not is_biased(suspects.got[is_near], suspects.wanted[is_near]):
            suspects.excuse(is_near)

    def _misrounded_ties(self) -> Suspects | None:
        """Return the exact ties that were not rounded to even, if they are too many for chance."""
        dtype = self._dtype
        if self._basis.wide != TIES or dtype.kind != "float" or dtype.size >= 4:
            return None
        if self._reference.rounds_to_narrow_types:  # Its own roundings make ties.
            return None
        magnitude = np.abs(self._wanted.reshape(-1).astype(np.float64))
        is_tie = magnitude / _half_step(magnitude, dtype) % 2 == 1
        places = self._suspects.places[is_tie[self._suspects.places]]
        if places.size < max(2, is_tie.sum() / 8) or self._arithmetic.narrow_type:
            return None
        ties = Suspects.at(places, self._got, self._wanted)
        results = self._reference.intercepted(RoundingErrors(self._precision(), 0))
        if results is None:
            return None
        ties.excuse(results[self._output.name].take(places) != ties.wanted)
        return ties if np.unique(ties.wanted).size >= 2 else None

    def _excuse_beyond_output_range(self, stated: Tolerance) -> None:
        suspects, dtype = self._suspects, self._dtype
        least, most = (-dtype.largest, dtype.largest) if dtype.kind == "float" else dtype.limits
        margin = stated.atol + stated.rtol * suspects.scale
        suspects.excuse(~((least <= suspects.wanted - margin) & (suspects.wanted + margin <= most)))
        if dtype.kind == "float":  # A result that is near the end may be rounded past it.
            suspects.excuse(np.isinf(suspects.got) & (suspects.scale > 0.99 * most))

    def _excuse_beyond_working_range(self) -> None:
        """A kernel that overflows where the reference's own formula would is not wrong."""
        suspects = self._suspects
        results = self._reference.intercepted(LimitedRange(self._precision()))
        if results is not None:
            change = np.abs(results[self._output.name].take(suspects.places) - suspects.wanted)
            suspects.excuse(~(change <= suspects.allowed / 2))
