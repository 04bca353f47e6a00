"""Check a call's arguments against the recipe's."""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .arrays import NUMPY, View, library_of
from .dtypes import DTYPES, DType
from .errors import ArgumentError
from .signature import Argument, Signature


def name_arguments(
    signature: Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what was passed, by name and in the caller's order.

    Positional arguments fill the inputs in order. If there are more of them than inputs left to
    fill, they fill all the arguments in order, the `out` buffers included.
    """
    names = [argument.name for argument in signature.arguments]
    inputs = [argument.name for argument in signature.arguments if argument.role != "out"]
    for name in named:
        if name not in names and name not in signature.dimensions:
            raise ArgumentError(f"it has no argument `{name}`; it takes {', '.join(names)}")
    if len(positional) > len(names):
        raise ArgumentError(f"it takes {', '.join(names)}, and {len(positional)} were given")
    inputs_left = sum(name not in named for name in inputs)
    order = inputs if len(positional) <= inputs_left else names
    passed = dict(zip(order, positional, strict=False))
    for name in passed:
        if name in named:
            raise ArgumentError(f"`{name}` is given twice")
    passed.update(named)
    for name in inputs:
        if passed.get(name) is None:
            raise ArgumentError(f"`{name}` is missing")
    return passed


def view_of(name: str, array: Any, stream: int) -> View:
    library = library_of(array)
    if library is None:
        raise ArgumentError(f"`{name}` must be an array, and is a {type(array).__name__}")
    try:
        return library.view(array, stream)
    except (ArgumentError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"`{name}` cannot be used: {error}") from None


def choose_variant(signatures: Sequence[Signature], dtypes: Mapping[str, str]) -> Signature:
    """Return the first variant that takes arrays of these dtypes, as NumPy spells them."""
    left = list(signatures)
    for name, dtype in dtypes.items():
        accepted = [DTYPES[signature.argument(name).dtype].long_name for signature in left]
        if dtype not in accepted:
            choices = " or ".join(dict.fromkeys(accepted))
            raise ArgumentError(f"`{name}` is {dtype}, and must be {choices}")
        left = [signature for signature, own in zip(left, accepted, strict=True) if own == dtype]
    return left[0]


class DimensionSource(NamedTuple):
    """The axis that a dimension is read from. Its length is `factor * dimension + offset`."""

    dimension: str
    array: str
    axis: int
    factor: int
    offset: int


def dimension_sources(signature: Signature, passed: Collection[str]) -> list[DimensionSource]:
    """Find the first axis that gives each dimension which was not `passed` itself.

    Inputs come before `out` buffers. The plan's shapes later check all the other axes.
    """
    sources: dict[str, DimensionSource] = {}
    arrays = [argument for argument in signature.arguments if argument.name in passed]
    for argument in sorted(arrays, key=lambda argument: argument.role == "out"):
        for axis, size in enumerate(argument.sizes):
            if size and size.dimension and size.dimension not in passed:
                found = DimensionSource(size.dimension, argument.name, axis, *size[1:])
                sources.setdefault(size.dimension, found)
    for name in signature.dimensions:
        if name not in sources and name not in passed:
            raise ArgumentError(f"cannot infer `{name}` from the arrays' shapes; pass `{name}=`")
    return list(sources.values())


def wrong_rank(argument: Argument, shape: Sequence[Any]) -> ArgumentError:
    return ArgumentError(
        f"`{argument.name}` has {len(shape)} axes, and needs {len(argument.sizes)}"
    )


def read_scalar(name: str, dtype: DType, value: Any) -> Any:
    """Return `value` as a Python number, if it is one that fits `dtype`."""
    plain = value
    if hasattr(value, "item") and library_of(value) is None:  # such as a NumPy scalar
        plain = value.item()
    try:
        if not isinstance(plain, int | float | numbers.Real):
            raise TypeError
        plain = float(plain) if dtype.kind == "float" else operator.index(plain)  # type: ignore[arg-type]
        dtype.encode_in_range(plain)
    except (TypeError, OverflowError, struct.error):
        shown = repr(plain) if isinstance(plain, numbers.Number) else f"a {type(value).__name__}"
        raise ArgumentError(f"`{name}` must be a number that fits {dtype}, not {shown}") from None
    return bool(plain) if dtype.kind == "bool" else plain


def check_array(argument: Argument, array: Any, view: View) -> None:
    if not view.is_contiguous:
        raise ArgumentError(f"`{argument.name}` has strides that are not contiguous and row-major")
    if view.library is NUMPY and argument.is_output and not array.flags.writeable:
        raise ArgumentError(f"`{argument.name}` is written to, and is read-only")


def place_of(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def common_device(views: Mapping[str, View], wanted: int | None) -> int | None:
    """Return the GPU that holds all the arrays, or None if they are on the host."""
    if not views:
        return None
    first = next(iter(views))
    device = views[first].device
    for name, view in views.items():
        if view.device != device:
            other = f"`{first}` is on {place_of(device)}"
            raise ArgumentError(f"`{name}` is on {place_of(view.device)}, and {other}")
    if device is not None and wanted is not None and device != wanted:
        raise ArgumentError(f"`{first}` is on cuda:{device}, and it was loaded for cuda:{wanted}")
    return device
