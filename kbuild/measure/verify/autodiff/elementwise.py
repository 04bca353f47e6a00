"""The derivatives of elementwise functions, by their names in NumPy, SciPy and `math`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# It takes the result, and then the operands.
Derivative = Callable[..., Any]

# Each of these is constant between its jumps.
STEPS = frozenset(
    {
        "floor",
        "ceil",
        "trunc",
        "fix",
        "rint",
        "round",
        "around",
        "sign",
        "floor_divide",
        "heaviside",
    }
)


def _share(result: Any, own: Any, other: Any) -> Any:
    """The derivative of a maximum or a minimum. The operands of a tie get half each."""
    return np.where(own == other, 0.5, own == result)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_density(x: Any) -> Any:
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


_CHOICE = (_share, lambda y, a, b: _share(y, b, a))
_POWER = (
    lambda y, a, b: np.where(b == 0, 0, b * a ** (b - 1.0)),
    lambda y, a, b: np.where(y == 0, 0, y * np.log(a)),
)

# For each function, its derivative by each operand.
DERIVATIVES: dict[str, tuple[Derivative, ...]] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: -np.trunc(a / b)),
    "power": _POWER,
    "float_power": _POWER,
    "maximum": _CHOICE,
    "minimum": _CHOICE,
    "fmax": _CHOICE,
    "fmin": _CHOICE,
    "copysign": (lambda y, a, b: np.sign(a) * np.sign(y), lambda y, a, b: 0),
    "ldexp": (lambda y, a, b: np.ldexp(1.0, b), lambda y, a, b: 0),
    "hypot": (lambda y, a, b: a / y, lambda y, a, b: b / y),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "logaddexp": (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    "logaddexp2": (lambda y, a, b: np.exp2(a - y), lambda y, a, b: np.exp2(b - y)),
    "xlogy": (lambda y, a, b: np.log(b), lambda y, a, b: np.where(a == 0, 0, a / b)),
    "positive": (lambda y, x: 1,),
    "conjugate": (lambda y, x: 1,),
    "negative": (lambda y, x: -1,),
    "absolute": (lambda y, x: np.sign(x),),
    "fabs": (lambda y, x: np.sign(x),),
    "reciprocal": (lambda y, x: -y * y,),
    "square": (lambda y, x: 2 * x,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * np.log(2),),
    "expm1": (lambda y, x: np.exp(x),),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / (x * np.log(2)),),
    "log10": (lambda y, x: 1 / (x * np.log(10)),),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sin": (lambda y, x: np.cos(x),),
    "cos": (lambda y, x: -np.sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "arcsin": (lambda y, x: 1 / np.sqrt(1 - x * x),),
    "arccos": (lambda y, x: -1 / np.sqrt(1 - x * x),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "tanh": (lambda y, x: np.cosh(x) ** -2.0,),
    "arcsinh": (lambda y, x: 1 / np.sqrt(x * x + 1),),
    "arccosh": (lambda y, x: 1 / np.sqrt(x * x - 1),),
    "arctanh": (lambda y, x: 1 / (1 - x * x),),
    "deg2rad": (lambda y, x: np.pi / 180,),
    "radians": (lambda y, x: np.pi / 180,),
    "rad2deg": (lambda y, x: 180 / np.pi,),
    "degrees": (lambda y, x: 180 / np.pi,),
    "erf": (lambda y, x: 2 / np.sqrt(np.pi) * np.exp(-x * x),),
    "erfc": (lambda y, x: -2 / np.sqrt(np.pi) * np.exp(-x * x),),
    "erfinv": (lambda y, x: np.sqrt(np.pi) / 2 * np.exp(y * y),),
    "ndtr": (lambda y, x: _normal_density(x),),
    "log_ndtr": (lambda y, x: np.exp(-x * x / 2 - y) / np.sqrt(2 * np.pi),),
    "expit": (lambda y, x: y * _sigmoid(-x),),
    "log_expit": (lambda y, x: _sigmoid(-x),),
    "logit": (lambda y, x: 1 / (x * (1 - x)),),
}
