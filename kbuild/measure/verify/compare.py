"""Decide whether an output matches its reference. docs/verify.md derives the tolerance."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.data import is_whole
from kbuild.measure.verify.leeway import Leeway
from kbuild.measure.verify.reference import Reference
from kbuild.plan.plan import Buffer, Plan
from kbuild.runtime.dtypes import DTYPES, DType

_F32 = DTYPES["f32"]
_FEW_OPERATIONS = 16  # roundings that any result is allowed, besides those of a sum
_ASSUMED_LENGTH = 1024  # the most terms that a sum over an axis of the output is taken to have
_WHOLE_NUMBER_SLACK = 0.25
_PROBES = 6
_MOST_PROBES = 24
_CLOSE = 8  # Probing goes on past _PROBES while no error is over this many times its tolerance.


@dataclass(frozen=True)
class _Mismatches:
    places: Array  # flat indices into the output
    excess: Array  # how bad each is: its error, divided by its tolerance if it has one
    allowed: Array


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


def _arithmetic_tolerance(plan: Plan, output: Buffer) -> float:
    """Return the relative error allowed for arithmetic in f32, or in f64 if every float is f64."""
    narrowest = min(b.dtype.precision for b in (*plan.inputs, output) if b.dtype.kind == "float")
    # A sum's error is a random walk, and the farthest of N walks goes as the root of log N.
    walks = max(1, math.log(max(output.size, 1)) / 4)
    growth = _FEW_OPERATIONS + math.sqrt(_term_count(plan, output) * walks)
    return growth * 2.0 ** -max(narrowest, _F32.precision)


def relative_tolerance(plan: Plan, output: Buffer) -> float:
    """Allow for the arithmetic, and for two unit roundoffs of the output's type."""
    return 2 * 2.0**-output.dtype.precision + _arithmetic_tolerance(plan, output)


def _neighbour_distance(magnitude: Array, dtype: DType) -> Array:
    """Return the error that admits either of the two numbers of `dtype` around each value."""
    exponent = np.frexp(np.maximum(magnitude, 2.0**dtype.least_exponent))[1]
    step = np.ldexp(1.0, exponent - dtype.precision)
    above_lower = magnitude % step
    farther: Array = np.maximum(above_lower, step - above_lower)
    farther[above_lower == 0] /= 2  # A value that `dtype` holds exactly has no neighbours to admit.
    return farther


def _absolute_tolerance(dtype: DType) -> float:
    """Return the error that underflow may cause.

    A GPU may flush subnormals to zero where they are subnormal in f32 too. A type with a narrower
    range keeps them, so it is allowed just one step between two of them.
    """
    if dtype.least_exponent <= _F32.least_exponent:
        return 2.0**dtype.least_exponent
    return 2.0 ** (dtype.least_exponent - dtype.precision + 1)


def compare(
    got: Array, output: Buffer, reference: Reference, poison: int, leeway: Leeway | None = None
) -> str:
    """Describe what is wrong with `got`. Return an empty string if nothing is."""
    wanted = leeway.wanted(output) if leeway else reference.wanted[output.name]
    is_float = output.dtype.kind == "float"
    with np.errstate(all="ignore"):
        if is_float:
            wanted = wanted.astype(np.float64, copy=False)
            wrong = _float_mismatches(got, wanted, output, reference, leeway)
        else:
            wrong = _integer_mismatches(got, wanted)
    if not wrong.places.size:
        return ""
    worst = int(np.argmax(np.nan_to_num(wrong.excess, nan=np.inf, posinf=np.inf)))
    index = tuple(int(i) for i in np.unravel_index(wrong.places[worst], output.shape))
    show = "{:.9g}".format if is_float and output.dtype.size < 8 else str
    value = float(got[index]) if is_float else got[index].item()
    message = (
        f"`{output.name}` differs in {wrong.places.size} of {output.size} elements; the worst is "
        f"{output.name}{list(index)}: got {show(value)}, wanted {show(wanted[index].item())}"
    )
    if 0 < wrong.allowed[worst] < np.inf:
        message += f" (within {wrong.allowed[worst]:.2g})"
    if not output.arg.is_input and set(np.asarray(got[index]).tobytes()) == {poison}:
        message += "; it still holds the poison, so it was probably never written"
    return message


