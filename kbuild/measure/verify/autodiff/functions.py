"""A rule for each NumPy function that is not elementwise. Most are made of simpler ones."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kbuild.device.protocol import Array
from kbuild.measure.verify.autodiff.tape import Elements, NotDifferentiable, accurate_sum
from kbuild.measure.verify.autodiff.traced import (
    RULES,
    TAPE,
    Traced,
    elements_of,
    record,
    times,
    values_of,
)

Rule = Callable[..., Any]


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def traced(array: Any) -> Any:
    return array if isinstance(array, Traced) else Traced(elements_of(array))


# Functions that only move elements.


def _move(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Call `function` on the values of `arrays`, and again on their slots."""
    sources = [elements_of(array) for array in arrays]
    values = function(*(source.values for source in sources))
    slots = function(*(source.slots for source in sources))
    if isinstance(values, list | tuple):
        return [Traced(Elements(*pair)) for pair in zip(values, slots, strict=True)]
    return Traced(Elements(np.asarray(values), np.asarray(slots)))


def _move_one(function: Callable[..., Any], array: Any, *args: Any, **options: Any) -> Any:
    return _move(lambda plain: function(plain, *args, **options), [array])


def _join(function: Callable[..., Any], arrays: Any, *args: Any, **options: Any) -> Any:
    return _move(lambda *plain: function(plain, *args, **options), list(arrays))


_MOVE_ONE: tuple[Callable[..., Any], ...] = (
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.copy, np.real),
    *(np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.atleast_1d, np.atleast_2d),
    *(np.flip, np.fliplr, np.flipud, np.roll, np.rot90, np.tile, np.repeat, np.resize),
    *(np.take, np.take_along_axis, np.delete, np.diag, np.diagonal, np.tril, np.triu),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, sliding_window_view),
)
_JOIN: tuple[Callable[..., Any], ...] = (
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack),
)
RULES.update({function.__name__: partial(_move_one, function) for function in _MOVE_ONE})
RULES.update({function.__name__: partial(_join, function) for function in _JOIN})
RULES["matrix_transpose"] = lambda x: x.mT
RULES["astype"] = Traced.astype


@rule("where")
def _where(condition: Any, *branches: Any) -> Any:
    mask = values_of(condition)
    return _move(partial(np.where, mask), branches) if branches else np.nonzero(mask)


@rule("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


@rule("append")
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return _move(partial(np.append, axis=axis), [arr, values])


@rule("pad")
def _pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _move_one(np.pad, array, pad_width, mode)
    if mode != "constant":
        raise NotDifferentiable(f"kbuild has no derivative for `pad` with the mode `{mode}`")
    return _move(
        lambda inner, outer: np.pad(inner, pad_width, constant_values=outer),
        [array, constant_values],
    )


@rule("sort")
def _sort(a: Any, axis: int | None = -1, **options: Any) -> Any:
    order = np.argsort(values_of(a), axis, kind="stable")
    return np.take_along_axis(a, order, axis)


@rule("partition")
def _partition(a: Any, kth: Any, axis: int | None = -1) -> Any:
    return _sort(a, axis)


@rule("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    for limit, bound in (
        (np.maximum, bounds.get("min", a_min)),
        (np.minimum, bounds.get("max", a_max)),
    ):
        if bound is not None:
            a = limit(a, bound)
    return a


@rule("nan_to_num")
def _nan_to_num(x: Any, *args: Any, **options: Any) -> Any:
    return _where(np.isfinite(x), x, np.nan_to_num(np.array(values_of(x)), *args, **options))


@rule("copyto")
def _copyto(dst: Any, src: Any, where: Any = True) -> None:
    dst[...] = _where(where, src, dst)


@rule("put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    index = list(np.indices(np.shape(indices), sparse=True))
    index[axis] = indices
    arr[tuple(index)] = values


def _like(function: Callable[..., Any], array: Any, *args: Any, **options: Any) -> Any:
    made = function(values_of(array), *args, **options)
    return traced(made) if made.dtype.kind == "f" else made


for _maker in (np.zeros_like, np.ones_like, np.empty_like, np.full_like):
    RULES[_maker.__name__] = partial(_like, _maker)


# Sums and other reductions.


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(a.ndim))
    return tuple(axis) if isinstance(axis, tuple | list) else (axis,)


def _finish(kept: Any, axis: Any, keepdims: bool) -> Any:
    return kept if keepdims else kept.squeeze(_axes(kept, axis))


@rule("sum")
def _sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if where is not True:
        a = _where(where, a, 0)
    values = TAPE.get().disturb(accurate_sum(values_of(a), axis))
    total = record(values, (a, partial(_spread, a.shape)))
    return _finish(total if initial is None else total + initial, axis, keepdims)


def _spread(shape: tuple[int, ...], gradient: Array) -> Array:
    return np.broadcast_to(gradient, shape)


@rule("nansum")
def _nansum(a: Any, *args: Any, **options: Any) -> Any:
    return _sum(a, *args, **options, where=~np.isnan(a))


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[each] for each in _axes(a, axis))
    return np.broadcast_to(where, a.shape).sum(axis, keepdims=keepdims)


