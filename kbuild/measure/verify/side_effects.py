"""Find what a kernel changed that it should have left alone."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from kbuild.device.protocol import Array, Session
from kbuild.plan.plan import Buffer, Plan


def side_effects(
    plan: Plan, session: Session, inputs: dict[str, Array], settled: Container[str]
) -> list[str]:
    found = []
    for buffer in (b for b in plan.inputs if not b.arg.is_output and b.name not in settled):
        if where := _changed(buffer, session, inputs[buffer.name]):
            found.append(
                f"the kernel changed its input `{buffer.name}` {where}; if it should,"
                " mark it `inout`"
            )
    for buffer in plan.scratch:
        if buffer.arg.clear != "clean":
            continue
        if where := _changed(buffer, session, np.zeros(buffer.shape, buffer.dtype.numpy)):
            found.append(f"the kernel left the `clean` scratch `{buffer.name}` non-zero {where}")
    return found


def _changed(buffer: Buffer, session: Session, before: Array) -> str:
    old, new = (
        array.ravel().view(f"u{buffer.dtype.size}") for array in (before, session.read(buffer.name))
    )
    places = np.flatnonzero(old != new)
    if not places.size:
        return ""
    first = [int(i) for i in np.unravel_index(places[0], buffer.shape)]
    return f"in {places.size} element(s), first at {first}"
