"""Decide whether an output matches its reference. docs/verify.md derives the tolerance."""

from __future__ import annotations

import itertools
import math

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.data import is_whole
from kbuild.measure.verify.reference import Reference
from kbuild.plan.plan import Buffer, Plan

_FEW_OPERATIONS = 16
_ASSUMED_LENGTH = 1024
_WHOLE_NUMBER_SLACK = 0.25
_PROBES, _MOST_PROBES = 6, 24
_CLOSE = 8


def _length(plan: Plan, output: Buffer) -> int:
    """How many terms may go into one element of `output`."""

    def names(buffer: Buffer) -> list[str]:
        return [size.text for size in buffer.arg.shape or ()]

    longest = 1
    for buffer in plan.inputs:
        reduced = [
            n
            for n, name in zip(buffer.shape, names(buffer), strict=True)
            if name not in names(output)
        ]
        # An axis that the output keeps may still be summed over, as in a softmax.
        kept = min(max(buffer.shape, default=1), _ASSUMED_LENGTH)
        longest = max(longest, math.prod(reduced), kept)
    return longest


def relative_tolerance(plan: Plan, output: Buffer) -> float:
    floats = [b.dtype for b in (*plan.inputs, output) if b.dtype.kind == "float"]
    working = 53 if all(dtype.name == "f64" for dtype in floats) else 24
    # A sum's error is a random walk, and the farthest of N walks goes as the root of log N.
    walks = max(1, math.log(max(output.size, 1)) / 4)
    growth = _FEW_OPERATIONS + math.sqrt(_length(plan, output) * walks)
    return 2 * 2.0**-output.dtype.precision + growth * 2.0**-working


def compare(got: Array, wanted: Array, reference: Reference, poison: int) -> str:
    """What is wrong with `got`; empty if nothing is."""
    output = reference.output
    with np.errstate(all="ignore"):
        if output.dtype.kind == "float":
            wanted = wanted.astype(np.float64, copy=False)
            wrong, excess, allowed = _float_errors(got, wanted, reference)
        else:
            wrong = np.flatnonzero(got != wanted)
            excess = np.abs(got.reshape(-1)[wrong].astype(np.float64) - wanted.reshape(-1)[wrong])
            allowed = np.zeros(wrong.size)
    if not wrong.size:
        return ""
    worst = int(np.argmax(np.nan_to_num(excess, nan=np.inf, posinf=np.inf)))
    index = tuple(int(i) for i in np.unravel_index(wrong[worst], output.shape))
    show = "{:.9g}".format if output.dtype.size < 8 and output.dtype.kind == "float" else str
    value = float(got[index]) if output.dtype.kind == "float" else got[index].item()
    message = (
        f"`{output.name}` differs in {wrong.size} of {output.size} elements; the worst is "
        f"{output.name}{list(index)}: got {show(value)}, wanted {show(wanted[index].item())}"
    )
    if 0 < allowed[worst] < np.inf:
        message += f" (within {allowed[worst]:.2g})"
    if not output.arg.is_input and set(np.asarray(got[index]).tobytes()) == {poison}:
        message += "; it still holds the poison, so it was probably never written"
    return message


def _float_errors(got: Array, wanted: Array, reference: Reference) -> tuple[Array, Array, Array]:
    """The flat positions that are wrong, how many times over each is, and what it was allowed."""
    plan, output = reference.plan, reference.output
    flat, dtype = got.reshape(-1).astype(np.float64), output.dtype.numpy
    rounded = wanted.reshape(-1).astype(dtype).astype(np.float64)
    places = np.flatnonzero((flat != rounded) & ~(np.isnan(flat) & np.isnan(rounded)))
    want = wanted.reshape(-1)[places]
    error = np.abs(flat[places] - want)
    error[~np.isfinite(error)] = np.nan  # NaN and the infinities match only themselves

    relative = relative_tolerance(plan, output)
    limits = np.finfo(np.float32 if output.dtype.name == "bf16" else dtype)  # of the same range
    floor = float(
        limits.smallest_subnormal if output.dtype.name == "f16" else limits.smallest_normal
    )
    cap = np.full(places.size, np.inf)
    if places.size and is_whole(wanted) and all(map(is_whole, reference.inputs.values())):
        cap[np.abs(want) < 2.0**output.dtype.precision] = _WHOLE_NUMBER_SLACK
    own = plan.config.recipe.tolerance.get(output.name)
    granted = own.atol + own.rtol * np.abs(want) if own and flat.any() else np.zeros(places.size)

    scale = np.abs(want)
    for done in itertools.count():
        allowed = np.maximum(np.minimum(relative * scale + floor, cap), granted)
        wrong = ~(error <= allowed)
        # Probing costs evaluations of the reference, so it stops once it cannot change the verdict.
        # Among millions of elements, some respond weakly to the first probes by chance. So those
        # go on while nothing is far off.
        is_close = done < _MOST_PROBES and np.all(error[wrong] <= _CLOSE * allowed[wrong])
        if not np.any(wrong & (error <= cap)) or (done >= _PROBES and not is_close):
            break
        places, error, cap, granted = (each[wrong] for each in (places, error, cap, granted))
        scale = np.fmax(scale[wrong], reference.sensitivity(done, places, wanted))
    return places[wrong], (error / allowed)[wrong], allowed[wrong]
