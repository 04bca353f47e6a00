"""The `np` and `math` that a reference sees while it is differentiated.

NumPy hands a call to a traced array only if that is among its arguments. But `np.zeros` must make
an array that can be assigned traced values, and `np.asarray` and `math.exp` must not strip them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kbuild.measure.verify.autodiff.elementwise import DERIVATIVES
from kbuild.measure.verify.autodiff.functions import traced
from kbuild.measure.verify.autodiff.traced import (
    Traced,
    elementwise,
    is_floating,
    traced_in,
    values_of,
)
from kbuild.measure.verify.libraries import CONVERTERS, MAKERS, Overlay


def _make(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    made = function(*args, **options)
    return traced(made) if not isinstance(made, Traced) and is_floating(made.dtype) else made


def _convert(function: Callable[..., Any], array: Any, dtype: Any = None, **options: Any) -> Any:
    if not traced_in(array):
        return _make(function, array, dtype, **options)
    array = traced(array)
    if dtype is not None and np.dtype(dtype) != np.float64:
        return array.astype(dtype)
    return np.copy(array) if function is np.array else array


def _full(shape: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    if isinstance(fill_value, Traced):
        return np.broadcast_to(fill_value, shape).copy()
    return _make(np.full, shape, fill_value, *args, **options)


class _MathFunction:
    """A function of `math`, which takes a traced array too."""

    def __init__(self, name: str) -> None:
        self._plain = getattr(math, name)
        self._derivatives = DERIVATIVES[name]

    def __call__(self, *operands: Any) -> Any:
        if not traced_in(operands):
            return self._plain(*operands)
        return elementwise(np.vectorize(self._plain, "d"), self._derivatives, operands)


def _vectorize(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[..., Any]:
    plain = np.vectorize(function, *args, **options)

    def vectorized(*operands: Any) -> Any:
        if not traced_in(operands):
            return plain(*operands)
        if isinstance(function, _MathFunction):
            return function(*operands)
        shape = np.broadcast_shapes(*map(np.shape, operands))
        columns = [np.broadcast_to(operand, shape).ravel() for operand in operands]
        return traced([function(*row) for row in zip(*columns, strict=True)]).reshape(shape)

    return vectorized


def _on_list(function: Callable[..., Any], array: Any, *args: Any, **options: Any) -> Any:
    """NumPy does not look into a list for traced arrays."""
    return function(traced(array) if traced_in(array) else array, *args, **options)


def _log_sum_exp(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    a = traced(a)
    largest = np.nan_to_num(values_of(a).max(axis, keepdims=True, initial=-np.inf), neginf=0)
    kept = largest + np.log(np.exp(a - largest).sum(axis, keepdims=True))
    return kept if keepdims else kept.squeeze(axis)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return x - _log_sum_exp(x, axis, keepdims=True)


# SciPy's elementwise functions hand their calls to a traced array, and these do not.
_SCIPY_SPECIAL = {
    "logsumexp": _log_sum_exp,
    "log_softmax": _log_softmax,
    "softmax": lambda x, axis=None: np.exp(_log_softmax(x, axis)),
}
_REDUCTIONS = ("sum", "mean", "prod", "max", "min")
_MAKERS_LIKE = ("zeros_like", "ones_like", "empty_like", "full_like")
NUMPY = Overlay(
    np,
    {
        **{name: partial(_make, getattr(np, name)) for name in MAKERS + _MAKERS_LIKE},
        **{name: partial(_convert, getattr(np, name)) for name in CONVERTERS},
        **{name: partial(_on_list, getattr(np, name)) for name in _REDUCTIONS},
        "full": _full,
        "vectorize": _vectorize,
    },
)
MATH = Overlay(math, {name: _MathFunction(name) for name in DERIVATIVES if hasattr(math, name)})


def import_traced(*args: Any, **options: Any) -> Any:
    """Stand in for `__import__`, so that a reference's file gets these modules as well."""
    module = __import__(*args, **options)
    if module.__name__ == "scipy.special":
        return Overlay(module, _SCIPY_SPECIAL)
    if module.__name__ == "scipy":
        return Overlay(module, {"special": import_traced("scipy.special", fromlist=["softmax"])})
    return {np: NUMPY, math: MATH}.get(module, module)
