"""The functions of planning expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.rounding import cdiv, round_up


def fit(value: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise OverflowError("the result does not fit in 64 bits")
    return value


def power(base: Any, exponent: Any) -> Any:
    if not (isinstance(base, int) and isinstance(exponent, int)):
        return math.pow(base, exponent)
    if exponent < 0:
        raise ValueError("an integer has no negative power; write the base as a float")
    return fit(base ** (exponent if abs(base) <= 1 else min(exponent, 65)))


def shift_left(value: Any, bits: Any) -> Any:
    return value << min(bits, 65)


def sizeof(name: Any) -> int:
    if name not in DTYPES:
        raise ValueError(f"`sizeof` takes a dtype, not {name!r}")
    return DTYPES[name].size


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "clamp": lambda value, low, high: max(low, min(value, high)),
    "cdiv": lambda a, b: cdiv(operator.index(a), operator.index(b)),
    "round_up": lambda a, b: round_up(operator.index(a), operator.index(b)),
    "next_pow2": lambda a: 1 << max(operator.index(a) - 1, 0).bit_length(),
    "prev_pow2": lambda a: 1 << (max(operator.index(a), 1).bit_length() - 1),
    "gcd": math.gcd,
    "sizeof": sizeof,
}
