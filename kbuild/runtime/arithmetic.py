"""The operations of planning expressions, for kbuild's evaluator and for printed planners."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from .dtypes import DTYPES, dtype_name
from .rounding import cdiv, round_up

FAILURES = (ArithmeticError, TypeError, ValueError)  # all that an operation here can raise


def explain(failure: Exception) -> tuple[str, str]:
    """Return the message and the hint for an operation that failed."""
    if isinstance(failure, ZeroDivisionError):
        return "division by zero", "rule this case out in `require`"
    if isinstance(failure, OverflowError):
        return "the result does not fit in 64 bits", ""
    if isinstance(failure, TypeError):
        return "this needs integers", "`//` and `cdiv` give them"
    return str(failure), ""


def fit(value: Any) -> Any:
    """Return `value`, unless it is an integer that needs more than 64 bits."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise OverflowError
    return value


def number(value: Any) -> Any:
    """Return `value`, unless it is text."""
    if isinstance(value, str):
        raise ValueError(f"{value!r} is text, and a number is needed here")
    return value


def equal(left: Any, right: Any) -> bool:
    """Compare two numbers or two texts. A dtype equals each of its spellings."""
    if not (isinstance(left, str) and isinstance(right, str)):
        return bool(number(left) == number(right))
    if left in DTYPES or right in DTYPES:
        return dtype_name(left) == dtype_name(right)
    return left == right


def power(base: Any, exponent: Any) -> Any:
    if not (isinstance(base, int) and isinstance(exponent, int)):
        return math.pow(base, exponent)
    if exponent < 0:
        raise ValueError("an integer has no negative power; write the base as a float")
    return fit(base ** (exponent if abs(base) <= 1 else min(exponent, 65)))


def shift_left(value: Any, bits: Any) -> Any:
    return value << min(bits, 65)


def sizeof(spelled: Any) -> int:
    name = dtype_name(spelled) if isinstance(spelled, str) else spelled
    if name not in DTYPES:
        raise ValueError(f"`sizeof` takes a dtype, not {spelled!r}")
    return DTYPES[name].size


def clamp(value: Any, low: Any, high: Any) -> Any:
    return max(low, min(value, high))


def next_pow2(value: Any) -> int:
    value = operator.index(value)
    return 1 << (value - 1).bit_length() if value > 1 else 1


def prev_pow2(value: Any) -> int:
    value = operator.index(value)
    return 1 << (value.bit_length() - 1) if value > 1 else 1


def byte_count(*factors: int) -> int:
    """Return the product of an element's bytes and some sizes, or -1 if that needs over 63 bits."""
    product = math.prod(factors)
    return product if product < 2**63 else -1


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "clamp": clamp,
    "cdiv": lambda a, b: cdiv(operator.index(a), operator.index(b)),
    "round_up": lambda a, b: round_up(operator.index(a), operator.index(b)),
    "next_pow2": next_pow2,
    "prev_pow2": prev_pow2,
    "gcd": math.gcd,
    "sizeof": sizeof,
    # The planner's own checks use these. A recipe cannot call them.
    "byte_count": byte_count,
    "is_integer": lambda value: isinstance(value, int),
    "as_integer": operator.index,
}
TEXT_FUNCTIONS = ("sizeof", "is_integer")  # the functions that accept text
