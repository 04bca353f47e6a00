"""From arrays' shapes to a recipe's dimensions, and back. A length may be a symbol of torch's."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .errors import ArgumentError
from .signature import Argument, Signature

Shape = tuple[Any, ...]


class DimensionSource(NamedTuple):
    """The axis that a dimension is read from. Its length is `factor * dimension + offset`."""

    dimension: str
    array: str
    axis: int
    factor: int
    offset: int


def inputs_first(arguments: Iterable[Argument]) -> list[Argument]:
    """The inputs decide a call's sizes, and `out` buffers are then held to those."""
    return sorted(arguments, key=lambda argument: argument.role == "out")


def dimension_sources(signature: Signature, passed: Collection[str]) -> list[DimensionSource]:
    """Find the first axis that gives each dimension which was not `passed` itself.

    The plan's shapes later check all the other axes. A dimension is left out, and is 0, if only
    optional inputs that are not given have it.
    """
    sources: dict[str, DimensionSource] = {}
    of_absent = set()
    for argument in inputs_first(signature.arguments):
        for axis, size in enumerate(argument.sizes):
            if not size or not size.dimension or size.dimension in passed:
                continue
            if argument.name in passed:
                found = DimensionSource(size.dimension, argument.name, axis, *size[1:])
                sources.setdefault(size.dimension, found)
            elif argument.role != "out":
                of_absent.add(size.dimension)
            else:
                of_absent.discard(size.dimension)
    for name in signature.dimensions:
        if name not in sources and name not in passed and name not in of_absent:
            raise ArgumentError(f"cannot infer `{name}` from the arrays' shapes; pass `{name}=`")
    return list(sources.values())


def merge_leading_axes(
    arguments: Iterable[Argument], shapes: Mapping[str, Sequence[Any]]
) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Return each array's shape over its declared axes, and the axes that each `*rows` stands for.

    `arguments` has the inputs first.
    """
    merged = {}
    leading: dict[str, Shape] = {}
    first_arrays: dict[str, str] = {}
    for argument in arguments:
        name = argument.name
        shape = tuple(shapes[name])
        rank = len(argument.sizes)
        if not argument.leading:
            if len(shape) != rank:
                raise ArgumentError(f"`{name}` has {len(shape)} axes, and needs {rank}")
            merged[name] = shape
            continue
        count = len(shape) - (rank - 1)
        if count < 0:
            raise ArgumentError(f"`{name}` has {len(shape)} axes, and needs at least {rank - 1}")
        own = shape[:count]
        wanted = leading.setdefault(argument.leading, own)
        first = first_arrays.setdefault(argument.leading, name)
        if own != wanted:
            other = f"`{first}` has {list(wanted)}"
            raise ArgumentError(f"`{name}` has the leading axes {list(own)}, and {other}")
        merged[name] = (math.prod(own), *shape[count:])
    return merged, leading


def with_leading_axes(argument: Argument, shape: Shape, leading: Mapping[str, Shape]) -> Shape:
    """Return an output's shape with the caller's leading axes in place of its first."""
    if argument.leading in leading:
        return leading[argument.leading] + shape[1:]
    return shape


def infer_dimensions(
    signature: Signature, shapes: Mapping[str, Sequence[Any]], numbers: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Shape]]:
    """Return every dimension of a call that passes these, and what each `*rows` stands for."""
    arrays = inputs_first(each for each in signature.arguments if each.name in shapes)
    merged, leading = merge_leading_axes(arrays, shapes)
    found = {name: numbers.get(name, 0) for name in signature.dimensions}
    for source in dimension_sources(signature, {*shapes, *numbers}):
        length = merged[source.array][source.axis]
        found[source.dimension] = (length - source.offset) // source.factor
    return found, leading
