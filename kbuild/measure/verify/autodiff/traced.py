"""The array that a reference gets while it is differentiated. NumPy hands it every call on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from kbuild.device.protocol import Array
from kbuild.measure.verify.autodiff.elementwise import DERIVATIVES, STEPS, Derivative
from kbuild.measure.verify.autodiff.tape import Elements, NotDifferentiable, Pullback, Tape

TAPE: ContextVar[Tape] = ContextVar("tape")
# What stands in for each NumPy function, by its name, such as "sum" or "add.at". functions.py
# fills this.
RULES: dict[str, Callable[..., Any]] = {}

# Each of these methods is the NumPy function of its name.
_METHODS = frozenset(
    {"all", "any", "argmax", "argmin", "argpartition", "argsort", "clip", "cumprod"}
    | {"cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat"}
    | {"round", "searchsorted", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"}
)
_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides")


def replace_traced(nested: Any, convert: Callable[[Traced], Any]) -> Any:
    """Return `nested` with each traced array in its lists, tuples and dicts converted."""
    if isinstance(nested, Traced):
        return convert(nested)
    if type(nested) in (list, tuple):
        return type(nested)(replace_traced(item, convert) for item in nested)
    if type(nested) is dict:
        return {key: replace_traced(item, convert) for key, item in nested.items()}
    return nested


def values_of(nested: Any) -> Any:
    return replace_traced(nested, lambda array: array.elements.values)


def traced_in(nested: Any) -> list[Traced]:
    found: list[Traced] = []
    replace_traced(nested, found.append)
    return found


def elements_of(array: Any) -> Elements:
    """Return the elements of a traced array, of a nested list of them, or of a constant."""
    if isinstance(array, Traced):
        return array.elements
    if traced_in(array):
        items = [elements_of(item) for item in array]
        return Elements(np.array([i.values for i in items]), np.array([i.slots for i in items]))
    return Elements(np.array(array, np.float64, order="C"))


def is_floating(dtype: Any) -> bool:
    kind = np.dtype(dtype)
    return kind.kind == "f" or "float" in kind.name  # bfloat16 and fp8 are not of the kind "f"


def record(values: Any, *operands: tuple[Any, Pullback]) -> Traced:
    traced = [(each.elements, pullback) for each, pullback in operands if isinstance(each, Traced)]
    return Traced(TAPE.get().record(values, traced))


def times(gradient: Array, derivative: Any) -> Array:
    """A branch that `np.where` did not take passes nothing back, even if its derivative is NaN."""
    product: Array = gradient * derivative
    return np.where(gradient == 0, 0.0, product) if np.isnan(product).any() else product


def elementwise(
    function: Callable[..., Any], derivatives: Sequence[Derivative], operands: Sequence[Any]
) -> Traced:
    # The tape can undo a later change to a traced array, but not one to a plain array.
    values = [values_of(each) if isinstance(each, Traced) else np.array(each) for each in operands]
    result = np.asarray(function(*values), np.float64, order="C")

    def pullback(derivative: Derivative, gradient: Array) -> Array:
        return times(gradient, derivative(result, *values))

    pairs = zip(operands, derivatives, strict=True)
    return record(result, *((each, partial(pullback, derivative)) for each, derivative in pairs))


def without_derivative(
    name: str, function: Callable[..., Any], args: Any, options: Mapping[str, Any]
) -> Any:
    """Call a function that has no rule. That is right only if no gradient can flow through it."""
    result = function(*values_of(args), **values_of(options))
    parts = result if isinstance(result, tuple | list) else [result]
    has_floats = any(np.asarray(part).dtype.kind in "fc" for part in parts)
    is_constant = all(each.elements.is_constant for each in traced_in([args, options]))
    if not is_constant and name not in STEPS and (has_floats or result is None):
        raise NotDifferentiable(f"kbuild has no derivative for `{name}`")
    if isinstance(result, np.ndarray) and result.dtype == np.float64:
        return Traced(elements_of(result))
    return result


class Traced(NDArrayOperatorsMixin):
    """An array of f64. Whatever is not a float, such as a mask, is a plain NumPy array."""

    def __init__(self, elements: Elements) -> None:
        self.elements = elements

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        mask = options.pop("where", True) if method == "__call__" else True
        result: Any
        if name in DERIVATIVES:
            result = elementwise(ufunc, DERIVATIVES[name], operands)
        elif name in RULES:
            result = RULES[name](*operands, **options)
        else:
            result = without_derivative(name, getattr(ufunc, method), operands, options)
        if mask is not True and out is not None:
            result = np.where(mask, result, out)
        if out is None or (out.ndim == 0 and out is operands[0]):  # `+=` on a scalar makes another
            return result
        out[...] = result
        return out

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, options: dict[str, Any]
    ) -> Any:
        name = function.__name__
        out = options.pop("out", None)
        if name in RULES:
            result = RULES[name](*args, **options)
        else:
            result = without_derivative(name, function, args, options)
        if out is None:
            return result
        out[...] = result
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not self.elements.is_constant and (dtype is None or is_floating(dtype)):
            raise NotDifferentiable("it turns a value into a plain NumPy array")
        return np.array(self.elements.values, dtype)

    def __float__(self) -> float:
        if not self.elements.is_constant:
            raise NotDifferentiable("it turns a value into a Python float")
        return float(self.elements.values.item())

    def __int__(self) -> int:
        return int(self.elements.values.item())

    def __bool__(self) -> bool:
        return bool(self.elements.values)

    def __len__(self) -> int:
        return len(self.elements.values)

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.elements.values)

    def __getitem__(self, index: Any) -> Traced:
        return self.moved(lambda array: array[index])

    def __setitem__(self, index: Any, source: Any) -> None:
        TAPE.get().assign(self.elements, index, elements_of(source))

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTES:
            return getattr(self.elements.values, name)
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise NotDifferentiable(f"kbuild has no derivative for an array's `.{name}`")
        raise AttributeError(name)

    def moved(self, move: Callable[[Array], Any]) -> Traced:
        """Return the result of a function that only selects or rearranges elements."""
        own = self.elements
        return Traced(Elements(np.asarray(move(own.values)), np.asarray(move(own.slots))))

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.moved(lambda array: array.swapaxes(-1, -2))

    def transpose(self, *axes: Any) -> Traced:
        return self.moved(lambda array: array.transpose(*axes))

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return self.moved(lambda array: array.reshape(*shape, **options))

    def copy(self, order: Any = "C") -> Traced:
        return self.moved(lambda array: array.copy(order))

    def flatten(self, order: Any = "C") -> Traced:
        return self.moved(lambda array: array.flatten(order))

    def item(self, *index: Any) -> Traced:
        return self.moved(lambda array: array.item(*index))

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, **options: Any) -> Any:
        """Rounding to a narrower float has the derivative 1, as it has in torch."""
        if not is_floating(dtype):
            return self.elements.values.astype(dtype)
        return elementwise(lambda x: x.astype(dtype), DERIVATIVES["positive"], [self])
