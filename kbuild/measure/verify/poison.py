"""Poison is a byte that fills what a kernel must not read, and shows what it has not written."""

from __future__ import annotations

import numpy as np

from kbuild.device.protocol import Array, Session
from kbuild.plan.plan import Plan


def fill_with_poison(session: Session, plan: Plan, byte: int, with_scratch: bool) -> None:
    """Fill the buffers whose contents a launch must not depend on."""
    stale = [buffer for buffer in plan.outputs if not buffer.arg.is_input]
    if with_scratch:
        stale += [buffer for buffer in plan.scratch if buffer.arg.clear != "clean"]
    session.poison([buffer.name for buffer in stale], byte)


def other_poison(byte: int) -> int:
    """Return the poison for a second launch. As floats, NaN and a huge number change places.

    A kernel may write the poison's value by chance, but then it does not write the other one.
    """
    return byte ^ 0x84


def bytes_of(array: Array) -> Array:
    """Return the array with one more axis, for the bytes of each element."""
    return np.ascontiguousarray(array).reshape(*array.shape, 1).view(np.uint8)


def holds_poison(array: Array, byte: int) -> Array:
    return np.asarray(np.all(bytes_of(array) == byte, axis=-1))