@rule("mean")
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    return _sum(a, axis, keepdims=keepdims, where=where) / _count(a, axis, keepdims, where)


@rule("average")
def _average(a: Any, axis: Any = None, weights: Any = None, keepdims: bool = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    if np.ndim(weights) != np.ndim(a):
        weights = np.moveaxis(np.expand_dims(weights, tuple(range(1, a.ndim))), 0, axis)
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


@rule("var")
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    squares = np.square(a - _mean(a, axis, keepdims=True, where=where))
    count = _count(a, axis, keepdims, where)
    return _sum(squares, axis, keepdims=keepdims, where=where) / np.maximum(count - ddof, 0)


@rule("std")
def _std(*args: Any, **options: Any) -> Any:
    return np.sqrt(_var(*args, **options))


def _extreme(
    function: Callable[..., Any],
    a: Any,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """The elements of a tie share the gradient."""
    values = values_of(a)
    best = function(values, axis, keepdims=True, **options)

    def pullback(gradient: Array) -> Array:
        is_best = (values == best) & options.get("where", True)
        return times(gradient, is_best / np.maximum(is_best.sum(axis, keepdims=True), 1))

    return _finish(record(best, (a, pullback)), axis, keepdims)


RULES.update(dict.fromkeys(("max", "amax"), partial(_extreme, np.max)))
RULES.update(dict.fromkeys(("min", "amin"), partial(_extreme, np.min)))


@rule("norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro"):
        ord = 2
    elif len(_axes(x, axis)) > 1:
        raise NotDifferentiable(f"kbuild has no derivative for the matrix norm `{ord}`")
    if math.isinf(ord):
        return _extreme(np.max if ord > 0 else np.min, abs(x), axis, keepdims=keepdims)
    return _sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@rule("vector_norm")
def _vector_norm(x: Any, axis: int | None = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(x, None if ord == 2 else ord, axis, keepdims)


@rule("logaddexp.reduce")
def _log_sum_exp(a: Any, axis: Any = 0, keepdims: bool = False, **options: Any) -> Any:
    values = values_of(a)
    total = np.logaddexp.reduce(values, axis, keepdims=True, **options)
    return _finish(record(total, (a, lambda g: times(g, np.exp(values - total)))), axis, keepdims)


@rule("cumsum")
def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    if axis is None:
        a, axis = a.ravel(), 0
    total = values_of(a).cumsum(axis)
    return record(total, (a, lambda g: np.flip(np.flip(g, axis).cumsum(axis), axis)))


def _scan(combine: np.ufunc, a: Any, axis: int | None = 0, dtype: Any = None) -> Any:
    """An inclusive scan, in a number of steps that is the logarithm of its length."""
    if axis is None:
        a, axis = a.ravel(), 0
    a = np.moveaxis(a, axis, 0)
    distance = 1
    while distance < len(a):
        a = np.concatenate([a[:distance], combine(a[:-distance], a[distance:])])
        distance *= 2
    return np.moveaxis(a, 0, axis)


@rule("prod")
def _prod(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    for each in _axes(a, axis):
        one = np.ones_like(_sum(a, each, keepdims=True))
        a = np.take(_scan(np.multiply, np.concatenate([one, a], each), each), [-1], each)
    return _finish(a, axis, keepdims)


def _reduce(name: str, a: Any, axis: Any = 0, **options: Any) -> Any:
    options.pop("dtype", None)
    return RULES[name](a, axis, **options)


_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
for _ufunc, _name in _REDUCTIONS.items():
    RULES[f"{_ufunc}.reduce"] = partial(_reduce, _name)
for _combine in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp):
    RULES[f"{_combine.__name__}.accumulate"] = partial(_scan, _combine)
RULES["cumprod"] = lambda a, axis=None, dtype=None: _scan(np.multiply, a, axis)


@rule("diff")
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    end_shape = list(a.shape)
    end_shape[axis] = 1
    parts = [part for part in (prepend, a, append) if part is not None]
    parts = [part if np.ndim(part) else np.broadcast_to(part, end_shape) for part in parts]
    a = np.moveaxis(np.concatenate(parts, axis), axis, 0)
    for _ in range(n):
        a = a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


@rule("trace")
def _trace(a: Any, *args: Any, **options: Any) -> Any:
    return np.diagonal(a, *args, **options).sum(-1)


@rule("add.at")
def _add_at(a: Any, indices: Any, b: Any) -> None:
    added = np.zeros(a.shape)
    np.add.at(added, indices, values_of(b))
    a[...] = a + record(added, (b, lambda g: g[indices]))


@rule("bincount")
def _bincount(x: Any, weights: Any, minlength: int = 0) -> Any:
    return record(np.bincount(x, values_of(weights), minlength), (weights, lambda g: g[x]))


@rule("apply_along_axis")
def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **options: Any) -> Any:
    lines = np.moveaxis(arr, axis, -1)
    outer = lines.shape[:-1]
    results = traced([func1d(lines[index], *args, **options) for index in np.ndindex(outer)])
    added = range(results.ndim - 1)  # the axes of one result take the place of `axis`
    results = results.reshape(outer + results.shape[1:])
    return np.moveaxis(
        results, [len(outer) + i for i in added], [axis % arr.ndim + i for i in added]
    )


@rule("polyval")
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(traced(x))
    for coefficient in p:
        total = total * x + coefficient
    return total


# Products.


@rule("matmul")
def _matmul(a: Any, b: Any) -> Any:
    a, b = traced(a), traced(b)
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    left, right = values_of((a, b))
    return record(
        left @ right,
        (a, lambda g: g @ right.swapaxes(-1, -2)),
        (b, lambda g: left.swapaxes(-1, -2) @ g),
    )


@rule("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = traced(a), traced(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    count = np.size(left)
    a = np.moveaxis(a, left, range(a.ndim - count, a.ndim))
    b = np.moveaxis(b, right, range(count))
    rows, inner, cols = a.shape[: a.ndim - count], math.prod(b.shape[:count]), b.shape[count:]
    product = a.reshape(math.prod(rows), inner) @ b.reshape(inner, math.prod(cols))
    return product.reshape(rows + cols)


@rule("dot")
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return a * b
    return _tensordot(a, b, (-1, max(np.ndim(b) - 2, 0)))


RULES["inner"] = lambda a, b: _tensordot(a, b, (-1, -1))
RULES["vdot"] = lambda a, b: np.ravel(a) @ np.ravel(b)
RULES["vecdot"] = lambda a, b, axis=-1: (a * b).sum(axis)
RULES["outer"] = lambda a, b: np.ravel(a)[:, None] * np.ravel(b)
RULES["multiply.outer"] = lambda a, b: _tensordot(a, b, 0)


def _explicit_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return the letters of each operand and of the result, with none left implied."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(sorted(set(string.ascii_letters) - set(subscripts)))[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    pairs = zip(terms, counts, strict=True)
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in pairs]
    return terms, result.replace("...", spare)


@rule("einsum")
def _einsum(subscripts: Any, *operands: Any, **options: Any) -> Any:
    if not isinstance(subscripts, str):
        raise NotDifferentiable("its `einsum` has lists, and not a string, for subscripts")
    arrays = [traced(operand) for operand in operands]
    terms, result = _explicit_subscripts(subscripts, [array.ndim for array in arrays])
    for index, term in enumerate(terms):
        terms[index] = "".join(dict.fromkeys(term))
        if terms[index] != term:  # a repeated letter takes a diagonal
            arrays[index] = arrays[index].moved(partial(np.einsum, f"{term}->{terms[index]}"))
    values = values_of(arrays)

    def pullback(index: int, gradient: Array) -> Array:
        others = [result, *terms[:index], *terms[index + 1 :]]
        shared = "".join(letter for letter in terms[index] if letter in "".join(others))
        factors = [gradient, *values[:index], *values[index + 1 :]]
        product = np.einsum(f"{','.join(others)}->{shared}", *factors, optimize=True)
        summed = [axis for axis, letter in enumerate(terms[index]) if letter not in shared]
        return np.expand_dims(product, summed)

    product = np.array(np.einsum(f"{','.join(terms)}->{result}", *values, optimize=True))
    return record(product, *((array, partial(pullback, i)) for i, array in enumerate(arrays)))


@rule("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    if len(v) > len(a):
        a, v = v, a
    full = sliding_window_view(np.pad(a, len(v) - 1), len(v)) @ v[::-1]
    if mode == "same":
        return full[(len(v) - 1) // 2 :][: len(a)]
    return full[len(v) - 1 : len(a)] if mode == "valid" else full


@rule("correlate")
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(v) > len(a):
        return _correlate(v, a, mode)[::-1]
    return _convolve(a, v[::-1], mode)


@rule("inv")
def _inv(a: Any) -> Any:
    inverse = np.linalg.inv(values_of(a))
    transposed = inverse.swapaxes(-1, -2)
    return record(inverse, (a, lambda g: -transposed @ g @ transposed))


RULES["solve"] = lambda a, b: _inv(a) @ b
