"""Decide whether an output matches its reference, and describe how it does not."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kbuild.device.protocol import Array
from kbuild.measure.verify.patterns import describe_places, describe_values
from kbuild.measure.verify.reference import Reference
from kbuild.measure.verify.tolerance import ToleranceBasis, wrong_elements
from kbuild.plan.plan import Buffer


@dataclass(frozen=True)
class Mismatch:
    summary: str  # how many elements differ, and the worst one
    worst: tuple[int, ...]
    places: Array  # flat indices of all that differ
    common_places: str  # what the wrong elements have in common, if anything
    common_values: str


def compare(
    got: Array, output: Buffer, reference: Reference, basis: ToleranceBasis
) -> Mismatch | None:
    leeway = basis.leeway
    wanted = leeway.wanted(output) if leeway else reference.wanted[output.name]
    wrong = wrong_elements(got, wanted, output, reference, basis)
    if not wrong:
        return None
    with np.errstate(all="ignore"):
        excess = wrong.error / wrong.allowed if wrong.allowed.all() else wrong.error
    worst = int(np.argmax(np.nan_to_num(excess, nan=np.inf, posinf=np.inf)))
    index = tuple(int(i) for i in np.unravel_index(wrong.places[worst], output.shape))
    is_float = output.dtype.kind == "float"
    show = "{:.9g}".format if is_float and output.dtype.size < 8 else str
    value, want = (float(a[index]) if is_float else a[index].item() for a in (got, wanted))
    summary = (
        f"`{output.name}` differs in {len(wrong)} of {output.size} elements; the worst is "
        f"{output.name}{list(index)}: got {show(value)}, wanted {show(want)}"
    )
    if 0 < wrong.allowed[worst] < np.inf:
        is_stated = output.name in reference.plan.config.recipe.tolerance and got.astype(bool).any()
        whose = ", the recipe's `tolerance`" if is_stated and not basis.wide else ""
        summary += f" (within {wrong.allowed[worst]:.2g}{whose})"
    places = describe_places(wrong.places, output.shape)
    values = describe_values(wrong.places, got, wanted, output.dtype)
    return Mismatch(summary, index, wrong.places, places, values)