def _integer_mismatches(got: Array, wanted: Array) -> _Mismatches:
    places = np.flatnonzero(got != wanted)
    error = np.abs(got.reshape(-1)[places].astype(np.float64) - wanted.reshape(-1)[places])
    return _Mismatches(places, error, np.zeros(places.size))


def _inexact_places(got: Array, wanted: Array, dtype: DType) -> Array:
    """Return the flat indices at which `got` is not simply `wanted`, converted to `dtype`."""
    rounded = wanted.astype(dtype.numpy).astype(np.float64)
    differs = (got != rounded) & ~(np.isnan(got) & np.isnan(rounded))
    if dtype.is_storage_only:  # Beyond its range NumPy overflows, and CUDA saturates. Both pass.
        differs &= got != np.clip(wanted, -dtype.largest, dtype.largest)
    return np.flatnonzero(differs)


def _float_mismatches(
    got: Array, wanted: Array, output: Buffer, reference: Reference, leeway: Leeway | None
) -> _Mismatches:
    plan = reference.plan
    dtype = output.dtype
    flat = got.reshape(-1).astype(np.float64)
    places = _inexact_places(flat, wanted.reshape(-1), dtype)
    want = wanted.reshape(-1)[places]
    magnitude = np.abs(want)
    error = np.abs(flat[places] - want)
    error[~np.isfinite(error)] = np.nan  # NaN and the infinities match only themselves

    # The default tolerance is `fixed + relative * scale`, up to `cap`. The scale starts as the
    # result's magnitude, and grows to that of its terms if they turn out to cancel.
    if dtype.is_storage_only:
        # No term is computed in such a type, and two of its roundoffs would hide errors of 25%.
        fixed = _neighbour_distance(magnitude, dtype)
        relative = _arithmetic_tolerance(plan, output)
    else:
        fixed = np.full(places.size, _absolute_tolerance(dtype))
        relative = relative_tolerance(plan, output)
    if leeway and places.size:
        fixed += _arithmetic_tolerance(plan, output) * leeway.typical_size(output)
    cap = np.full(places.size, np.inf)
    if (
        places.size
        and not leeway
        and is_whole(wanted)
        and all(map(is_whole, reference.inputs.values()))
    ):
        cap[magnitude < 2.0**dtype.precision] = _WHOLE_NUMBER_SLACK

    from_recipe = np.zeros(places.size)
    tolerance = plan.config.recipe.tolerance.get(output.name)
    if tolerance and flat.any():  # A recipe's tolerance never lets an all-zero output pass.
        from_recipe = tolerance.atol + tolerance.rtol * magnitude

    scale = magnitude
    extra = np.zeros(places.size)
    head_start = leeway.head_start if leeway else 0
    for probes_done in itertools.count(-head_start):
        allowed = np.maximum(np.minimum(relative * scale + fixed, cap), from_recipe) + extra
        wrong = ~(error <= allowed)
        # Probing costs evaluations of the reference, so it stops once it cannot change the verdict.
        # Among millions of elements, some respond weakly to the first probes by chance. So those
        # go on while nothing is far off.
        may_still_pass = np.any(wrong & (error <= cap))
        is_close = np.all(error[wrong] <= _CLOSE * allowed[wrong])
        if not may_still_pass or probes_done >= (_MOST_PROBES if is_close else _PROBES):
            break
        places, error, fixed, cap, from_recipe, scale, extra, allowed = (
            each[wrong] for each in (places, error, fixed, cap, from_recipe, scale, extra, allowed)
        )
        if leeway:
            extra = np.fmax(extra, leeway.probe(output, head_start + probes_done, places, allowed))
        if probes_done >= 0:
            scale = np.fmax(scale, reference.sensitivity(output.name, probes_done, places))
    return _Mismatches(places[wrong], (error / allowed)[wrong], allowed[wrong])
